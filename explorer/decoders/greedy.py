from dataclasses import dataclass

from explorer.decoders.base import Choose, Decoder, Engine


@dataclass(frozen=True)
class Greedy(Decoder):
    """Always take the likeliest token."""

    summary = "Always takes the likeliest token."

    def begin(self, engine: Engine) -> Choose:
        return lambda scores: scores.argmax()
