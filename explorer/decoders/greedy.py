from dataclasses import dataclass

from explorer.decoders.base import Adjust, Choices, Decoder, Engine


@dataclass(frozen=True)
class Greedy(Decoder):
    """Always take the likeliest token."""

    summary = "Always takes the likeliest token."

    def choose(self, engine: Engine, adjust: Adjust) -> Choices:
        while True:
            yield engine.step(adjust([], engine.logits).argmax()), 0
