"""Which keys stay, given their scores. A head's keys are listed oldest first.

Scores in float32 that lie within rounding of each other tie. Otherwise the way in which a text is
cut into passes would choose between keys that are worth the same.
"""

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, pad

from explorer.core.cache.spec import HeadRule

_ROUNDING = 2**-19  # of a score's size


def lowest(scores: Tensor, protected: int) -> Tensor:
    """[groups, keys] → [groups, 1]: the one key of each head that has to go."""
    scores = scores[:, : scores.shape[1] - protected]
    # argmin gives the first of equal values, on every device.
    return scores.maximum(_highest_tie(scores.amin(1, keepdim=True))).argmin(1, keepdim=True)


def survivors(scores: Tensor, rule: HeadRule, older_wins: bool) -> Tensor:
    """[groups, keys] → the same, true for the `capacity` keys that each head keeps."""
    open_keys = scores.shape[1] - rule.protected
    worth = _levels(scores[:, :open_keys])
    age = torch.arange(open_keys, device=scores.device)
    unique_worth = worth * open_keys + (-age if older_wins else age)
    best = unique_worth.topk(rule.capacity - rule.protected, sorted=False).indices
    stays = torch.zeros_like(worth, dtype=torch.bool).scatter_(1, best, True)
    return pad(stays, (0, rule.protected), value=True)


def winners(
    scores: list[Tensor], origins: list[Tensor], rule: HeadRule, heads: int, older_wins: bool
) -> list[Tensor]:
    """Let so many `heads` compete. For each, [keys] of scores and origins → true if a key stays.

    A head keeps its best `floor` keys. The rest of the budget goes to the best of any head.
    """
    counts = [len(each) for each in scores]
    index = torch.cat(origins)
    head_of = torch.cat([torch.full_like(each, head) for head, each in enumerate(origins)])
    newness = torch.cat([torch.arange(count, 0, -1, device=index.device) for count in counts])
    is_protected = newness <= rule.protected

    worth = torch.cat(scores)
    # A whole model's scores can lie so close that ties by rounding would chain into one.
    if not rule.policy.shares_across_layers:
        worth = _levels(worth)

    # Best first: protected keys, then by score, then by age. Each sort keeps the last one's ties.
    order = index.argsort(descending=not older_wins, stable=True)
    for key in (worth, is_protected.byte()):
        order = order[key[order].argsort(descending=True, stable=True)]
    # This lists each head's keys worst first, as `newness` counts down from their number to 1.
    by_head = head_of[order].argsort(descending=True, stable=True).flip(0)
    rank_in_head = torch.empty_like(newness).scatter_(0, by_head, newness)
    is_safe = rank_in_head <= rule.floor
    shared = heads * rule.capacity - is_safe.sum()
    stays = is_safe | ((~is_safe).cumsum(0) <= shared)
    return list(torch.empty_like(stays).scatter_(0, order, stays).split(counts))


def _levels(scores: Tensor) -> Tensor:
    """Replace scores by whole numbers in the same order, which are equal where scores tie."""
    ascending, order = scores.sort()
    is_higher = ascending[..., 1:] > _highest_tie(ascending[..., :-1])
    levels = pad(is_higher.cumsum(-1), (1, 0))[..., : scores.shape[-1]]
    return torch.empty_like(levels).scatter_(-1, order, levels)


def _highest_tie(scores: Tensor) -> Tensor:
    if scores.dtype == torch.float64:
        return scores
    # This adds the rounding's share of each score's size, and leaves -inf as it is.
    return leaky_relu(scores, 1 - 2 * _ROUNDING).mul_(1 + _ROUNDING)
