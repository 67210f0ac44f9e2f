"""The attention of a chunk whose weights nobody needs, by `scaled_dot_product_attention`.

The few rows that are recorded are worked out beside it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from explorer.core.attention.weights import (
    LayerInputs,
    LayerResult,
    SegmentInputs,
    layer_outputs,
    own,
    raw_logits,
)

ALIGNMENT = 8  # PyTorch's fused kernels want widths that are multiples of this


class FusedInputs(NamedTuple):
    layer: LayerInputs  # its biases hold the recorded tokens only
    # Per segment, [groups, 1, tokens, columns] in the model's precision. None is plainly causal.
    masks: tuple[Tensor | None, ...]
    measures_sinks: bool  # if not, their mass is NaN

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        softcap: float | None,
        sink_logit: Tensor | None,
    ) -> tuple[Tensor, LayerResult]:
        if softcap or sink_logit is not None:
            raise ValueError("fused attention has no cap on logits, and no learned sink")
        layer = self.layer
        query = query.view(key.shape[0], -1, *query.shape[1:])
        key, value = layer.stored(key, value)
        turned = layer.query_rotations.apply(query.float())
        recorded = turned[..., layer.recorded or slice(None), :] * scaling
        parts = []
        for segment, mask in zip(layer.segments, self.masks, strict=True):
            keys, values = layer.columns(segment, key, value)
            queries = [own(segment.picks, each).to(keys.dtype) for each in turned]
            output, sink_mass = self._mix(segment, queries, keys, values, mask, scaling)
            logits = raw_logits(segment, recorded, keys).add_(segment.bias)
            parts.append((logits, output, logits.amax(-1), logits.softmax(-1).amax(-1), sink_mass))
        return layer_outputs(layer, (query, key, value), parts)

    def _mix(
        self,
        segment: SegmentInputs,
        queries: list[Tensor],
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        scaling: float,
    ) -> tuple[Tensor, Tensor]:
        """The output [groups, heads of a group, tokens, channels], and the sinks' mass."""
        query, channels, span = queries[0], values.shape[-1], segment.is_sink.shape[-1]
        is_sink, shifted = segment.is_sink[:, 0].mT, len(queries) > 1
        needed = max(len(queries) * keys.shape[-1], channels + self.measures_sinks)
        width = needed + -needed % ALIGNMENT
        if shifted:
            query = torch.cat(queries, -1)
        query, wide, values = (_widened(each, width) for each in (query, keys, values))
        if shifted:  # the sinks move to the channels of the query that is turned towards them
            front = keys[:, :span]
            wide[:, :span] = _widened(torch.cat([front * ~is_sink, front * is_sink], -1), width)
        if self.measures_sinks:  # one more channel, which is 1 for a sink, mixes to their mass
            values[:, :span, channels : channels + 1] = is_sink
        wide, values = (each[:, None].expand(-1, query.shape[1], -1, -1) for each in (wide, values))
        if wide.is_cuda:  # its memory-efficient kernel can be wrong on keys that are only expanded
            wide, values = wide.contiguous(), values.contiguous()
        output = scaled_dot_product_attention(
            query, wide, values, mask, is_causal=mask is None, scale=scaling
        )
        if self.measures_sinks:
            return output[..., :channels], output[..., channels].to(torch.float32, copy=True)
        return output[..., :channels], output.new_full((), torch.nan).expand(output.shape[:3])


def _widened(vectors: Tensor, width: int) -> Tensor:
    return vectors if vectors.shape[-1] == width else pad(vectors, (0, width - vectors.shape[-1]))
