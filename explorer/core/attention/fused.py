"""The attention of a chunk whose weights nobody needs, by `scaled_dot_product_attention`.

The few rows that are recorded, or that vote, are worked out beside it.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from explorer.core.attention.weights import Operands, Weights
from explorer.core.plan import LayerResult

_ALIGNMENT = 8  # PyTorch's fused kernels want widths that are multiples of this


class Fused(Weights):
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

        def logits_of(part: Operands, tokens: slice) -> Tensor:
            logits = part.logits(part.queries[..., tokens, :] * scaling)
            return logits.add_(part.columns.mask(part.segment, tokens))

        (new, parts), voters = self.operands(query, key, value, 1), self.plan.voters(self.row)
        outputs, masses = zip(*(self._mix(part, scaling) for part in parts), strict=True)
        logits = tuple(logits_of(part, self.plan.needs.attended) for part in parts)
        votes = tuple(logits_of(part, slice(-voters, None)) for part in parts if voters)
        pairs = zip(logits, masses, strict=True)
        summaries = tuple((x.amax(-1), x.softmax(-1).amax(-1), mass) for x, mass in pairs)
        return self.output(outputs), LayerResult(*new[:4], logits, votes, summaries)

    def _mix(self, part: Operands, scaling: float) -> tuple[Tensor, Tensor]:
        """The output [groups, heads of a group, tokens, channels], and the sinks' mass."""
        columns, segment, queries, keys, values, _ = part
        is_sink, measures = part.is_sink[:, 0].mT, self.plan.past.recording
        channels, span, shifted = values.shape[-1], is_sink.shape[1], len(queries) > 1
        needed = max(len(queries) * keys.shape[-1], channels + measures)
        width = needed + -needed % _ALIGNMENT
        query = (torch.cat(list(queries), -1) if shifted else queries[0]).to(keys.dtype)
        query, wide, values = (_widened(each, width) for each in (query, keys, values))
        if shifted:  # the sinks move to the channels of the query that is turned towards them
            front = keys[:, :span]
            wide[:, :span] = _widened(torch.cat([front * ~is_sink, front * is_sink], -1), width)
        if measures:  # one more channel, which is 1 for a sink, mixes to their mass
            values[:, :span, channels : channels + 1] = is_sink
        wide, values = (each[:, None].expand(-1, query.shape[1], -1, -1) for each in (wide, values))
        if wide.is_cuda:  # its memory-efficient kernel can be wrong on keys that are only expanded
            wide, values = wide.contiguous(), values.contiguous()
        is_causal = not columns.places and not columns.table.expires
        mask = None if is_causal else columns.mask(segment, slice(None), keys.dtype)
        output = scaled_dot_product_attention(
            query, wide, values, mask, is_causal=is_causal, scale=scaling
        )
        if measures:
            return output[..., :channels], output[..., channels].to(torch.float32, copy=True)
        return output[..., :channels], output.new_full((), torch.nan).expand(output.shape[:3])


def _widened(vectors: Tensor, width: int) -> Tensor:
    return vectors if vectors.shape[-1] == width else pad(vectors, (0, width - vectors.shape[-1]))
