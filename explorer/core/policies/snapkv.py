from dataclasses import dataclass
from itertools import permutations
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from explorer.core.policies.arrays import ArrayView
from explorer.core.policies.base import Allowance, PromptPolicy
from explorer.core.policies.view import View
from explorer.core.settings import knob
from explorer.record.detail import Selection

if TYPE_CHECKING:
    from torch import Tensor

PerLayer = int | tuple[int, ...]


@dataclass(frozen=True)
class SnapKV(PromptPolicy):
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
        if self.shares_between and self.selects_itself:
            raise ValueError(f"{type(self).__name__} shares out a budget, so override only score")

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(max(2, tokens), min(32, max(1, tokens // 4)))

    @property
    def size(self) -> int:
        return int(np.max(self.capacity))

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        if self.selects_itself:
            return super().allowances(layers, prompt)
        capacities, windows, _ = (each.tolist() for each in self._per_layer(layers))
        return list(map(Allowance, capacities, windows))

    def score(self, view: View) -> "Tensor":
        place = getattr(view, "owner", view.layer)  # lists count only the layers that own keys
        window, kernel = (
            value[place % len(value)] if isinstance(value, tuple) else value
            for value in (self.window, self.kernel)
        )
        votes = view.attention[..., :-window]  # [groups, heads of a group, older keys]
        pooled, takes_max = votes + 0, self.pooling == "max"
        for shift in range(1, kernel // 2 + 1):
            for here, there in permutations([np.s_[..., shift:], np.s_[..., :-shift]]):
                own, near = pooled[here], votes[there]
                pooled[here] = own.clip(min=near) if takes_max else own + near
        scores = view.previous + 0
        scores[:, :-window] = pooled.mean(1) / (1 if takes_max else kernel)
        return scores

    # The rest is for subclasses that override `voters` or `select`, and may call these.

    @property
    def selects_itself(self) -> bool:
        return (type(self).voters, type(self).select) != (SnapKV.voters, SnapKV.select)

    def voters(self, prompt: int, layers: int) -> np.ndarray:
        capacities, windows, _ = self._per_layer(layers)
        return np.where(prompt > capacities, windows, 0)

    def select(self, votes: np.ndarray, groups: int) -> Selection:
        layers, _, prompt = votes.shape
        capacities, windows, _ = self._per_layer(layers)
        older = np.arange(prompt) < prompt - windows[:, None, None]
        scores = np.zeros((layers, groups, prompt), np.float32)
        for layer in np.flatnonzero(prompt > capacities).tolist():
            view: Any = ArrayView(scores[layer], votes[layer].reshape(groups, -1, prompt), layer)
            scores[layer] = self.score(view)
        ranks = np.where(older, -scores, -np.inf).argsort(stable=True).argsort()
        kept = ranks < capacities[:, None, None]
        return Selection(np.where(older, votes, 0), scores, kept, windows)

    def _per_layer(self, layers: int) -> list[np.ndarray]:
        values = {"capacity": self.capacity, "window": self.window, "kernel": self.kernel}
        for name, value in values.items():
            if isinstance(value, tuple) and len(value) != layers and len(set(value)) > 1:
                raise ValueError(f"{name} lists {len(value)} layers, but there are {layers}")
        return [np.resize(value, layers) for value in values.values()]
