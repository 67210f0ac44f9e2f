from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from explorer.policies.base import ScoreBasedPolicy
from explorer.policies.view import View
from explorer.settings import knob

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class H2O(ScoreBasedPolicy):
    """Heavy hitters (arXiv 2306.14048): the newest keys, and those most attended to so far.

    Each key-value head chooses for itself; with grouped queries, by the mean over its group.
    Unlike the paper's code, it evicts inside a prompt too, so the cache never exceeds its budget.
    """

    summary = "Each head keeps the newest tokens, and the older ones that it attended to most."
    score_name = "attention received so far"
    scan_decay = 1.0  # so the compiled scan works out `score`, where it can

    heavy: int = knob(128, "Older tokens kept for their score", slider=512)
    window: int = knob(128, "Newest tokens that always stay", least=1, slider=1024)

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(tokens // 2, tokens - tokens // 2)

    @property
    def size(self) -> int:
        return self.heavy + self.window

    @property
    def protected(self) -> int:
        return self.window

    def score(self, view: View) -> "Tensor":
        return view.previous + view.attention.mean(1)
