from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from explorer.policies.base import Allowance, ScoreBasedPolicy
from explorer.policies.view import View
from explorer.settings import knob

if TYPE_CHECKING:
    from torch import Tensor

PerLayer = int | tuple[int, ...]
WIDEST_KERNEL = 1001  # pooling takes time in proportion


@dataclass(frozen=True)
class SnapKV(ScoreBasedPolicy):
    """SnapKV (arXiv 2404.14469): the prompt's last `window` queries vote on what to keep of it.

    The first feed is the prompt, and gets full attention. Nothing is evicted afterwards, so the
    cache grows again. With grouped queries a group's pooled votes are averaged and one set is
    kept per key-value head; the authors' code stores a copy per query head. Among equal votes
    the older key wins. Each number may be a list with one entry per layer; a list of equal
    numbers fits any depth.
    """

    picker_group = "By score, once after the prompt"
    summary = (
        "Shrinks the prompt once, by the votes of its last tokens. "
        "Nothing is evicted afterwards, so the cache grows again."
    )
    score_name = "pooled votes"
    when = "prompt"
    by_votes = True

    capacity: PerLayer = knob(256, "Prompt tokens kept", least=2, slider=1024, per_layer=True)
    window: PerLayer = knob(
        32, "Last prompt tokens: they vote", least=1, slider=128, per_layer=True
    )
    kernel: PerLayer = knob(
        7, "Width of the pooling", least=1, most=WIDEST_KERNEL, slider=21, step=2, per_layer=True
    )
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
        for name in ("voters", "select"):
            if hasattr(self, name):
                method = f"{type(self).__name__}.{name}"
                raise ValueError(f"{method} would never run; override score(view)")

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(max(2, tokens), min(32, max(1, tokens // 4)))

    @property
    def size(self) -> int:
        return int(np.max(self.capacity))

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        capacities, windows, _ = (each.tolist() for each in self._per_layer(layers))
        return list(map(Allowance, capacities, windows))

    def score(self, view: View) -> "Tensor":
        window = _in_layer(self.window, view.owner)
        kernel = _in_layer(self.kernel, view.owner)
        votes = view.attention[..., :-window]  # [groups, heads of a group, older keys]
        scores = view.previous.clone()
        scores[:, :-window] = pooled(votes, kernel, self.pooling).mean(1)
        return scores

    def _per_layer(self, layers: int) -> list[np.ndarray]:
        values = {"capacity": self.capacity, "window": self.window, "kernel": self.kernel}
        for name, value in values.items():
            if isinstance(value, tuple) and len(value) != layers and len(set(value)) > 1:
                raise ValueError(f"{name} lists {len(value)} layers, but there are {layers}")
        return [np.resize(value, layers) for value in values.values()]


def _in_layer(value: PerLayer, owner: int) -> int:
    """Return a setting's value in one layer. A list counts only the layers that own keys."""
    return value[owner % len(value)] if isinstance(value, tuple) else value


def pooled(votes: "Tensor", kernel: int, pooling: str) -> "Tensor":
    """Return the largest or the mean of each key's and its neighbours' votes, on the last axis."""
    merged = votes.clone()
    for distance in range(1, kernel // 2 + 1):
        later = np.s_[..., distance:]
        earlier = np.s_[..., :-distance]
        for keys, neighbours in ((later, earlier), (earlier, later)):
            so_far = merged[keys]
            near = votes[neighbours]
            merged[keys] = so_far.clip(min=near) if pooling == "max" else so_far + near
    return merged if pooling == "max" else merged / kernel
