from dataclasses import dataclass
from typing import Self

from explorer.policies.base import Policy
from explorer.policies.sink import Sink
from explorer.settings import knob


@dataclass(frozen=True)
class Window(Policy):
    """Window attention: `Sink` with no sinks."""

    summary = "Keeps only the newest tokens. Cheap, but most models collapse once the first goes."

    window: int = knob(256, "Newest tokens that the query sees", least=1, slider=1024)

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(tokens)

    @property
    def budget(self) -> int:
        return self.window

    def as_run(self, shiftable: bool) -> Policy:
        return Sink(0, self.window).as_run(shiftable)
