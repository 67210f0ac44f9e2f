"""The ways in which a policy gives out position ids.

`index` is the stream index of a query and `origins` those of keys, as tensors or numpy arrays that
broadcast. A key is rotated once, by `stored_at`, as it enters the cache. core/shift.py works out
what must be rotated when a query is to see that key at another id.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from explorer.policies.tokens import Tokens

Array: TypeAlias = Any  # of torch or numpy


@dataclass(frozen=True)
class Numbering:
    """Position ids are stream indices."""

    # Any key's id may change from step to step, so copies of the keys are rotated in every pass.
    moves_keys: ClassVar[bool] = False
    # The ids stay below the cache's size, however long the stream is.
    is_bounded: ClassVar[bool] = False

    def stored_at(self, index: Array) -> Array:
        """Return the position by which a token's key is rotated as it enters the cache."""
        return index

    def ids(self, index: Array, origins: Array) -> Array:
        """Return the ids at which a query sees its keys, its own included."""
        return origins

    def distances(self, index: Array, origins: Array) -> Array:
        """Return how far back each key lies, as a model's own sliding window counts it."""
        return index - origins


@dataclass(frozen=True)
class SinkNumbering(Numbering):
    """Ids count the sinks, the pinned tokens and the window, and skip what has been evicted."""

    is_bounded = True

    sinks: int
    window: int
    is_stale: bool = False  # a key keeps the id that it had on arrival
    pins: Tokens = field(default_factory=Tokens)

    def evicted_before(self, index: Array, origins: Array) -> Array:
        """Return how many tokens that are older than each held key a query no longer sees."""
        end = origins.clip(max=index - self.window).clip(min=self.sinks)
        behind_window = end - self.sinks
        if not self.pins:
            return behind_window
        pinned = self.pins.below(end) - self.pins.between(0, self.sinks)
        return behind_window - pinned

    def stored_at(self, index: Array) -> Array:
        # A shift keeps the distances inside the window, so there stream indices stand in for it.
        return index - self.evicted_before(index, index) if self.is_stale else index

    def ids(self, index: Array, origins: Array) -> Array:
        if self.is_stale:
            return self.stored_at(origins)
        return origins - self.evicted_before(index, origins)

    def distances(self, index: Array, origins: Array) -> Array:
        evicted_between = self.evicted_before(index, index) - self.evicted_before(index, origins)
        return index - origins - evicted_between

    @property
    def leading(self) -> int | None:
        """The number of sinks and pinned tokens if they are the stream's first, and else None."""
        count = self.sinks + self.pins.count_from(self.sinks)
        return None if self.pins.count_from(count) else count


@dataclass(frozen=True)
class CacheOrder(Numbering):
    """Each head's keys are numbered 0, 1, 2… and the query comes next."""

    moves_keys = True
    is_bounded = True

    def ids(self, index: Array, origins: Array) -> Array:
        """`origins` must be all of a head's keys, oldest first, after any padding of -1."""
        return (origins >= 0).cumsum(-1) - 1


@dataclass(frozen=True)
class OwnIds(Numbering):
    """A user's `position_ids` gives out the ids."""

    moves_keys = True

    position_ids: Callable[[Array, Array], Array]

    def ids(self, index: Array, origins: Array) -> Array:
        return self.position_ids(index, origins)
