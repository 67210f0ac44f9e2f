"""The page's state and the commands that change it: plain Python, with no widget and no torch.

Commands return at once. The worker (worker.py) then catches up with what they ask for.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from explorer.app.state import choices
from explorer.app.state.catalogue import StudyRequest
from explorer.app.state.playback import Playback
from explorer.app.state.setup import MODELS, Setup
from explorer.core.policies import Sink
from explorer.record.trace import Trace


@dataclass(frozen=True)
class Activity:
    text: str
    share: float | None = None


class Session:
    def __init__(self, setup: Setup) -> None:
        self.lock = threading.RLock()
        self.listeners: list[Callable[[], None]] = []
        self.setup = setup  # what is asked for
        self.choices = choices.PolicyChoices(setup.policy)
        self.shown: Playback | None = None
        self.shown_setup: Setup | None = None  # what `shown` answers
        self.replaying = False
        self.goal = 0  # the step asked for
        self.opening = True  # the source is new, so the run will choose the goal
        self.playing = False
        self.speed = 20.0  # tokens a second
        self.layer, self.head = 0, 0
        self.tab = "Live"
        self.activity: Activity | None = Activity(f"Loading {setup.model}")
        self.error = ""
        self.halted = False  # after a failure that would only repeat, until the next command
        self.closed = False
        self.imposed = 0  # counts changes of `setup` that no control made
        self.study: StudyRequest | None = None
        self.study_share = 0.0
        self.results: dict[str, tuple[StudyRequest, Any]] = {}
        self._size = setup.policy.size or 64
        self._next_tick = 0.0

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock:
            yield
        self._announce()

    @property
    def stale(self) -> bool:
        """Whether the run on show was made with other settings than those asked for."""
        if self.replaying:
            return False
        return self.shown_setup is None or self.shown_setup.key != self.setup.key

    @property
    def playhead(self) -> int:
        """The step on show, or -1 if there is none."""
        return min(self.goal, len(self.shown.trace) - 1) if self.shown else -1

    @property
    def size(self) -> int:
        """The cache size in use, or the last that was."""
        return self.setup.policy.size or self._size

    def change(self, *, imposed: bool = False, **fields: Any) -> None:
        with self.changing():
            self._size, before = self.size, self.setup
            self.setup = replace(before, **fields)
            instruct = f"{self.setup.model}-Instruct"
            if fields.get("mode") == "Chat" and instruct in MODELS:
                self.setup, imposed = replace(self.setup, model=instruct), True
            if self.setup.source != before.source or self.replaying:
                self.opening, self.playing = True, self.setup.mode != "Read"
            if self.replaying:
                self.replaying, self.shown_setup, imposed = False, None, True
            self.error, self.halted = "", False
            try:  # at every change, since a definition that fails falls back to the run on show
                self.setup = replace(self.setup, policy=self.choices.as_defined(self.setup.policy))
            except (ValueError, TypeError) as error:
                self.error = f"The old definition runs. The new one refuses these settings: {error}"
            self.imposed += imposed

    def adjust(self, kind: type, **values: Any) -> None:
        """Change fields of the decoder, the policy or a wrapper: of whichever is of this kind."""
        with self.lock:
            try:
                if type(self.setup.decoder) is kind:
                    self.change(decoder=replace(self.setup.decoder, **values))
                else:
                    self.change(policy=choices.adjusted(self.setup.policy, kind, values))
            except (ValueError, TypeError) as error:
                self.complain(str(error))

    def choose_policy(self, name: str) -> None:
        with self.lock:
            policy = self.choices.instead_of(self.setup.policy, name, self.size)
            self.change(policy=policy, imposed=True)

    def choose_bits(self, bits: int) -> None:
        with self.lock:
            self.change(policy=choices.with_bits(self.setup.policy, bits), imposed=True)

    def choose_sharing(self, name: str) -> None:
        with self.lock:
            self.change(policy=choices.with_sharing(self.setup.policy, name), imposed=True)

    def refresh_policies(self) -> None:
        """Offer the user's new policies, and run the one on show again if it was redefined."""
        with self.changing():
            if self.choices.refresh(self.setup.policy) and not self.replaying:
                self.change(imposed=True)

    def choose_cell(self, sinks: int, window: int) -> None:
        self.change(policy=Sink(sinks, window), imposed=True)

    def say(self, message: str) -> None:
        with self.lock:
            self.change(messages=(*self.setup.messages, message))

    def replay(self, trace: Trace) -> None:
        shown = Playback(trace)
        with self.lock:
            self.change(
                policy=shown.built_in_policy or self.setup.policy, mode="Read", imposed=True
            )
            self.replaying, self.playing, self.opening = True, False, False
            self.goal = max(len(trace) - 1, 0)
            self.show(shown, self.setup)

    def seek(self, index: int) -> None:
        with self.changing():
            self.goal, self.halted = max(0, min(index, self._last_step())), False

    def step(self, by: int) -> None:
        with self.lock:
            self.playing = False
            # Quick presses of Step add up, even while the model is still at the first of them.
            self.seek((self.goal if by > 0 else self.playhead) + by)

    def reset(self) -> None:
        with self.changing():
            self.playing, self.opening, self.goal = False, False, 0

    def play(self, playing: bool) -> None:
        with self.changing():
            self.playing, self.halted, self._next_tick = playing, False, time.monotonic()
            if self.shown and not self.stale and not self.opening:
                again = playing and self.shown.finished and self.playhead == self._last_step()
                self.goal = 0 if again else max(self.playhead, 0)

    def tick(self) -> float | None:
        """Move the playhead on by the clock. Returns the seconds to the next step, if playing."""
        with self.lock:
            if not self.playing or self.stale or self.shown is None or self.opening:
                return None
            now, last = time.monotonic(), len(self.shown.trace) - 1
            if self.goal >= last:
                self._next_tick = now  # time spent waiting for the model is not made up for
                if self.shown.finished:
                    self.play(False)
                return None
            if now >= self._next_tick:
                self._next_tick = max(self._next_tick, now - 0.1)
                steps = 1 + int((now - self._next_tick) * self.speed)
                self.goal = min(self.goal + steps, last)
                self._next_tick += steps / self.speed
                self._announce()
            return max(self._next_tick - now, 0.001)

    def pick_head(self, layer: int, head: int) -> None:
        with self.changing():
            if self.shown is not None:
                info = self.shown.trace.info
                self.layer = min(max(layer, 0), info.layers - 1)
                self.head = min(max(head, 0), info.heads - 1)

    def set(self, **fields: Any) -> None:
        """For fields that need no more than storing: speed, tab, activity and the study's."""
        with self.changing():
            vars(self).update(fields)

    def start_study(self, request: StudyRequest) -> None:
        with self.lock:
            self.play(False)
            self.set(study=request, study_share=0.0, error="")

    def complain(self, message: str) -> None:
        """Show a problem, and put the controls back to the settings in force."""
        with self.changing():
            self.error = message
            self.imposed += 1

    def show(self, shown: Playback, setup: Setup) -> None:
        with self.changing():
            info, before = shown.trace.info, self.shown and self.shown.trace.info
            if not before or (before.layers, before.heads) != (info.layers, info.heads):
                self.layer, self.head = info.showcase_layer, 0
            self.shown, self.shown_setup, self.activity = shown, setup, None

    def fail(self, message: str) -> None:
        """What was asked for cannot be had, so go back to the run on show."""
        with self.lock:
            self.playing, self.activity, self.study = False, None, None
            self.halted = self.shown_setup is None or not self.stale
            if self.shown_setup is not None:
                self.setup, self.opening = self.shown_setup, False
                self.goal = max(self.playhead, 0)
            self.complain(message)

    def _announce(self) -> None:
        for listener in self.listeners:
            listener()

    def _last_step(self) -> int:
        bounded = self.shown and (self.shown.finished or self.setup.mode == "Read")
        return max(self.shown.length - 1, 0) if self.shown and bounded else 2**31
