"""What a prompt's cut has kept, and why, by stream index."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from explorer.core.eviction.decide import Decision
from explorer.core.eviction.recent import Recent
from explorer.core.plan import LayerPlan, Plan
from explorer.record.detail import Selection


def selection_of(plan: Plan, decisions: Sequence[Decision], recent: dict[int, Recent]) -> Selection:
    """`plan` is of the prompt's last pass. A layer that borrows keys shows its lender's."""
    anatomy = plan.anatomy
    votes = []
    scores = []
    kept = []
    windows = []
    for index in anatomy.owners:
        layer = plan.layers[index]
        own_scores, own_kept = _fates(plan, layer, decisions[plan.cache.homes[index].table])
        repeats = anatomy.groups // layer.layer.groups
        votes.append(_votes(plan, layer, recent[index]).numpy(force=True))
        scores.append(own_scores.numpy(force=True).repeat(repeats, 0))
        kept.append(own_kept.numpy(force=True).repeat(repeats, 0))
        windows.append(max(rule.protected for rule in layer.rules))
    by_layer = (np.array(by_owner)[anatomy.owner_of] for by_owner in (votes, scores, kept, windows))
    return Selection(*by_layer)


def _votes(plan: Plan, layer: LayerPlan, recent: Recent) -> Tensor:
    """Return [heads, prompt]: the attention that each head's voters gave to the older keys."""
    length = plan.spec.prompt
    device = layer.layer.device
    votes = torch.zeros(plan.anatomy.heads, length, device=device, dtype=torch.float32)
    by_group = votes.view(len(layer.rules), -1, length)
    for group, rule in enumerate(layer.rules if recent.votes else ()):
        older = torch.arange(max(0, length - rule.protected), device=device)[None]
        given = recent.attention_on(slice(group, group + 1), older, length - 1 - rule.voters)
        by_group[group, :, : older.shape[1]] = given[0]
    return votes


def _fates(plan: Plan, layer: LayerPlan, decision: Decision) -> tuple[Tensor, Tensor]:
    """Return the scores and whether each key stays, both [groups, prompt]."""
    columns = layer.columns
    span = plan.arrivals.span
    shape = layer.layer.groups, plan.spec.prompt
    origins = layer.own(columns.origins)
    # A key that has left by its age was never scored. A spare column takes all of those.
    targets = origins.where(layer.own(columns.expiry) > span, shape[1])
    by_column = torch.zeros_like(origins, dtype=torch.float32)
    if decision.scores is not None:
        by_column = layer.own(decision.scores)[:, 0].float()
    by_column = by_column.masked_fill(layer.own(columns.is_pinned), torch.inf)
    scores = by_column.new_full((shape[0], shape[1] + 1), torch.nan).scatter_(1, targets, by_column)
    stays = layer.own(decision.until) > span
    kept = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, targets, stays)
    return scores[:, :-1], kept[:, :-1]
