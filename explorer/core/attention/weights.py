"""The attention of a chunk or a tree, with its weights, for every policy and model family."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.attention.kernels import finished, joined, mixed, products
from explorer.core.attention.knocks import knocked_out
from explorer.core.cache.columns import Columns
from explorer.core.cache.table import Segment
from explorer.core.eviction.stepwise import Contest, score_each_token
from explorer.core.eviction.view import Candidates
from explorer.core.plan import LayerResult, Plan, summary

_ALL = slice(None)


class Operands(NamedTuple):
    """What one segment's attention is made of."""

    columns: Columns
    segment: Segment
    # [1 or 2, groups, heads of a group, tokens, channels]; the second is turned towards the sinks.
    queries: Tensor
    keys: Tensor  # [groups, columns, channels]
    values: Tensor
    # Under `Rules.shifts_pins`: where the second queries apply, and the keys that they meet.
    standing: tuple[Tensor, Tensor] | None

    @property
    def is_sink(self) -> Tensor:
        """[groups or 1, 1, 1, the first few columns]"""
        return self.columns.is_sink[self.columns.rows_of(self.segment), None, None]

    def logits(self, queries: Tensor) -> Tensor:
        """Some tokens of `queries`, scaled → [groups, heads of a group, those tokens, columns]."""

        def of(turn: int, keys: Tensor) -> Tensor:
            return products(queries[turn].flatten(1, 2), keys).view(*queries.shape[1:4], -1)

        logits = of(0, self.keys)
        if self.standing:
            return torch.where(self.standing[0], of(1, self.standing[1]), logits)
        if len(queries) > 1:
            front = logits[..., : self.is_sink.shape[-1]]
            front.copy_(torch.where(self.is_sink, of(1, self.keys[:, : front.shape[-1]]), front))
        return logits


class Weights:
    """One layer's attention in one pass. It changes nothing in the cache."""

    def __init__(self, plan: Plan, row: int) -> None:
        self.plan, self.row, self.parts = plan, row, plan.parts(row)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        softcap: float | None,
        sink_logit: Tensor | None,
    ) -> tuple[Tensor, LayerResult]:
        """Unrotated [heads or groups, tokens, channels] → output [tokens, heads, channels]."""
        new, parts = self.operands(query, key, value, scaling)
        learned = None if sink_logit is None else sink_logit.float().view(len(key), -1, 1, 1)
        logits = []
        for part in parts:
            bias, picks = part.columns.slope_bias(part.segment, _ALL), part.segment.picks
            logits.append(finished(part.logits(part.queries), bias, softcap, learned, picks))
            if (hidden := self._knocked_out("key", part)) is not None:
                logits[-1][..., : hidden.shape[-1]].masked_fill_(hidden, -torch.inf)
        if self.plan.scores_in_layers and self.parts[0][1].readers[0] == self.row:
            self._evict(new, logits)

        attended, outputs, summaries = self.plan.needs.attended, [], []
        for part, own in zip(parts, logits, strict=True):
            width = part.values.shape[1]
            own[..., :width] += part.columns.mask(part.segment, _ALL)
            shares = own.softmax(-1)
            drawn, muted = shares[..., :width], self._knocked_out("value", part)
            drawn = drawn if muted is None else drawn.masked_fill(muted, 0)
            output = mixed(drawn.flatten(1, 2), part.values)
            outputs.append(output.view(*shares.shape[:3], -1))
            summaries.append(summary(own, shares, part.is_sink, attended))
        voters = self.plan.voters(self.row)
        is_all = attended == slice(0, len(self.plan.arrivals))  # a view would keep the rest alive
        kept = logits if is_all else [each[:, :, attended].clone() for each in logits]
        votes = tuple(each[:, :, -voters:].clone() for each in logits if voters)
        return self.output(outputs), LayerResult(*new[:4], tuple(kept), votes, tuple(summaries))

    def operands(
        self, query: Tensor, key: Tensor, value: Tensor, scaling: float
    ) -> tuple[LayerResult, list[Operands]]:
        """The pass's queries, keys and values, and each segment's operands."""
        layer, storages = self.plan.anatomy.layers[self.row], self.parts[0][1].storages
        rotations, query = (
            self.plan.rotations(layer.rotary, layer.device),
            query.unflatten(0, (len(key), -1)),
        )
        own = rotations._replace(cos=rotations.cos[0, 0], sin=rotations.sin[0, 0])
        unrounded = own.apply(key.float()).to(value.dtype), value
        key, value = (how.pack(each) for how, each in zip(storages, unrounded, strict=True))
        turned, parts = rotations.apply(query.float() * scaling), []
        for columns, segment in self.parts:
            stored = zip(storages, columns.vectors(segment, key, value), strict=True)
            keys, values = (storage.unpack(each) for storage, each in stored)
            queries = turned if segment.picks is None else turned[:, segment.picks]
            if self.plan.rules.moves_keys:  # each token is turned from its index to its id
                rows = columns.rows_of(segment)
                turn = layer.rotary.rotation(columns.moved_ids[rows] - columns.origins[rows])
                cos, sin = (each[:, None, columns.places :] for each in turn[:2])
                queries = turn._replace(cos=cos, sin=sin).apply(queries)
                keys = turn.apply(keys.float()).to(keys.dtype)
            standing = None
            if self.plan.rules.shifts_pins and len(queries) > 1:
                is_behind, evicted = columns.standing()
                standing = is_behind, layer.rotary.rotation(-evicted).apply(keys.float())
            parts.append(Operands(columns, segment, queries, keys, values, standing))
        is_noted = self.plan.rules.format and self.plan.past.recording
        return LayerResult(query, key, value, unrounded if is_noted else ()), parts

    def output(self, by_segment: Sequence[Tensor]) -> Tensor:
        picks = [segment.picks for _, segment in self.parts]
        return joined(picks, by_segment).flatten(0, 1).transpose(0, 1).contiguous()

    def _knocked_out(self, name: str, part: Operands) -> Tensor | None:
        if not (knocks := self.plan.knocks(self.row)):
            return None
        return knocked_out(knocks, name, part.columns, part.segment, self.plan.anatomy.heads)

    def _evict(self, new: LayerResult, logits: list[Tensor]) -> None:
        plan, contests = self.plan, []
        for (columns, segment), own in zip(self.parts, logits, strict=True):
            held = columns.table.held[columns.table.rows[segment]]
            is_level = plan.schedule.allowances[self.row].even and (held == held[0]).all()
            for head in [None] if is_level else range(len(own)):
                heads = Candidates(plan, columns, segment, new, head)
                contests.append(Contest([heads], own[heads.heads]))
        assert plan.rules.scorer
        score_each_token(plan.rules.scorer, contests)
