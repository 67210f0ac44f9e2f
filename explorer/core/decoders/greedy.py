from dataclasses import dataclass
from typing import TYPE_CHECKING

from explorer.core.decoders.base import Adjust, Choices, Decoder

if TYPE_CHECKING:
    from explorer.core.runtime.engine import Engine


@dataclass(frozen=True)
class Greedy(Decoder):
    """Always take the likeliest token."""

    summary = "Always takes the likeliest token."

    def choose(self, engine: "Engine", adjust: Adjust) -> Choices:
        while True:
            yield engine.attempt([int(adjust([], engine.logits).argmax())]), 0
