from dataclasses import dataclass
from typing import TYPE_CHECKING

from explorer.policies.scorer import Scorer
from explorer.policies.view import View

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Knorm(Scorer):
    """Key norms (arXiv 2406.11430): short keys tend to get the most attention, so they stay.

    The paper spares the first two layers. Here, as in kvpress, every layer is cut.
    """

    picker_group = "By score, once after the prompt"
    summary = "Each head keeps its shortest keys."
    score_name = "minus its norm"

    when: str = "prompt"

    def score(self, view: View) -> "Tensor":
        return -view.keys.norm(dim=-1)
