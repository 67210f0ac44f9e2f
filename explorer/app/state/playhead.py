"""Which step is asked for, and the clock that moves it."""

import time

from explorer.app.state.head_step import Head
from explorer.app.state.playback import RunsOnShow


class Playhead:
    def __init__(self) -> None:
        self.goal = 0
        self.opening = True  # the source is new, so the run will choose the goal
        self.opens_at_end = False  # of a chat, wherever that turns out to be
        self.playing = False
        self.stop_at: int | None = None  # where playing pauses by itself
        self.speed = 20.0  # tokens a second
        self._due = 0.0

    def open(self, playing: bool) -> None:
        self.opening = True
        self.opens_at_end = False
        self.play(playing)

    def open_at_end(self) -> None:
        self.open(playing=False)
        self.opens_at_end = True

    def stand_at(self, index: int) -> None:
        self.goal = max(index, 0)
        self.opening = self.opens_at_end = False

    def play(self, playing: bool, stop_at: int | None = None) -> None:
        self.playing = playing
        self.stop_at = stop_at
        self._due = time.monotonic()

    def tick(self, shown: RunsOnShow, head: Head) -> float | None:
        """Move on by the clock. Returns the seconds to the next step, unless that must wait."""
        now, last = time.monotonic(), shown.computed - 1

        def is_ready(index: int) -> bool:
            drawn = all(lane.has_row(index, head) or not lane.recomputes for lane in shown.lanes)
            return index <= last and drawn

        if not is_ready(self.goal + 1):
            self._due = now  # time spent waiting for the model is not made up for
            self.playing = not (self.goal >= last and shown.finished)
            return None
        self._due = max(self._due, now - 0.5)  # a distant view asks only a few times a second
        while self._due <= now and is_ready(self.goal + 1):
            self.goal += 1
            self._due += 1 / self.speed
            if self.goal == self.stop_at:
                self.play(False)
                return None
        return max(self._due - now, 0.001)
