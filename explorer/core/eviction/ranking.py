"""Which keys stay, given their scores. Keys are listed oldest first.

Scores in float32 that lie within rounding of each other tie. Otherwise the way in which a text is
cut into passes would choose between keys that are worth the same.
"""

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, one_hot, pad

from explorer.policies.base import Allowance

_ROUNDING = 2**-19  # of a score's size


def lowest(scores: Tensor, protected: int) -> Tensor:
    """[groups, keys] → [groups, 1]: the slot of the one key that has to go."""
    scores = scores[:, : max(1, scores.shape[1] - protected)]
    # argmin gives the first of equal values, on every device.
    return scores.maximum(_highest_tie(scores.amin(1, keepdim=True))).argmin(1, keepdim=True)


def survivors(
    scores: list[Tensor], origins: list[Tensor], allowance: Allowance, older_wins: bool
) -> list[Tensor]:
    """For each head of a layer, [keys] of scores and stream indices → [keys], true if it stays."""
    counts = [len(each) for each in scores]
    if not any(counts):
        return [each.bool() for each in scores]
    ascending, places = torch.cat(scores).sort()
    levels = pad((ascending[1:] > _highest_tie(ascending[:-1])).cumsum(0), (1, 0))
    worth, index = torch.empty_like(levels).scatter_(0, places, levels), torch.cat(origins)
    heads = torch.cat([torch.full_like(each, head) for head, each in enumerate(origins)])
    # Best first: protected keys, then by score, then by age. Each sort keeps the last one's ties.
    order = index.argsort(descending=not older_wins, stable=True)
    ages = torch.cat([torch.arange(count, 0, -1, device=index.device) for count in counts])
    for key in (worth, (ages <= allowance.protected).byte()):
        order = order[key[order].argsort(descending=True, stable=True)]
    ranks = one_hot(heads[order], len(counts)).cumsum(0).gather(1, heads[order, None])[:, 0]
    safe = ranks <= allowance.floor
    spare = 0 if allowance.even else len(counts) * allowance.capacity - safe.sum()
    stays = torch.empty_like(safe).scatter_(0, order, safe | ((~safe).cumsum(0) <= spare))
    return list(stays.split(counts))


def _highest_tie(scores: Tensor) -> Tensor:
    if scores.dtype == torch.float64:
        return scores
    return leaky_relu(scores, 1 - 2 * _ROUNDING).mul_(1 + _ROUNDING)
