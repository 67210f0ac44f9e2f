from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from explorer.decoders.base import Choose, Decoder, Engine
from explorer.settings import knob

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Sample(Decoder):
    """Draw from the model's distribution, after temperature, top-k and top-p, in that order.

    A draw depends on the seed and the stream index alone, so one call for 20 tokens gives the
    same text as two calls for 10. With `seed=None` every run differs.
    """

    summary = "Draws each token at random, by its probability."

    temperature: float = knob(1.0, "Higher is more adventurous", least=0.01, slider=2, step=0.01)
    top_k: int | None = knob(
        0, "Likeliest tokens to draw from; 0 is all", slider=100, optional=True
    )
    top_p: float = knob(1.0, "Probability to draw from", least=0.01, most=1, slider=1, step=0.01)
    seed: int | None = knob(None, "The same seed gives the same text", slider=100, optional=True)

    def for_sample(self, number: int) -> Decoder:
        return self if self.seed is None else replace(self, seed=self.seed + number)

    def begin(self, engine: Engine) -> Choose:
        return lambda scores: self._draw(scores, len(engine))

    def _draw(self, scores: "Tensor", index: int) -> "Tensor":
        random = np.random.default_rng(None if self.seed is None else [self.seed, index])
        scores, tokens = scores.sort(descending=True, stable=True)
        scores = scores[: self.top_k or None]
        scores = scores if scores.is_mps else scores.double()  # MPS has no float64
        chances = (scores / self.temperature).softmax(0)
        is_in_top_p = chances.cumsum(0) - chances < self.top_p
        totals = chances.where(is_in_top_p, 0).cumsum(0)
        is_passed = (totals / totals[-1] <= random.random()) & (totals < totals[-1])
        token = tokens.gather(0, is_passed.sum()[None])[0]
        return token.where(totals[-1] > 0, -1)
