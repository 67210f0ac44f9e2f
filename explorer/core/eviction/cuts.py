"""Evicts many keys at once: after a prompt, or whenever a period's tokens have come."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.eviction.ranking import survivors
from explorer.core.eviction.view import Candidates, KeyView, rotated, scores_of
from explorer.core.plan import LayerResult, Plan
from explorer.policies.base import ScoreBasedPolicy
from explorer.record.detail import Selection
from explorer.record.info import EMPTY


class Vote(NamedTuple):
    """The attention that some tokens gave in one key-value head."""

    group: int
    last: int  # the newest token's stream index
    origins: Tensor  # [keys], ascending
    shares: Tensor  # [heads of the group, tokens, keys]


class Recent(NamedTuple):
    """What one layer keeps of the newest tokens, since a view may show it."""

    queries: Tensor | None = None  # [groups, heads of a group, tokens, channels], rotated
    votes: tuple[Vote, ...] = ()
    totals: Tensor | None = None  # the sum of the policy's `query_total` over the prompt


def recent_after(plan: Plan, results: Sequence[LayerResult], first: int) -> dict[int, Recent]:
    """By row, what the cache keeps of the newest tokens after a pass from stream index `first`."""
    rules, schedule, count = plan.rules, plan.schedule, len(plan.arrivals)
    rooms = schedule.room(plan.cache, first)
    # Only a user's scorer may ask for earlier queries at every step.
    every = first < schedule.prompt or (rules.scores_each_token and not rules.inner.is_built_in())
    return {
        row: _remembered(
            plan, row, results[row], first, schedule.voters(row, rooms.get(row), count)
        )
        for row in (plan.anatomy.owners if every else rooms)
    }


def _remembered(plan: Plan, row: int, result: LayerResult, first: int, voters: int) -> Recent:
    """A layer's `Recent` after a pass from stream index `first`, whose last `voters` may vote."""
    rules, parts, count = plan.rules, plan.parts(row), len(plan.arrivals)
    queries, votes, totals = plan.cache.recent.get(row, Recent())
    last, window = first + count - 1, max(1, plan.schedule.allowances[row].protected)
    if voters or rules.scores_each_token:
        new = rotated(result.queries, *parts[0])
        queries = (new if queries is None else torch.cat([queries, new], 2))[:, :, -window:].clone()
    if rules.scorer and rules.cuts_prompt and not plan.schedule.calibration:
        by_token = result.queries.reshape(*result.queries.shape[:2], count, -1).float()
        partners = plan.anatomy.layers[row].rotary.partners(by_token.device)
        if (total := rules.scorer.query_total(by_token, parts[0][0].index, partners)) is not None:
            totals = total if totals is None else totals + total
    for (columns, segment), logits in zip(parts, result.voters if voters else (), strict=False):
        shares = logits.view(*logits.shape[:2], -1, logits.shape[-1]).softmax(-1)
        if rules.cuts_prompt:  # all of these will vote, so their sum is enough
            shares = shares.sum(2, keepdim=True)
        rows = columns.table.rows[segment]
        heads = zip(segment.groups, columns.order[rows], columns.origins[rows], shares, strict=True)
        votes += tuple(
            Vote(g, last, held[order], cast[..., order]) for g, order, held, cast in heads
        )
    return Recent(queries, tuple(vote for vote in votes if vote.last > last - window), totals)


def votes_for(recent: Recent, group: int, origins: Tensor, after: int) -> Tensor:
    """[heads of the group, keys]: the attention from the tokens after stream index `after`."""
    sums = []
    for _, last, held, shares in (vote for vote in recent.votes if vote.group == group):
        slots = torch.searchsorted(held, origins).clamp(max=len(held) - 1)
        sums.append(shares[:, after - last :].sum(1)[:, slots] * (held[slots] == origins))
    return torch.stack(sums).sum(0)


