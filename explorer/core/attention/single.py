"""The attention of a single token, in as few operations as can be.

Its key and value go into a free place of the cache, so the `columns` are just the places. Whatever
can wait is left until all layers have run, and is then done for all of them at once.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.attention.kernels import cast, finished, joined, mixed, own, products
from explorer.core.cache.storage import Storage
from explorer.core.model.rotary import Rotary
from explorer.core.plan import LayerResult, Plan


class SingleSegment(NamedTuple):
    keys: Tensor  # [groups, places, width], rotated, as stored
    values: Tensor  # [groups, places, width], as stored
    free: tuple[Tensor, Tensor]  # each [groups, 1]: a group, and its free place
    is_sink: Tensor  # [groups, 1, places], bool
    bias: Tensor  # [groups, 1 or heads of a group, places]: -inf hides a key
    picks: Tensor | None  # which of the layer's groups these are; None is all


class Single(NamedTuple):
    segments: tuple[SingleSegment, ...]
    key_storage: Storage
    value_storage: Storage
    key_turn: Tensor  # [channels, channels]: the rotation, as a matrix
    query_turns: Tensor  # the same, and beside it that towards the sinks if there are any

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        softcap: float | None,
        sink_logit: Tensor | None,
    ) -> tuple[Tensor, LayerResult]:
        """Unrotated [heads or groups, 1, channels] → output [1, heads, channels]."""
        groups, _, channels = key.shape
        query = query.reshape(groups, -1, channels)
        unrounded = cast(cast(key) @ self.key_turn, value.dtype), value
        key, value = self.key_storage.pack(unrounded[0]), self.value_storage.pack(value)
        turned = (cast(query) @ self.query_turns).mul_(scaling)
        if shifted := turned.shape[-1] > channels:
            turned = turned.view(groups, -1, channels)
        learned = None if sink_logit is None else cast(sink_logit).view(groups, -1, 1)

        logits, outputs = [], []
        for keys, values, free, is_sink, bias, picks in self.segments:
            keys.index_put_(free, own(picks, key))
            values.index_put_(free, own(picks, value))
            raw = products(own(picks, turned), self.key_storage.unpack(keys))
            if shifted:
                to_window, to_sinks = raw.view(raw.shape[0], -1, 2, raw.shape[2]).unbind(2)
                raw = torch.where(is_sink, to_sinks, to_window)
            logits.append(finished(raw, bias, softcap, learned, picks))
            shares = logits[-1].softmax(-1)
            shares = shares if learned is None else shares[..., :-1]
            outputs.append(mixed(shares, self.value_storage.unpack(values)))
        output = joined([segment.picks for segment in self.segments], outputs)
        both, noted = tuple(logits), () if key is unrounded[0] else unrounded
        result = LayerResult(query, key, value, noted, both, both)
        return output.view(1, -1, output.shape[-1]), result


def single_layers(plan: Plan) -> list[Single]:
    """Each table's tensors are made once, and handed out to its layers as views."""
    segments = {}
    for columns in plan.columns:
        table, sizes = columns.table, [len(each.groups) for each in columns.table.segments]
        filled = columns.until > 0  # what the token may not see has been evicted
        is_sink = filled & (columns.origins < (plan.rules.leading or plan.rules.sinks))
        by_row = (
            table.contents.order[:, :1],
            is_sink[:, None],
            torch.where(filled, 0.0, -torch.inf)[:, None],
        )
        by_head = (x.expand(sum(sizes), *x.shape[1:]).contiguous().split(sizes) for x in by_row)
        counting = torch.arange(max(sizes), device=filled.device)[:, None]
        groups = {size: counting[:size].clone() for size in set(sizes)}
        for each, free, sinks, bias in zip(table.segments, *by_head, strict=True):
            if (slopes := columns.slope_bias(each, slice(None))) is not None:
                bias = bias + slopes[:, :, 0]
            (keys, values), where = each.stored(table.places), (groups[len(each.groups)], free)
            segments[each] = SingleSegment(keys, values, where, sinks, bias, each.picks)

    @cache
    def turns(rotary: Rotary, device: torch.device) -> tuple[Tensor, Tensor]:
        matrices = plan.rotations(rotary, device).matrices()[:, 0, 0].unbind()
        return matrices[0], torch.cat(matrices, 1)

    return [
        Single(
            tuple(segments[each] for _, each in parts),
            *parts[0][1].storages,
            *turns(layer.rotary, layer.device),
        )
        for layer, parts in zip(plan.anatomy.layers, plan.cache.layers, strict=True)
    ]
