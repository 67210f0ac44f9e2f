"""Catches what one thread prints. A kernel would show it under whichever cell ran last."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

_CATCHER: ContextVar[Callable[[str], None] | None] = ContextVar("catcher", default=None)


class _Diverting:
    """Stands in for `sys.stdout`, and passes on all that other threads do with it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if (catch := _CATCHER.get()) is None:
            return self._stream.write(text)
        catch(text)
        return len(text)


@contextmanager
def caught_by(catch: Callable[[str], None]) -> Iterator[None]:
    """Give `catch` what this thread prints in the block. Outside a kernel, do nothing.

    The stand-in stays, because putting the stream back could undo another thread's redirection.
    """
    if type(sys.stdout).__module__.startswith("ipykernel."):
        sys.stdout = _Diverting(sys.stdout)
    token = _CATCHER.set(catch)
    try:
        yield
    finally:
        _CATCHER.reset(token)
