"""The attention of a chunk whose weights nobody needs, by `scaled_dot_product_attention`.

The few queries that are recorded, or that vote, have their logits worked out beside it. A pass that
nothing is evicted from is plainly causal and takes no mask, so that flash attention can run it.
"""

from functools import partial

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from explorer.core.attention.operands import Operands, by_token, logits_of, operands_of
from explorer.core.plan import LayerPlan, Plan
from explorer.core.results import LayerResult, Summary

_ALIGNMENT = 8  # PyTorch's fused kernels want one width for all operands, a multiple of this


class Fused:
    """One layer's attention in one pass. It has no shift, knock-out or score for each token."""

    def __init__(self, plan: Plan, layer: LayerPlan) -> None:
        self._plan = plan
        self._layer = layer
        table = layer.columns.table
        length = plan.arrivals.first - plan.cache.start
        stays_whole = length + len(plan.arrivals) <= table.retention.whole_tokens
        self._is_causal = stays_whole and table.holds_all(plan.arrivals.first)
        self._held = length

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
        if softcap or sink_logit is not None:
            raise ValueError("fused attention has no cap on logits, and no learned sink")
        plan = self._plan
        operands = operands_of(plan, self._layer, query, key, value)
        output = self._mix(operands, operands.values, scaling)

        logits = self._logits(operands, plan.needs.attended, scaling)
        summary = None
        if plan.needs.recorded:
            top_share = logits.softmax(-1).amax(-1)
            summary = Summary(logits.amax(-1), top_share, self._sink_mass(operands, scaling))
        voters = plan.voters(self._layer.index)
        return by_token(output), LayerResult(
            queries=operands.unrotated,
            stored=operands.stored,
            unrounded=operands.unrounded,
            logits=logits,
            voters=self._logits(operands, slice(-voters, None), scaling) if voters else None,
            summary=summary,
        )

    def _logits(self, operands: Operands, tokens: slice, scaling: float) -> Tensor:
        logits = logits_of(operands.queries[:, :, tokens], operands.keys, scaling)
        return logits.add_(self._layer.columns.mask(self._layer.place, tokens))

    def _sink_mass(self, operands: Operands, scaling: float) -> Tensor:
        """Values that are 1 for a sink and 0 for any other key mix to the sinks' mass."""
        is_sink = self._layer.own(self._layer.columns.is_sink)
        marks = torch.zeros_like(operands.values)
        marks[:, : is_sink.shape[1], 0] = is_sink
        return self._mix(operands, marks, scaling)[..., 0].to(torch.float32, copy=True)

    def _mix(self, operands: Operands, values: Tensor, scaling: float) -> Tensor:
        """Return [groups, heads of a group, tokens, channels]: `values`, mixed by the attention."""
        channels = values.shape[-1]
        width = max(operands.keys.shape[-1], channels)
        width += -width % _ALIGNMENT
        # Each group is an entry of the kernel's batch, with its query heads and one key head.
        keys = _padded(operands.keys, width)[:, None]
        values = _padded(values, width)[:, None]
        queries = _padded(operands.queries.to(keys.dtype), width)
        takes_flash = self._is_causal and _takes_flash(queries, keys, values)

        columns = self._layer.columns
        mask: Tensor | None
        if self._is_causal and not columns.table_width:
            mask = None
        elif takes_flash:
            keys = _without(keys, self._held, columns.table_width)
            values = _without(values, self._held, columns.table_width)
            mask = _causal_flag(queries.shape[2], keys.shape[2])
        else:
            mask = columns.mask(self._layer.place, slice(None), dtype=keys.dtype)

        attend = partial(scaled_dot_product_attention, is_causal=mask is None, scale=scaling)
        if takes_flash or not keys.is_cuda:
            output = attend(queries, keys, values, mask, enable_gqa=True)
        else:  # CUDA's other fused kernel takes one query head for each key-value head
            output = torch.cat(
                [attend(head, keys, values, mask) for head in queries.split(1, 1)], 1
            )
        return output[..., :channels]


def _takes_flash(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    if not keys.is_cuda:
        return False
    return cuda.can_use_flash_attention(
        cuda.SDPAParams(queries, keys, values, None, 0, False, True)
    )


def _causal_flag(queries: int, keys: int) -> Tensor:
    """Return what tells the kernel, in place of a mask, that the queries are the last keys."""
    flag = causal_lower_right(1, 1)  # made with the true sizes, it would reserve their product
    flag.seq_len_q = queries
    flag.seq_len_kv = keys
    return flag


def _without(by_column: Tensor, start: int, stop: int) -> Tensor:
    """Leave out the free columns, which lie between the held tokens and the new ones."""
    return torch.cat([by_column[:, :, :start], by_column[:, :, stop:]], 2)


def _padded(vectors: Tensor, width: int) -> Tensor:
    return vectors if vectors.shape[-1] == width else pad(vectors, (0, width - vectors.shape[-1]))
