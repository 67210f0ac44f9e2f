"""A thread that exists only while it has something to do, so that none can leak."""

import threading
from collections.abc import Callable


class Loop:
    """Calls `turn` again and again. It returns the seconds until its next call, or None to rest."""

    def __init__(self, name: str, turn: Callable[[], float | None]) -> None:
        self._name, self._turn = name, turn
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._woken = False

    @property
    def thread(self) -> threading.Thread | None:
        """None while it rests."""
        return self._thread

    def wake(self) -> None:
        with self._changed:
            self._woken = True
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                self._thread.start()

    def wait(self, timeout: float) -> bool:
        """Wait for the loop to rest; false if it has not."""
        with self._changed:
            return self._changed.wait_for(lambda: self._thread is None, timeout)

    def _run(self) -> None:
        resting = False
        while not resting:
            delay = None
            try:
                with self._changed:
                    self._woken = False
                if threading.main_thread().is_alive():  # or else Python is shutting down
                    delay = self._turn()
            except BaseException:
                self._woken = False
                raise
            finally:
                with self._changed:
                    if delay:
                        self._changed.wait_for(lambda: self._woken, delay)
                    if resting := delay is None and not self._woken:
                        self._thread = None
                        self._changed.notify_all()
