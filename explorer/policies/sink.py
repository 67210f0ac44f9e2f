from dataclasses import dataclass, replace
from typing import Self

from explorer.policies.base import Policy, Rules
from explorer.policies.numbering import Array, CacheOrder, Numbering, SinkNumbering
from explorer.settings import knob


@dataclass(frozen=True)
class Sink(Policy):
    """StreamingLLM (arXiv 2309.17453): the first `sinks` tokens and the `window` before the query.

    positions:
        "shifted": position ids count the tokens in the cache, as in the paper.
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_users_sees and self.rules.positions == "stale":
            raise ValueError(
                f"{type(self).__name__} has its own sees, so it is not known which stale position "
                'ids its keys would get. Use positions="shifted" or "original"'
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
        rules = replace(super().rules, sinks=self.sinks)
        if rules.numbering.moves_keys:  # a subclass gives out ids of its own
            return rules
        if self.has_users_sees and self.positions == "shifted":
            return replace(rules, numbering=CacheOrder())  # only the cache knows what is held
        return replace(rules, numbering=self._numbering, positions=self.positions)

    @property
    def _numbering(self) -> Numbering:
        if self.positions == "original":
            return Numbering()
        return SinkNumbering(self.sinks, self.window, is_stale=self.positions == "stale")

    def as_run(self, shiftable: bool) -> Policy:
        is_stuck = self.positions == "shifted" and not shiftable and not self.has_users_sees
        return replace(self, positions="stale") if is_stuck else self

    def sees(self, index: Array, origins: Array) -> Array:
        return (origins < self.sinks) | (origins >= index - self.window)

    # The core follows `rules.numbering`. These two say the same, for a subclass to build on.

    def arrival(self, index: Array) -> Array:
        return self._numbering.stored_at(index)

    def position_ids(self, index: Array, origins: Array) -> Array:
        shift = self._numbering.ids(index, origins) - self._numbering.stored_at(origins)
        return self.arrival(origins) + shift
