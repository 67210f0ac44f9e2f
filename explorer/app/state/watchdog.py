"""Stops a user's policy that does not return. It holds the lock that every stream needs."""

import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from explorer.app.state.loop import Loop
from explorer.policies import Policy

PATIENCE = 20.0  # seconds that one call of a policy's method may take
_AFTER_AN_INTERRUPT = 1.0  # a call that is quicker than this is not the one that was meant
_GRACE = 3.0  # seconds in which a call must end, once it has been stopped
_LOOK_EVERY = 0.25


class Stopped(BaseException):
    """Raised inside a user's method. Like KeyboardInterrupt, it passes an `except Exception`."""


class Watchdog:
    def __init__(self, watched: Loop, warn: Callable[[str], None]) -> None:
        """`warn` is given a message if a call on the `watched` thread cannot be stopped."""
        self._watched = watched
        self._warn = warn
        self._call: FrameType | None = None  # the one that was running at the last look
        self._began = 0.0
        self._stopped_at: float | None = None
        self._is_interrupted = False
        self.loop = Loop("sink-explorer-watchdog", self._look)

    def interrupt(self) -> None:
        """Stop the call in hand soon, since the user has given up waiting for it."""
        self._is_interrupted = True
        self.loop.wake()

    def _look(self) -> float | None:
        thread = self._watched.thread
        call = _users_call(thread) if thread else None
        now = time.monotonic()
        if call is not self._call or call is None:
            self._is_interrupted &= self._call is None and call is not None
            self._call = call
            self._began = now
            self._stopped_at = None
        if thread is None or call is None:
            return _LOOK_EVERY if thread else None
        if self._stopped_at is None:
            if now - self._began > (_AFTER_AN_INTERRUPT if self._is_interrupted else PATIENCE):
                _raise_in(thread)
                self._stopped_at = now
        elif now - self._stopped_at > _GRACE:
            self._warn(
                f"{call.f_code.co_qualname} does not return, and cannot be stopped. No model can "
                "run until it does, so restart the kernel"
            )
            self._stopped_at = float("inf")  # it is said once
        return _LOOK_EVERY


def explain(stopped: Stopped) -> str:
    """Return a message with the user's own lines of the traceback."""
    frames = list(traceback.walk_tb(stopped.__traceback__))
    first = next((at for at, (frame, _) in enumerate(frames) if _is_users_method(frame)), 0)
    lines = "".join(traceback.StackSummary.extract(frames[first:]).format())
    return (
        f"{frames[first][0].f_code.co_qualname} did not return, and was stopped. Does it loop for "
        f"ever? On this page, one call may take {PATIENCE:g} seconds.\n{lines}".strip()
    )


def _users_call(thread: threading.Thread) -> FrameType | None:
    """Return the outermost frame in which the thread runs a method of a user's policy."""
    frame = sys._current_frames().get(thread.ident or 0)  # noqa: SLF001
    found = None
    while frame:
        if _is_users_method(frame):
            found = frame
        frame = frame.f_back
    return found


def _is_users_method(frame: FrameType) -> bool:
    code = frame.f_code
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in ("explorer", "torch", "transformers") or not code.co_argcount:
        return False
    return isinstance(frame.f_locals.get(code.co_varnames[0]), Policy)


def _raise_in(thread: threading.Thread) -> None:
    """Python raises it before the thread's next instruction, but not inside a call into C."""
    number = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(number, ctypes.py_object(Stopped))
