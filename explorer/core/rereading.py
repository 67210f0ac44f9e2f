"""Reads tokens that an engine has accepted once more: for a new cache, or for hidden states."""

from array import array
from typing import Protocol

from explorer.core.attention.forward import Needs, Pass
from explorer.core.cache import chunks
from explorer.core.cache.cache import Cache
from explorer.core.cache.hidden import HiddenStates
from explorer.core.model.anatomy import Anatomy
from explorer.record.detail import Selection

_LEAST = Needs(slice(0, 1), 1, may_fuse=True)


class Reader(Protocol):
    """What this needs of an `Engine`, which it leaves unchanged."""

    anatomy: Anatomy
    tokens: array
    cache: Cache
    selection: Selection | None
    fuses: bool

    def empty_cache(self, start: int = 0) -> Cache: ...
    def run(
        self, cache: Cache, index: int, tokens: list[int], parents: None, needs: Needs
    ) -> Pass: ...


def afresh(engine: Reader, start: int, with_states: bool) -> tuple[Cache, HiddenStates | None]:
    """A cache of the tokens from `start`, as if the stream began there."""
    cache, hidden = engine.empty_cache(start), HiddenStates() if with_states else None
    _fill(engine, cache, range(start, len(engine.tokens)), hidden, cache)
    return cache, hidden


def hidden_states(engine: Reader) -> HiddenStates:
    """Those that the engine would have, if it had kept them from the start."""
    cache, hidden, cut = engine.empty_cache(), HiddenStates(), 0
    if selection := engine.selection:
        cut = selection.kept.shape[-1]
        _fill(engine, cache, range(cut), hidden, engine.cache)
        cache.cut(selection.kept)
        hidden.keep_only(selection.kept)
    _fill(engine, cache, range(cut, len(engine.tokens)), hidden, engine.cache)
    return hidden


def _fill(
    engine: Reader, cache: Cache, steps: range, hidden: HiddenStates | None, judge: Cache
) -> None:
    """Read `steps` into `cache`, and keep the states of the tokens that `judge` holds."""
    while steps:
        size = min(len(steps), chunks.longest(engine.anatomy, cache, engine.fuses))
        size = min(size, cache.longest_pass(steps.start) or size)
        chunk = engine.tokens[steps.start : steps.start + size].tolist()
        tried = engine.run(cache, steps.start, chunk, None, _LEAST)
        tried.entering(cache, slice(0, size))[1]()
        cache.trim(steps.start + size)
        if hidden is not None:
            hidden.add(steps.start, tried.states, judge, len(engine.tokens))
        steps = steps[size:]
