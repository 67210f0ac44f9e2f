"""The last hidden states of the tokens that a policy keeps, for contrastive search."""

from collections.abc import Iterable

import numpy as np

from explorer.core.cache.cache import Cache


class HiddenStates:
    def __init__(self) -> None:
        self._states: dict[int, np.ndarray] = {}  # by stream index
        self._sweep_at = 0

    def __len__(self) -> int:
        return len(self._states)

    def add(self, index: np.ndarray, states: np.ndarray, cache: Cache) -> None:
        self._states.update(zip(index.tolist(), map(np.copy, states), strict=True))
        if len(self) > self._sweep_at:  # asking the device what it holds is too slow for each step
            self._sweep(cache)

    def of(self, cache: Cache) -> np.ndarray:
        """[tokens, width], for the tokens that the policy has left to any head."""
        self._sweep(cache)
        return np.array(list(self._states.values()))

    def keep_only(self, kept: Iterable[int]) -> None:
        self._states = {index: self._states[index] for index in kept}
        self._sweep_at = len(self) * 5 // 4 + 64

    def _sweep(self, cache: Cache) -> None:
        kept, tables = cache.stream_indices(), cache.tables
        if kept and all(table.native_window and table.scores is None for table in tables):
            # The model's own window frees keys too, but only the policy's evictions count here.
            known = np.array(list(self._states))
            seen = (table.rule.sees(known[-1:] + 1, known) for table in tables)
            kept = known[np.any([np.broadcast_to(each, known.shape) for each in seen], 0)].tolist()
        self.keep_only(kept)
