from dataclasses import dataclass

import numpy as np

from explorer.core.decoders.base import Adjust, Choices, Decoder, Engine, softmax
from explorer.core.settings import knob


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
            logits = adjust([], engine.logits).astype(np.float64) / self.temperature
            tokens = np.argsort(-logits, kind="stable")[: self.top_k or None]
            chances = softmax(logits[tokens])
            chances[chances.cumsum() - chances >= self.top_p] = 0
            yield engine.attempt([int(random.choice(tokens, p=chances / chances.sum()))]), 0
