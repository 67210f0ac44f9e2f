from dataclasses import dataclass, replace
from typing import Self

from explorer.policies.base import Array, Policy, Rules
from explorer.settings import knob


@dataclass(frozen=True)
class Sink(Policy):
    """StreamingLLM (arXiv 2309.17453): the first `sinks` tokens and the `window` before the query.

    positions:
        "shifted": position ids are places in the cache, as in the paper.
        "original": they are stream indices. On a short text this scores like "shifted"; the two
            part only beyond the model's trained length.
        "stale": a common bug. A key keeps the id that it had on arrival, while the query stays
            at the cache's length.
    """

    summary = "Keeps the first tokens (the sinks) and the newest (the window)."

    sinks: int = knob(4, "First tokens that are never evicted", slider=16)
    window: int = knob(252, "Newest tokens that the query sees", least=1, slider=1024)
    positions: str = knob(
        "shifted", "How position ids are given out", choices=("shifted", "original", "stale")
    )

    @classmethod
    def sized(cls, tokens: int) -> Self:
        sinks = min(4, tokens - 1)
        return cls(sinks, tokens - sinks)

    @property
    def budget(self) -> int:
        return self.sinks + self.window

    @property
    def rules(self) -> Rules:
        rules = super().rules  # a subclass may give out ids of its own
        return replace(
            rules, sinks=self.sinks, positions=None if rules.moves_keys else self.positions
        )

    def as_run(self, shiftable: bool) -> Policy:
        stuck = self.positions == "shifted" and not shiftable
        return replace(self, positions="stale") if stuck else self

    def sees(self, index: Array, origins: Array) -> Array:
        return (origins < self.sinks) | (origins >= index - self.window)

    def evicted_before(self, index: Array, origins: Array) -> Array:
        """How many tokens that are older than each held key a query no longer sees."""
        return (origins >= self.sinks) * (index - self.budget).clip(min=0)

    def arrival(self, index: Array) -> Array:
        # A shift keeps distances inside the window, so there stream indices stand in for it.
        return index - self.evicted_before(index, index) if self.positions == "stale" else index

    def position_ids(self, index: Array, origins: Array) -> Array:
        is_shifted = self.positions == "shifted"
        return self.arrival(origins) - self.evicted_before(index, origins) * is_shifted
