"""Which keys stay, given their scores. Keys are listed oldest first."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from explorer.policies.base import Allowance


def survivors(
    scores: list[Tensor], origins: list[Tensor], newest: int, allowance: Allowance, older_wins: bool
) -> list[Tensor]:
    """For each head of a layer, [keys] of scores and stream indices → [keys], true if it stays."""
    counts = [len(each) for each in scores]
    worth, index = torch.cat(scores), torch.cat(origins)
    heads = torch.cat([torch.full_like(each, head) for head, each in enumerate(origins)])
    # Best first: protected keys, then by score, then by age. Each sort keeps the last one's ties.
    order = index.argsort(descending=not older_wins, stable=True)
    for key in (worth, (index > newest - allowance.protected).byte()):
        order = order[key[order].argsort(descending=True, stable=True)]
    ranks = one_hot(heads[order], len(counts)).cumsum(0).gather(1, heads[order, None])[:, 0]
    safe = ranks <= allowance.floor
    spare = len(counts) * allowance.capacity - safe.sum()
    stays = torch.empty_like(safe).scatter_(0, order, safe | ((~safe).cumsum(0) <= spare))
    return list(stays.split(counts))


def lowest(scores: Tensor, protected: int) -> Tensor:
    """[groups, keys] → [groups, 1]: the slot that `survivors` would evict, if one has to go."""
    # argmin gives the first of equal values, on every device.
    return scores[:, : max(1, scores.shape[1] - protected)].argmin(1, keepdim=True)
