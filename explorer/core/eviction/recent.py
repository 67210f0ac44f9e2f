"""What a layer remembers of the newest tokens, since a scorer's view may show it later."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.cache import schedule
from explorer.core.cache.spec import Timing
from explorer.core.eviction.view import rotated
from explorer.core.plan import LayerPlan, Plan
from explorer.core.results import LayerResult


class Vote(NamedTuple):
    """The logits of some tokens of one pass, whose attention counts at the next cut."""

    last: int  # the newest token's stream index
    origins: Tensor  # [groups, the columns of that pass]
    logits: Tensor  # [groups, heads of a group, tokens, columns], and then any learned sink's


class Recent(NamedTuple):
    queries: Tensor | None = None  # [groups, heads of a group, tokens, channels], rotated
    votes: tuple[Vote, ...] = ()
    totals: Tensor | None = None  # the sum of the policy's `query_total` over the prompt
    repeated: Tensor | None = None  # as in `LayerResult`; it takes the place of the votes

    def attention_on(self, heads: slice, origins: Tensor, after: int) -> Tensor:
        """Return the attention that the tokens after stream index `after` gave to some keys.

        `origins` are [some groups, keys], and the result is [those, heads of a group, keys].
        """
        if self.repeated is not None:
            return self.repeated[heads].take_along_dim(origins[:, None], 2)
        sums = []
        for vote in self.votes:
            if vote.last <= after:
                continue
            shares = vote.logits[heads, :, after - vote.last :].softmax(-1).sum(2)
            held, columns = vote.origins[heads].sort()
            found = torch.searchsorted(held, origins.contiguous()).clamp(max=held.shape[1] - 1)
            was_held = held.gather(1, found) == origins
            own = shares.take_along_dim(columns.gather(1, found)[:, None], 2)
            sums.append(own.where(was_held[:, None], 0))
        return torch.stack(sums).sum(0)


def recent_after(plan: Plan, results: Sequence[LayerResult], first: int) -> dict[int, Recent]:
    """Return by layer what is remembered after a pass that began at stream index `first`."""
    spec = plan.spec
    to_cut = schedule.tokens_to_cut(plan.cache, first)
    # At every step, only a user's scorer may ask for earlier queries.
    asks_at_steps = spec.timing is Timing.EACH_TOKEN and spec.has_users_code
    layers = spec.anatomy.owners if asks_at_steps or first < spec.prompt else list(to_cut)
    return {
        index: remembered(plan, plan.layers[index], results[index], first, to_cut.get(index))
        for index in layers
    }


def remembered(
    plan: Plan, layer: LayerPlan, result: LayerResult, first: int, to_cut: int | None
) -> Recent:
    """Return one layer's, whose next cut was `to_cut` tokens away when the pass began."""
    spec = plan.spec
    count = len(plan.arrivals)
    last = first + count - 1
    window = schedule.voters_of(spec, layer.index)
    voters = schedule.voters_in(spec, layer.index, to_cut, count)
    queries, votes, totals, _ = plan.cache.recent.get(layer.index, Recent())

    if voters or spec.timing is Timing.EACH_TOKEN:
        new = rotated(result.queries, layer, last=window)
        queries = new if queries is None else torch.cat([queries, new], 2)[:, :, -window:]

    votes = tuple(vote for vote in votes if vote.last > last - window)
    if voters:
        origins = layer.own(layer.columns.origins)
        if plan.arrivals.single:  # a graph's next replay would overwrite its tensors
            votes += (Vote(last, origins.clone(), result.logits[:, :, None].clone()),)
        elif result.voters is not None:
            votes += (Vote(last, origins, result.voters),)

    if spec.scorer and spec.timing is Timing.PROMPT and not spec.calibration:
        unrotated = result.queries.float()
        partners = layer.layer.rotary.partners(unrotated.device)
        total = spec.scorer.query_total(unrotated, layer.columns.index, partners)
        if total is not None:
            totals = total if totals is None else totals + total
    return Recent(queries, votes, totals, result.repeated)
