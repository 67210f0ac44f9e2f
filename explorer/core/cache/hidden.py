"""The last hidden states of the tokens that a policy keeps, for contrastive search."""

import copy

import torch
from torch import Tensor

from explorer.core.cache.cache import Cache
from explorer.record.detail import Selection


class HiddenStates:
    """Holds the states on the device, and now and then drops those of evicted tokens."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor]] = []  # stream indices, and their states
        self._count = 0
        self._sweep_at = 0  # the count at which the states of evicted tokens are next dropped

    def copy(self) -> "HiddenStates":
        twin = copy.copy(self)
        twin._parts = list(self._parts)  # noqa: SLF001
        return twin

    def add(self, first: int, states: Tensor, cache: Cache, cut: Selection | None) -> None:
        """`states` [tokens, width] begin at index `first`, and end the prompt if that was `cut`."""
        index = torch.arange(first, first + len(states), device=states.device)
        self._parts.append((index, states.clone()))
        self._count += len(states)
        if cut:
            every = torch.cat([index for index, _ in self._parts])
            self._keep(torch.tensor(cut.kept.any((0, 1)), device=every.device)[every])
        elif self._count > self._sweep_at:
            self.of(cache, first + len(states))

    def of(self, cache: Cache, length: int) -> Tensor:
        """[tokens, width], for the tokens that the policy has left to any head."""
        index = torch.cat([index for index, _ in self._parts])
        tables = cache.tables
        if all(table.retention.window and table.scores is None for table in tables):
            # The model's own window frees keys too, but only the policy's evictions count here.
            next_query = index.new_full((1,), length)
            seen = [table.retention.policy_sees(next_query, index[None]) for table in tables]
            return self._keep(torch.cat(seen).any(0))
        held = torch.cat([table.origins.flatten().to(index.device) for table in tables])
        return self._keep(torch.isin(index, held))

    def _keep(self, stays: Tensor) -> Tensor:
        kept = stays.nonzero()[:, 0]
        index, states = (torch.cat(like)[kept] for like in zip(*self._parts, strict=True))
        self._parts = [(index, states)]
        self._count = len(index)
        self._sweep_at = self._count * 5 // 4 + 64
        return states
