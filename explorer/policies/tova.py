from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from explorer.policies.base import ScoreBasedPolicy
from explorer.policies.view import View
from explorer.settings import knob

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TOVA(ScoreBasedPolicy):
    """Token omission via attention (arXiv 2401.06104).

    Each layer drops the key that the newest query attends to least, averaged over its heads.
    That may be the query's own key.
    """

    summary = "Each layer drops the token that the newest query attends to least."
    score_name = "attention now, averaged over heads"
    scores_whole_layer = True
    scan_decay = 0.0  # so the compiled scan works out `score`, where it can

    capacity: int = knob(256, "Tokens that each layer keeps", least=1, slider=1024)

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(tokens)

    @property
    def size(self) -> int:
        return self.capacity

    def score(self, view: View) -> "Tensor":
        return view.attention.mean((0, 1)).expand_as(view.previous)  # the same for every group
