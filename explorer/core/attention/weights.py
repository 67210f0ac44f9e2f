"""The attention of a chunk or a tree, with its weights, for every policy and model family."""

import torch
from torch import Tensor

from explorer.core.attention.biases import knocked_out, slope_bias
from explorer.core.attention.kernels import finished, mixed
from explorer.core.attention.operands import by_token, operands_of, shifted_logits
from explorer.core.cache.spec import Timing
from explorer.core.eviction.stepwise import layer_verdict
from explorer.core.eviction.view import Candidates
from explorer.core.plan import LayerPlan, Plan
from explorer.core.results import LayerResult, Verdict, summary_of


class Weights:
    """One layer's attention in one pass."""

    def __init__(self, plan: Plan, layer: LayerPlan, lender: "Weights | None") -> None:
        """`lender` is the attention of the layer whose keys this one borrows, if it does."""
        self._plan = plan
        self._layer = layer
        self._lender = lender
        self.verdict: Verdict | None = None  # once it has attended, for the layers that borrow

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
        plan = self._plan
        layer = self._layer
        knocks = plan.knocks(layer.layer)
        operands = operands_of(plan, layer, query, key, value)
        width = operands.keys.shape[1]  # a learned sink's logit comes after so many

        logits = shifted_logits(plan, layer, operands, scaling)
        logits = finished(logits, slope_bias(layer), softcap, sink_logit)
        of_keys = logits[..., :width]
        if (hidden := knocked_out(knocks, "key", layer, len(query))) is not None:
            of_keys.masked_fill_(hidden, -torch.inf)

        # Evictions within the pass decide what its later tokens see, so they come before the mask.
        if self._lender:
            self.verdict = self._lender.verdict
        elif plan.is_chain and plan.spec.timing is Timing.EACH_TOKEN:
            candidates = Candidates(plan, layer, operands.unrotated, operands.stored)
            self.verdict = layer_verdict(candidates, logits)
        until = self.verdict.until if self.verdict else None
        of_keys += layer.columns.mask(layer.place, slice(None), until)

        shares = logits.softmax(-1)
        drawn = shares[..., :width]
        if (muted := knocked_out(knocks, "value", layer, len(query))) is not None:
            drawn = drawn.masked_fill(muted, 0)
        output = mixed(drawn.flatten(1, 2), operands.values).view(*shares.shape[:3], -1)

        summary = None
        if plan.needs.recorded:
            is_sink = layer.own(layer.columns.is_sink)
            summary = summary_of(logits, shares, is_sink, plan.needs.attended)
        voters = plan.voters(layer.index)
        return by_token(output), LayerResult(
            queries=operands.unrotated,
            stored=operands.stored,
            unrounded=operands.unrounded,
            logits=_of_tokens(logits, plan.needs.attended),
            voters=_of_tokens(logits, slice(-voters, None)) if voters else None,
            summary=summary,
            verdict=self.verdict,
        )


def _of_tokens(logits: Tensor, tokens: slice) -> Tensor:
    """Return a copy unless all are wanted, since a view would keep the others alive."""
    wanted = logits[:, :, tokens]
    return logits if wanted.shape == logits.shape else wanted.clone()
