from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from explorer.bundle import sample_text
from explorer.policies.base import ScoreBasedPolicy
from explorer.policies.view import View
from explorer.settings import knob

if TYPE_CHECKING:
    from torch import Tensor

_AHEAD = [2**power for power in range(17)]  # the distances at which later queries are expected


@dataclass(frozen=True)
class TriAttention(ScoreBasedPolicy):
    """TriAttention (arXiv 2604.04921): what a head's usual query would draw from each key later.

    The usual query is measured on `calibration`, a text or token ids; by default a bundled text.
    """

    picker_group = "By score, every so many tokens"
    summary = "Now and then, each head keeps the keys that its usual query will want later."
    score_name = "the logit that later queries should give it, standardised"

    capacity: int = knob(256, "Keys that a head keeps at a cut", least=1, slider=1024)
    every: int = knob(128, "Tokens between two cuts", least=1, slider=256)
    calibration: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.calibration
        if hasattr(given, "tolist"):
            given = given.tolist()
        if given is not None and not (isinstance(given, str | list | tuple | range) and given):
            raise ValueError(f"calibration must be a text or token ids, not {given!r:.80}")
        if not isinstance(given, str | None):
            object.__setattr__(self, "calibration", tuple(given))

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(tokens, min(128, max(1, tokens // 2)))

    @property
    def label(self) -> str:
        own = "" if self.calibration is None else ", own calibration"
        return f"{type(self).__name__}({self.capacity}, {self.every}{own})"

    @property
    def size(self) -> int:
        return self.capacity

    @property
    def when(self) -> int:
        return self.every

    def calibration_text(self) -> str | Sequence[int]:
        return self.calibration or sample_text("essay")

    def query_total(self, queries: "Tensor", origins: "Tensor", partners: "Tensor") -> "Tensor":
        """Return [groups, heads of a group, 3, channels]: sums of queries, moduli and ones."""
        total = queries.new_full((*queries.shape[:2], 3, len(partners)), len(origins))
        total[:, :, 0] = queries.sum(2)
        total[:, :, 1] = _moduli(queries, partners).sum(2)
        return total

    def score(self, view: View) -> "Tensor":
        mean, modulus, _ = (view.query_totals / view.query_totals[:, :, 2:]).unbind(2)
        # The paper's series in the distance is the product of the rotated mean and the rotated key.
        later = mean @ view.mean_rotation(view.index + 1 + each for each in _AHEAD).T
        scatter = (modulus - _moduli(mean, view.partners)) / 2  # each pair's is in two channels
        scores = later @ view.keys.mT + scatter @ _moduli(view.keys, view.partners).mT
        scores = _tied(scores)
        spread = scores.std(-1, correction=0, keepdim=True).clamp(min=1e-6)
        return ((scores - scores.mean(-1, keepdim=True)) / spread).amax(1)


def _moduli(vectors: "Tensor", partners: "Tensor") -> "Tensor":
    """Return for each channel the length of the pair that it is rotated in."""
    return vectors.hypot(vectors[..., partners])


def _tied(scores: "Tensor") -> "Tensor":
    """Make equal the scores that differ only by rounding, which standardising would magnify."""
    rising, keys = scores.sort(-1)
    noise = 4e-6 * rising.abs().amax(-1, keepdim=True)
    repeats = rising.diff(dim=-1, prepend=rising[..., :1] - 2 * noise - 1) <= noise
    return scores.scatter(-1, keys, rising.masked_fill(repeats, -float("inf")).cummax(-1).values)
