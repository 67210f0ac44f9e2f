"""Evicts many keys at once: after a prompt, or whenever a period's tokens have come."""

import torch
from torch import Tensor

from explorer.core.eviction.merging import merged
from explorer.core.eviction.ranking import survivors, winners
from explorer.core.eviction.recent import remembered
from explorer.core.eviction.view import Candidates, KeyView, level_heads, scores_of, updated
from explorer.core.plan import LayerPlan, Plan
from explorer.core.results import LayerResult, Verdict


def cut(plan: Plan, layer: LayerPlan, result: LayerResult) -> Verdict | None:
    """Score a layer's keys after the last token of a pass, and end those that lose.

    Return None if no head is due after all, because keys have expired meanwhile or are pinned.
    """
    columns = layer.columns
    count = len(plan.arrivals)
    first = plan.arrivals.first
    recent = remembered(plan, layer, result, first, plan.tokens_to_cut[layer.index])
    candidates = Candidates(plan, layer, result.queries, result.stored, recent.totals)
    expiry = layer.own(columns.expiry)
    is_living = (expiry > count) & ~layer.own(columns.is_pinned)
    previous = torch.zeros_like(expiry, dtype=torch.float32)
    if columns.previous is not None:
        previous = layer.own(columns.previous)

    def attention(view: KeyView) -> Tensor:
        origins = view.of_living(candidates.origins)
        return recent.attention_on(view.heads, origins, first + count - 1 - view.rule.voters)

    heads = level_heads(layer.rules, is_living.sum(1).tolist())
    views = _due(candidates.views(is_living, heads, count - 1, previous, attention), layer)
    if not views:
        return None
    scores = [scores_of(view) for view in views]
    until = expiry.clone()
    for view, stays in zip(views, _fates(candidates, views, scores), strict=True):
        until[view.heads].scatter_(1, view.living, torch.where(stays, count + 1, count))
    by_column = updated(previous, views, scores)
    return Verdict(until, by_column[:, None], merged(candidates, views, until))


def _due(views: list[KeyView], layer: LayerPlan) -> list[KeyView]:
    rule = layer.rules[0]
    if rule.competes:
        held = sum(view.living.numel() for view in views)
        return views if held >= (rule.capacity + rule.period) * len(layer.rules) else []
    return [x for x in views if x.living.shape[1] >= x.rule.capacity + x.rule.period]


def _fates(candidates: Candidates, views: list[KeyView], scores: list[Tensor]) -> list[Tensor]:
    """Return for each view [groups, keys], true where a key stays."""
    rule = views[0].rule
    older_wins = rule.policy.by_votes
    if not rule.competes:
        return [survivors(own, x.rule, older_wins) for x, own in zip(views, scores, strict=True)]
    by_head = [head for own in scores for head in own]
    origins = [head for view in views for head in view.of_living(candidates.origins)]
    fates = iter(winners(by_head, origins, rule, len(candidates.origins), older_wins))
    return [torch.stack([next(fates) for _ in view.groups]) for view in views]
