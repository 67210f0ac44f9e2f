"""The last hidden states of the tokens that a policy keeps, for contrastive search."""

import copy

import numpy as np
import torch
from torch import Tensor

from explorer.core.cache.cache import Cache


class HiddenStates:
    """They stay on the device."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor]] = []  # stream indices, and their states
        self._count, self._sweep_at = 0, 0

    def copy(self) -> "HiddenStates":
        twin = copy.copy(self)
        twin._parts = list(self._parts)  # noqa: SLF001
        return twin

    def add(self, first: int, states: Tensor, cache: Cache, length: int) -> None:
        """`states` [tokens, width] begin at index `first`, and `cache` has read `length` tokens."""
        index = torch.arange(first, first + len(states), device=states.device)
        self._parts.append((index, states.clone()))
        self._count += len(states)
        if self._count > self._sweep_at:
            self.of(cache, length)

    def of(self, cache: Cache, length: int) -> Tensor:
        """[tokens, width], for the tokens that the policy has left to any head."""
        index, tables = torch.cat([index for index, _ in self._parts]), cache.tables
        if all(table.native_window and table.scores is None for table in tables):
            # The model's own window frees keys too, but only the policy's evictions count here.
            following = index.new_full((1,), length)
            seen = (
                table.ask(table.rule.sees, following, index).to(index.device) for table in tables
            )
            return self._keep(torch.stack([each.bool().expand_as(index) for each in seen]).any(0))
        held = torch.cat([table.origins.flatten().to(index.device) for table in tables])
        return self._keep(torch.isin(index, held))

    def keep_only(self, kept: np.ndarray) -> None:
        """`kept` [layers, groups, tokens] is what a cut left of the prompt."""
        index = torch.cat([index for index, _ in self._parts])
        self._keep(torch.tensor(kept.any((0, 1)), device=index.device)[index])

    def _keep(self, stays: Tensor) -> Tensor:
        rows = stays.nonzero()[:, 0]
        index, states = (torch.cat(like)[rows] for like in zip(*self._parts, strict=True))
        self._parts, self._count = [(index, states)], len(index)
        self._sweep_at = self._count * 5 // 4 + 64
        return states
