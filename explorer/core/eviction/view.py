"""Shows a scorer the living keys of some heads, and checks what it makes of them."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from explorer.core.cache.asking import call_policy
from explorer.core.cache.columns import Columns
from explorer.core.cache.table import Segment
from explorer.core.plan import LayerResult, Plan
from explorer.policies.base import ScoreBasedPolicy


class Candidates:
    """All the keys of some heads that their views may show: [groups, columns, …], in float32."""

    def __init__(
        self,
        plan: Plan,
        columns: Columns,
        segment: Segment,
        new: LayerResult,
        head: int | None = None,
        totals: Tensor | None = None,
    ) -> None:
        """It is for all of the segment's heads, or for one `head` of them."""
        self.plan, self.columns, self.segment, self._new = plan, columns, segment, new
        self.heads = slice(0, len(segment.groups)) if head is None else slice(head, head + 1)
        start = columns.table.rows[segment].start
        self.rows = slice(start + self.heads.start, start + self.heads.stop)  # of the table
        self.row, self.rotary = segment.readers[0], segment.layer.rotary
        self.totals = plan.schedule.calibration[self.row] if plan.schedule.calibration else totals

    def origins_of(self, living: Tensor) -> Tensor:
        return self.columns.origins[self.rows].gather(1, living)

    def own(self, by_group: Tensor) -> Tensor:
        return self.segment.own(by_group)[self.heads]

    @cached_property
    def queries(self) -> Tensor:
        """[groups, heads of a group, tokens, channels], rotated: some earlier ones, and the new."""
        queries = rotated(self._new.queries, self.columns, self.segment)
        recent = self.plan.cache.recent.get(self.row)
        if recent and recent.queries is not None:
            queries = torch.cat([recent.queries, queries], 2)
        return self.own(queries)

    @cached_property
    def token_ids(self) -> Tensor:
        return self.plan.tokens_at(self.columns.origins[self.rows])

    @cached_property
    def stored(self) -> tuple[Tensor, Tensor]:
        """Of all the segment's heads."""
        return self.columns.vectors(self.segment, self._new.keys, self._new.values)

    @cached_property
    def keys(self) -> Tensor:
        return self.segment.storages[0].unpack(self.stored[0][self.heads]).float()

    @cached_property
    def values(self) -> Tensor:
        return self.segment.storages[1].unpack(self.stored[1][self.heads]).float()

    @cached_property
    def unrotated_keys(self) -> Tensor:
        return self.rotary.rotation(-self.columns.origins[self.rows]).apply(self.keys)


def rotated(queries: Tensor, columns: Columns, segment: Segment) -> Tensor:
    """A layer's new queries, as [groups, heads of a group, tokens, channels]."""
    by_token = queries.reshape(*queries.shape[:2], len(columns.index), -1)
    return segment.layer.rotary.rotation(columns.index).apply(by_token.float())


class KeyView:
    """What policies/view.py describes. Every tensor is the scorer's own copy."""

    def __init__(
        self,
        candidates: Candidates,
        living: Tensor,
        token: int,
        previous: Tensor,
        attention: Callable[[], Tensor],
    ) -> None:
        """`living` [groups, keys] are columns, and `token` is the newest's number in the pass."""
        self.candidates, self.living, self.previous = candidates, living, previous
        self.layer, self._token, self._attention = candidates.segment.layer.number, token, attention

    @property
    def owner(self) -> int:
        return self.candidates.plan.anatomy.owners.index(self.candidates.row)

    @property
    def index(self) -> Any:
        return self.candidates.plan.arrivals.first + self._token

    @cached_property
    def origins(self) -> Tensor:
        return self.candidates.origins_of(self.living)

    @cached_property
    def token_ids(self) -> Tensor:
        return self.candidates.token_ids.gather(1, self.living)

    @cached_property
    def keys(self) -> Tensor:
        return self._living(self.candidates.keys)

    @cached_property
    def unrotated_keys(self) -> Tensor:
        return self._living(self.candidates.unrotated_keys)

    @cached_property
    def values(self) -> Tensor:
        return self._living(self.candidates.values)

    @cached_property
    def queries(self) -> Tensor:
        return self._last_queries(1)[:, :, 0]

    @cached_property
    def recent_queries(self) -> Tensor:
        allowance = self.candidates.plan.schedule.allowances[self.candidates.row]
        return self._last_queries(max(1, allowance.protected))

    @cached_property
    def attention(self) -> Tensor:
        return self._attention()

    @cached_property
    def query_totals(self) -> Tensor:
        if (totals := self.candidates.totals) is None:
            raise ValueError(
                "query_totals needs a method query_total, and a prompt or a calibration"
            )
        return self.candidates.own(totals).clone()

    @property
    def partners(self) -> Tensor:
        return self.candidates.rotary.partners(self.living.device).clone()

    def mean_rotation(self, positions: Iterable[int]) -> Tensor:
        return self.candidates.rotary.rotation(self.living.new_tensor([*positions])).mean_matrix()

    def _last_queries(self, count: int) -> Tensor:
        queries = self.candidates.queries
        end = queries.shape[2] - len(self.candidates.columns.index) + self._token + 1
        return queries[:, :, max(0, end - count) : end].clone()

    def _living(self, vectors: Tensor) -> Tensor:
        return vectors.gather(1, self.living[..., None].expand(-1, -1, vectors.shape[-1]))


def scores_of(policy: ScoreBasedPolicy, view: KeyView) -> Tensor:
    """[groups, keys], in float32 unless that would lose digits."""
    shape, device = view.living.shape, view.living.device
    scores = call_policy(lambda: where(policy, view.layer), policy.score, view)
    if not isinstance(scores, Tensor) or scores.shape != shape:
        found = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else repr(type(scores))
        raise ValueError(
            f"{where(policy, view.layer)} must return a tensor of shape [groups, keys], here "
            f"{list(shape)}, but returned {found}"
        )
    if type(scores) is Tensor and scores.dtype is torch.float32 and scores.device == device:
        return scores
    is_wide = scores.dtype in (torch.float64, torch.int64, torch.int32)
    if scores.is_complex() or (is_wide and device.type == "mps" and scores.abs().max() > 2**19):
        raise ValueError(
            f"{where(policy, view.layer)} returned {scores.dtype}, which has no order here"
        )
    dtype = torch.float64 if is_wide and device.type != "mps" else torch.float32
    return scores.as_subclass(Tensor).to(device, dtype)


def merged(policy: Any, view: KeyView, kept: Tensor) -> list[Tensor]:
    """The keys and values that the policy's `merge` makes of a view, as stored."""
    name, candidates = where(policy, view.layer, "merge"), view.candidates
    given = call_policy(lambda: name, policy.merge, view, kept.clone())
    shapes = [(*kept.shape, each.channels) for each in candidates.segment.storages]
    is_pair = isinstance(given, tuple | list) and all(isinstance(x, Tensor) for x in given)
    if not is_pair or [x.shape for x in given] != shapes:
        raise ValueError(f"{name} must return keys and values of the view's shapes, {shapes}")
    given = [x.to(kept.device, candidates.segment.storages[0].dtype) for x in given]
    given = [x.where(kept[..., None], 0) for x in given]
    if not all(x.isfinite().all() for x in given):
        raise ValueError(f"{name} returned NaN or inf for a key that stays")
    return [how.pack(x) for how, x in zip(candidates.segment.storages, given, strict=True)]


def where(policy: ScoreBasedPolicy, layer: int, method: str = "score") -> str:
    return f"{policy.label}, layer {layer}: {method}"
