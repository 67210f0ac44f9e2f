from dataclasses import dataclass
from typing import TYPE_CHECKING

from explorer.policies.scorer import Scorer
from explorer.policies.view import View

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class KeyDiff(Scorer):
    """KeyDiff (arXiv 2504.15364): the keys that point away from their head's others stay."""

    picker_group = "By score, once after the prompt"
    summary = "Each head keeps the keys that are least like its others."
    score_name = "minus its cosine with the head's mean direction"

    when: str = "prompt"

    def score(self, view: View) -> "Tensor":
        directions = _unit(view.keys)  # [groups, keys, channels]
        return -(directions * _unit(directions.mean(1, keepdim=True))).sum(-1)


def _unit(vectors: "Tensor") -> "Tensor":
    return vectors / vectors.norm(dim=-1, keepdim=True).clamp(min=1e-12)
