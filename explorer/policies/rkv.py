from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from explorer.policies.base import ScoreBasedPolicy
from explorer.policies.snapkv import WIDEST_KERNEL, pooled
from explorer.policies.view import View
from explorer.settings import knob

if TYPE_CHECKING:
    from torch import Tensor

_ALIKE = 0.5  # the cosine above which two keys count as saying the same


@dataclass(frozen=True)
class RKV(ScoreBasedPolicy):
    """R-KV (arXiv 2505.24133): keys that are attended to stay, and those that repeat others go."""

    picker_group = "By score, every so many tokens"
    summary = "Now and then, each head keeps the keys that matter and that do not repeat others."
    score_name = "its importance, less its redundancy"

    capacity: int = knob(256, "Keys that a head keeps at a cut", least=2, slider=1024)
    every: int = knob(128, "Tokens between two cuts", least=1, slider=256)
    window: int = knob(8, "Newest tokens: they stay, and they vote", least=1, slider=64)
    kernel: int = knob(7, "Width of the pooling", least=1, most=WIDEST_KERNEL, slider=21, step=2)
    mix: float = knob(0.07, "Weight of importance against redundancy", most=1, step=0.01)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel % 2 == 0:
            raise ValueError(f"kernel must be odd, not {self.kernel}")
        if self.capacity <= self.window:
            raise ValueError(
                f"capacity ({self.capacity}) must be larger than window ({self.window}), "
                "which is part of it"
            )

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(max(2, tokens), min(128, max(1, tokens // 2)), min(8, max(1, tokens // 4)))

    @property
    def size(self) -> int:
        return self.capacity

    @property
    def when(self) -> int:
        return self.every

    @property
    def protected(self) -> int:
        return self.window

    def score(self, view: View) -> "Tensor":
        keys = view.keys  # [groups, keys, channels]
        logits = view.recent_queries @ keys[:, None, : -self.window].mT / keys.shape[-1] ** 0.5
        importance = pooled(logits.amax(1).softmax(-1).mean(1), self.kernel, "max")
        scores = (self.mix - 1) * _redundancy(keys)
        scores[:, : -self.window] += self.mix * importance
        return scores


def _redundancy(keys: "Tensor") -> "Tensor":
    """Return [groups, keys]: how like the others each key is, as shares that add up to 1."""
    directions = keys / (keys.norm(dim=-1, keepdim=True) + 1e-8)
    cosines = directions @ directions.mT
    cosines.diagonal(dim1=1, dim2=2).zero_()
    age_order = keys.new_ones(keys.shape[1]).cumsum(0) - 1  # 0, 1, 2…
    newest_alike = age_order.masked_fill(cosines <= _ALIKE, 0).amax(-1, keepdim=True).long()
    return cosines.scatter_(2, newest_alike, 0).mean(1).softmax(-1)
