"""Tells an Explorer when a kernel has run the user's code: a cell, or another widget's callback."""

import threading
from collections.abc import Callable
from typing import Any

from IPython import get_ipython

_thread = threading.local()


def note_own_message() -> None:
    """Mark the message that this thread is handling as a screen's, which runs no user's code."""
    _thread.is_own_message = True


def watch(callback: Callable[[], None], on_interrupt: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` whenever the user's code has run. Return the function that ends this."""
    shell = get_ipython()
    if shell is None:
        return lambda: None

    def before() -> None:
        _thread.is_own_message = False

    def after() -> None:
        if not getattr(_thread, "is_own_message", False):
            callback()

    def after_cell(result: Any) -> None:
        if result and isinstance(result.error_in_exec, KeyboardInterrupt):
            on_interrupt()

    # IPython fires the first two around every cell, and around every message to a widget.
    handlers: dict[str, Any] = {
        "pre_execute": before,
        "post_execute": after,
        "post_run_cell": after_cell,
    }
    for event, handler in handlers.items():
        shell.events.register(event, handler)

    def stop() -> None:
        for event, handler in handlers.items():
            shell.events.unregister(event, handler)

    return stop
