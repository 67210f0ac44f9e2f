"""Compares formulas with math-verify, in a process of its own.

A model may write a formula that takes for ever to work out, such as a tower of powers. The
library's own time limit works only in a main thread, and the page runs studies in another. So this
file is also run as a script, which answers line by line and is ended if it takes too long.
"""

import atexit
import json
import logging
import subprocess
import sys
import threading
from functools import lru_cache

SECONDS = 20.0  # for one comparison, after which the reply counts as wrong


class _Checker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def ask(self, answer: str, reply: str) -> bool:
        with self._lock:
            try:
                verdict = self._exchange(json.dumps([answer, reply]))
            except BaseException:  # Ctrl-C too, or its late verdict would go to the next question
                self._stop()
                raise
            if not verdict:
                self._stop()
            return verdict == "True"

    def _exchange(self, question: str) -> str:
        if self._process is None or self._process.poll() is not None:
            self._start()
        process = self._process
        assert process and process.stdin and process.stdout
        timer = threading.Timer(SECONDS, process.kill)
        timer.start()
        try:
            print(question, file=process.stdin, flush=True)
            return process.stdout.readline().strip()
        finally:
            timer.cancel()

    def _start(self) -> None:
        self._stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # so that a Ctrl-C reaches only us
        )
        assert self._process.stdout
        if self._process.stdout.readline().strip() != "ready":
            raise RuntimeError("math-verify, which marks formulas, did not start. Install it")

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


_checker = _Checker()


@lru_cache(maxsize=4096)
def is_right(reply: str, answer: str) -> bool:
    """Return whether the result that math-verify finds in `reply` equals the formula `answer`."""
    return _checker.ask(answer, reply)


def _serve() -> None:
    from math_verify import parse, verify

    logging.disable(logging.WARNING)  # it warns that its own time limit is off
    print("ready", flush=True)
    for line in sys.stdin:
        answer, reply = json.loads(line)
        if "\\boxed" not in answer and "$" not in answer.replace("\\$", ""):
            answer = f"\\boxed{{{answer}}}"
        expected = parse(answer, parsing_timeout=None)
        found = parse(reply, parsing_timeout=None)
        print(verify(expected, found, timeout_seconds=None), flush=True)


if __name__ == "__main__":
    _serve()
