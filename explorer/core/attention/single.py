"""The attention of a lone token, in as few operations as can be.

Its key and value go into a free place of the cache, so the `columns` are just the places. Whatever
can wait is left until all layers have run, and is then done for all of them at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.attention.kernels import cast, mixed, products
from explorer.core.attention.weights import finished, joined, own
from explorer.core.cache.storage import Storage


class LoneSegment(NamedTuple):
    keys: Tensor  # [groups, places, width], rotated, as stored
    values: Tensor  # [groups, places, width], as stored
    free: tuple[Tensor, Tensor]  # each [groups, 1]: a group, and its free place
    is_sink: Tensor  # [groups, 1, places], bool
    bias: Tensor  # [groups, 1 or heads of a group, places]: -inf hides a key
    picks: Tensor | None  # which of the layer's groups these are; None is all


class LoneResult(NamedTuple):
    queries: Tensor  # [groups, heads of a group, channels], unrotated
    keys: Tensor  # [groups, 1, width], rotated, as stored
    values: Tensor  # [groups, 1, width], as stored
    logits: tuple[Tensor, ...]  # per segment, [groups, heads of a group, places]; a learned sink


class LoneInputs(NamedTuple):
    segments: tuple[LoneSegment, ...]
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
    ) -> tuple[Tensor, LoneResult]:
        """Unrotated [heads or groups, 1, channels] → output [1, heads, channels]."""
        groups, _, channels = key.shape
        query = query.reshape(groups, -1, channels)
        key = self.key_storage.pack(cast(cast(key) @ self.key_turn, value.dtype))
        value = self.value_storage.pack(value)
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
        return output.view(1, -1, output.shape[-1]), LoneResult(query, key, value, tuple(logits))
