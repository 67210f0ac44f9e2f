"""A set of stream indices, which answers for a number, a numpy array or a tensor alike."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from numbers import Integral
from typing import Any

import numpy as np

from explorer import checks

Indices = range | tuple[int, ...]
_LAST = 2**31 - 1  # a trace keeps stream indices in 32 bits
_WIDEST = 10_000_000  # from the first to the last of scattered tokens, which are listed


def indices_of(name: str, given: Any) -> Indices:
    """Return a number, a list or a range in the one form that equal sets share."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Integral):
        given = [given]
    if isinstance(given, str | bytes | dict) or not isinstance(given, Iterable):
        raise ValueError(f"{name} must be a whole number, a list or a range, not {given!r:.80}")
    if isinstance(given, range):
        listed: Any = given if given.step > 0 else given[::-1]
    else:
        listed = sorted({checks.whole(name, each, 0, _LAST) for each in given})
    if not listed:
        return ()
    first, last = (checks.whole(name, listed[at], 0, _LAST) for at in (0, -1))
    if len(listed) == last + 1 - first > 2:
        return range(first, last + 1)
    if last - first > _WIDEST:
        raise ValueError(f"{name} must be one range, or else lie within {_WIDEST:,} of each other")
    return tuple(listed)


def spans_of(indices: Indices) -> list[tuple[int, int]]:
    """Return each stretch of neighbours as its first index, and the one after its last."""
    if isinstance(indices, range):
        return [(indices.start, indices.stop)]
    stretches = np.split(np.array(indices), np.flatnonzero(np.diff(indices) > 1) + 1)
    return [(int(each[0]), int(each[-1]) + 1) for each in stretches if len(each)]


def indices_text(indices: Indices) -> str:
    """Return indices as a short text, such as "0–3, 17"."""
    parts = [str(a) if b == a + 1 else f"{a}–{b - 1}" for a, b in spans_of(indices)]
    return ", ".join(parts if len(parts) < 5 else [*parts[:2], "…", parts[-1]]) or "none"


@dataclass(frozen=True)
class Tokens:
    indices: Indices = ()

    def __len__(self) -> int:
        return len(self.indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (self.indices,)

    def __or__(self, other: "Tokens") -> "Tokens":
        if not (self and other):
            return self or other
        if max(len(self), len(other)) > _WIDEST:
            raise ValueError(f"a range of over {_WIDEST:,} tokens cannot be joined with others")
        return Tokens(indices_of("tokens", [*self.indices, *other.indices]))

    def below(self, index: Any) -> Any:
        """Return how many of them lie before `index`."""
        index = index if hasattr(index, "clip") else np.array(index)
        first, end = (self.indices[0], self.indices[-1] + 1) if self else (0, 0)
        if end - first == len(self):
            return (index - first).clip(0, len(self))
        if not hasattr(index, "new_tensor"):
            return self._arrays[None].searchsorted(index)
        if index.device not in self._arrays:
            self._arrays[index.device] = index.new_tensor(self._arrays[None]).long()
        # A tensor has been given, so torch is loaded. This package must work without it.
        return import_module("torch").bucketize(index.contiguous(), self._arrays[index.device])

    def between(self, start: int, stop: int) -> int:
        return max(0, int(self.below(stop) - self.below(start)))

    def count_from(self, start: int) -> int:
        return len(self) - int(self.below(start))

    def has(self, origins: Any) -> Any:
        return self.below(origins + 1) > self.below(origins)

    @cached_property
    def _arrays(self) -> dict[Any, Any]:
        """The indices, by device. A graph relies on their staying where they are."""
        return {None: np.array(self.indices)}
