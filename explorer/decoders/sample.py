from dataclasses import dataclass

import numpy as np

from explorer.decoders.base import Adjust, Choices, Decoder, Engine
from explorer.settings import knob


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

    def choose(self, engine: Engine, adjust: Adjust) -> Choices:
        while True:
            random = np.random.default_rng(None if self.seed is None else [self.seed, len(engine)])
            logits, tokens = adjust([], engine.logits).sort(descending=True, stable=True)
            logits = logits[: self.top_k or None]
            logits = logits if logits.is_mps else logits.double()  # MPS has no float64
            chances = (logits / self.temperature).softmax(0)
            totals = (chances * (chances.cumsum(0) - chances < self.top_p)).cumsum(0)
            passed = (totals / totals[-1] <= random.random()) & (totals < totals[-1])
            yield engine.step(tokens.gather(0, passed.sum()[None])[0].where(totals[-1] > 0, -1)), 0
