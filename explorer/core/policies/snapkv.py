from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from explorer.core.policies.base import PromptPolicy
from explorer.core.settings import knob
from explorer.record.parts import Selection

PerLayer = int | tuple[int, ...]


@dataclass(frozen=True)
class SnapKV(PromptPolicy):
    """SnapKV (arXiv 2404.14469): the prompt's last `window` queries vote on what to keep of it.

    The first feed is the prompt, and gets full attention. Nothing is evicted afterwards, so the
    cache grows again. With grouped queries a group's pooled votes are averaged and one set is
    kept per key-value head; the authors' code stores a copy per query head. Among equal votes
    the older key wins. Each number may be a list with one entry per layer.
    """

    summary = (
        "Shrinks the prompt once, by the votes of its last tokens. "
        "Nothing is evicted afterwards, so the cache grows again."
    )

    capacity: PerLayer = knob(256, "Prompt tokens kept", least=2, slider=1024, per_layer=True)
    window: PerLayer = knob(
        32, "Last prompt tokens: they vote", least=1, slider=128, per_layer=True
    )
    kernel: PerLayer = knob(7, "Width of the pooling", least=1, slider=21, step=2, per_layer=True)
    pooling: str = knob("max", "How neighbours' votes are merged", choices=("max", "avg"))

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = max(np.size(value) for value in (self.capacity, self.window, self.kernel))
        capacities, windows, kernels = self._per_layer(layers)
        if (kernels % 2 == 0).any():
            raise ValueError(f"kernel must be odd, not {self.kernel}")
        if (capacities <= windows).any():
            raise ValueError(
                f"capacity ({self.capacity}) must be larger than window ({self.window}), "
                "which is part of it"
            )

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(max(2, tokens), min(32, max(1, tokens // 4)))

    @property
    def size(self) -> int:
        return int(np.max(self.capacity))

    def voters(self, prompt: int, layers: int) -> np.ndarray:
        capacities, windows, _ = self._per_layer(layers)
        return np.where(prompt > capacities, windows, 0)

    def select(self, votes: np.ndarray, groups: int) -> Selection:
        layers, _, prompt = votes.shape
        capacities, windows, kernels = self._per_layer(layers)
        votes = np.where(np.arange(prompt) < prompt - windows[:, None, None], votes, 0)
        pooled = np.zeros((layers, groups, prompt), np.float32)
        kept = np.ones((layers, groups, prompt), bool)
        for layer in np.flatnonzero(prompt > capacities):
            older, kernel = prompt - windows[layer], kernels[layer]
            padded = np.pad(votes[layer, :, :older], ((0, 0), (kernel // 2, kernel // 2)))
            spans = sliding_window_view(padded, kernel, axis=-1)
            merged = spans.max(-1) if self.pooling == "max" else spans.mean(-1)
            pooled[layer, :, :older] = merged.reshape(groups, -1, older).mean(1)
            ranking = np.argsort(-pooled[layer, :, :older], kind="stable")
            losers = ranking[:, capacities[layer] - windows[layer] :]
            np.put_along_axis(kept[layer], losers, False, axis=-1)
        return Selection(votes, pooled, kept, windows)

    def _per_layer(self, layers: int) -> list[np.ndarray]:
        values = {"capacity": self.capacity, "window": self.window, "kernel": self.kernel}
        for name, value in values.items():
            if isinstance(value, tuple) and len(value) != layers:
                raise ValueError(f"{name} lists {len(value)} layers, but there are {layers}")
        return [np.full(layers, value) for value in values.values()]
