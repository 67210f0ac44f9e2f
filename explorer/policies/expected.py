import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from explorer.policies.base import Allowance, ScoreBasedPolicy
from explorer.policies.view import View
from explorer.settings import knob

if TYPE_CHECKING:
    from torch import Tensor

_SINKS = 4  # they always stay, and their queries are too unusual to count
_FUTURE = 512  # positions after the prompt, over which the rotation is averaged


@dataclass(frozen=True)
class ExpectedAttention(ScoreBasedPolicy):
    """Expected attention (arXiv 2510.00636): what later queries would draw from each key.

    Later queries are taken to be Gaussian, with the mean and covariance of the prompt's.
    """

    picker_group = "By score, once after the prompt"
    summary = "Each head keeps the first four tokens, and those that later queries should need."
    score_name = "the attention expected of later queries, times the value's norm"
    when = "prompt"

    capacity: int = knob(256, "Prompt tokens kept", least=_SINKS + 1, slider=1024)

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(max(tokens, _SINKS + 1))

    @property
    def size(self) -> int:
        return self.capacity

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        return [Allowance(self.capacity, protected=0, least=_SINKS + 1)] * layers

    def query_total(self, queries: "Tensor", origins: "Tensor", partners: "Tensor") -> "Tensor":
        """Return Σ xxᵀ for x = (query, 1): the count, the sum and the sum of squares in one."""
        extended = queries.new_ones(*queries.shape[:-1], queries.shape[-1] + 1)
        extended[..., :-1] = queries  # [groups, heads of a group, tokens, channels]
        extended.masked_fill_((origins < _SINKS)[:, None], 0)
        return extended.mT @ extended

    def score(self, view: View) -> "Tensor":
        moments = view.query_totals / view.query_totals[..., -1:, -1:].clamp(min=1)
        mean = moments[..., :-1, -1:]  # [groups, heads of a group, channels, 1]
        covariance = moments[..., :-1, :-1] - mean @ mean.mT
        rotation = view.mean_rotation(view.index + 1 + ahead for ahead in range(_FUTURE))
        # Rμ·k is μ·Rᵀk, so the keys are rotated instead of the mean and the covariance.
        keys = (view.keys @ rotation)[:, None]
        channels = keys.shape[-1]
        is_sink = view.origins < _SINKS
        logits = (keys @ mean)[..., 0] / math.sqrt(channels)
        logits += ((keys @ covariance) * keys).sum(-1) / (2 * channels)
        attention = logits.masked_fill(is_sink[:, None], -math.inf).softmax(-1).mean(1)
        return (attention * view.values.norm(dim=-1)).masked_fill(is_sink, math.inf)
