"""Evicts many keys at once: after a prompt, or whenever a period's tokens have come."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.eviction.merging import merged
from explorer.core.eviction.ranking import survivors, winners
from explorer.core.eviction.recent import remembered
from explorer.core.eviction.view import Candidates, KeyView, level_heads, scores_of, updated
from explorer.core.plan import LayerPlan, Plan
from explorer.core.results import LayerResult, Verdict


class _Scored(NamedTuple):
    """The heads of one layer that are due for a cut."""

    candidates: Candidates
    previous: Tensor  # [groups, columns]: the scores before
    views: list[KeyView]
    scores: list[Tensor]  # by view


def cuts(plan: Plan, results: Sequence[LayerResult]) -> dict[int, Verdict]:
    """Score the keys after the last token of a pass, and end those that lose.

    Return the verdict of each layer that is cut. None is while a prompt awaits its repetition.
    """
    due = [index for index, tokens in plan.tokens_to_cut.items() if tokens <= len(plan.arrivals)]
    if not due or (plan.spec.repeats_prompt and results[0].repeated is None):
        return {}
    verdicts = {}
    for sharing in _by_budget(plan, due):
        scored = (_scored(plan, plan.layers[index], results[index]) for index in sharing)
        layers = [layer for layer in scored if layer.views]
        fates = iter(_fates(layers))
        for layer in layers:
            own = [next(fates) for _ in layer.views]
            verdicts[layer.candidates.layer.index] = _verdict(layer, own)
    return verdicts


def _by_budget(plan: Plan, due: list[int]) -> list[list[int]]:
    """Group the layers that share a budget.

    Those have the same window of their own. A key that a sliding layer gave up would come back as
    the window refills, and the cache would outgrow its budget.
    """
    if not plan.layers[due[0]].rules[0].policy.shares_across_layers:
        return [[index] for index in due]
    groups: dict[int | None, list[int]] = {}
    for index in due:
        groups.setdefault(plan.layers[index].layer.native_window, []).append(index)
    return list(groups.values())


def _scored(plan: Plan, layer: LayerPlan, result: LayerResult) -> _Scored:
    """It has no views if no head is due after all, because keys have expired or are pinned."""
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
    return _Scored(candidates, previous, views, [scores_of(view) for view in views])


def _due(views: list[KeyView], layer: LayerPlan) -> list[KeyView]:
    rule = layer.rules[0]
    if rule.competes:
        held = sum(view.living.numel() for view in views)
        return views if held >= (rule.capacity + rule.period) * len(layer.rules) else []
    return [x for x in views if x.living.shape[1] >= x.rule.capacity + x.rule.period]


def _fates(layers: list[_Scored]) -> list[Tensor]:
    """Return for each view of these layers [groups, keys], true where a key stays."""
    views = [view for layer in layers for view in layer.views]
    scores = [own for layer in layers for own in layer.scores]
    if not views:
        return []
    rule = views[0].rule
    older_wins = rule.policy.by_votes
    if not rule.competes:
        return [survivors(own, x.rule, older_wins) for x, own in zip(views, scores, strict=True)]
    device = scores[0].device
    by_head = [head for own in scores for head in own.to(device)]
    by_view = (x.of_living(layer.candidates.origins) for layer in layers for x in layer.views)
    origins = [head for own in by_view for head in own.to(device)]
    heads = sum(len(layer.candidates.origins) for layer in layers)
    fates = iter(winners(by_head, origins, rule, heads, older_wins))
    return [torch.stack([next(fates) for _ in x.groups]).to(x.living.device) for x in views]


def _verdict(scored: _Scored, fates: list[Tensor]) -> Verdict:
    candidates = scored.candidates
    layer = candidates.layer
    count = len(candidates.plan.arrivals)
    until = layer.own(layer.columns.expiry).clone()
    for view, stays in zip(scored.views, fates, strict=True):
        until[view.heads].scatter_(1, view.living, torch.where(stays, count + 1, count))
    by_column = updated(scored.previous, scored.views, scored.scores)
    return Verdict(until, by_column[:, None], merged(candidates, scored.views, until))