def cut(plan: Plan, policy: ScoreBasedPolicy, row: int, result: LayerResult) -> None:
    """Score the layer's keys after the pass, and end in its columns those that lose."""
    allowance, count = plan.schedule.allowances[row], len(plan.arrivals)
    views, due = list(_views(plan, row, result)), allowance.capacity + (plan.rules.period or 1)
    if allowance.even:
        views = [view for view in views if view.living.shape[1] >= due]
    elif sum(view.living.numel() for view in views) < due * plan.anatomy.layers[row].groups:
        views = []
    if not views:  # keys have expired meanwhile, or are pinned
        return
    origins = [each for view in views for each in view.candidates.origins_of(view.living)]
    scores = [scores_of(policy, view) for view in views]
    by_head = [head for each in scores for head in each]
    fates = iter(survivors(by_head, origins, allowance, policy.by_votes))
    for view, worth in zip(views, scores, strict=True):
        columns, rows = view.candidates.columns, view.candidates.rows
        columns.note_scores(rows, view.living[:, None], worth[:, None])
        stays = torch.stack([next(fates) for _ in worth])
        columns.until[rows].scatter_(1, view.living, stays + count)
        columns.views += [view] if plan.rules.merges else []


def selection_of(plan: Plan, recent: dict[int, Recent]) -> Selection:
    """What a prompt's last pass keeps of it. A layer that borrows keys shows its lender's."""
    anatomy, length, layers = plan.anatomy, plan.schedule.prompt, []
    for row in anatomy.owners:
        [(columns, segment)], window = plan.parts(row), plan.schedule.allowances[row].protected
        rows, span = columns.table.rows[segment], plan.arrivals.span
        held = (columns.expiry[rows.start] > span).nonzero()[:, 0]
        origins = columns.origins[rows.start, held]
        votes = origins.new_zeros(anatomy.heads, length, dtype=torch.float32)
        if recent[row].votes:
            older = torch.arange(max(0, length - window), device=origins.device)
            cast = (votes_for(recent[row], group, older, EMPTY) for group in segment.groups)
            votes = pad(torch.cat(list(cast)), (0, length - len(older)))
        scores = votes.new_full((len(segment.groups), length), torch.nan)
        kept = torch.zeros_like(scores, dtype=torch.bool)
        scores[:, origins] = 0 if columns.scores is None else columns.scores[rows, 0, held].float()
        scores[:, origins[columns.is_pinned[rows.start, held]]] = torch.inf
        kept[:, origins] = columns.until[rows, held] > span
        by_group = (x.repeat_interleave(anatomy.groups // len(x), 0) for x in (scores, kept))
        layers.append((*(x.numpy(force=True) for x in (votes, *by_group)), window))
    return Selection(*map(np.array, zip(*(layers[at] for at in anatomy.owner_of), strict=True)))


def _views(plan: Plan, row: int, result: LayerResult) -> Iterator[KeyView]:
    """One for each segment, or for each head where they hold different numbers of keys."""
    count, first = len(plan.arrivals), plan.arrivals.first
    recent = _remembered(plan, row, result, first, plan.voters(row))
    after = first + count - 1 - max(1, plan.schedule.allowances[row].protected)

    def attention(heads: Candidates, living: Tensor) -> Tensor:
        pairs = zip(heads.segment.groups[heads.heads], heads.origins_of(living), strict=True)
        return torch.stack([votes_for(recent, group, origins, after) for group, origins in pairs])

    for columns, segment in plan.parts(row):
        order = columns.order[columns.table.rows[segment]]
        lasts = ((columns.expiry > count) & ~columns.is_pinned)[columns.table.rows[segment]]
        lasts = lasts.gather(1, order)
        for head in range(len(order)) if len(set(lasts.sum(1).tolist())) > 1 else [None]:
            heads = Candidates(plan, columns, segment, result, head, recent.totals)
            living = order[heads.heads][lasts[heads.heads]].view(len(order[heads.heads]), -1)
            previous = torch.zeros_like(living, dtype=torch.float32)
            if columns.previous is not None:
                previous = columns.previous[heads.rows].gather(1, living)
            yield KeyView(heads, living, count - 1, previous, partial(attention, heads, living))
