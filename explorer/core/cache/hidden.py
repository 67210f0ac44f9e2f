"""The last hidden states of cached tokens, for contrastive search."""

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
        """[tokens, width], for the tokens that any head holds."""
        self._sweep(cache)
        return np.array(list(self._states.values()))

    def _sweep(self, cache: Cache) -> None:
        self._states = {index: self._states[index] for index in cache.stream_indices()}
        self._sweep_at = len(self) * 5 // 4 + 64
