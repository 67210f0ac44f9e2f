"""What one view has been sent of one run, and the parts of a frame that bring it up to date."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.app.frames import keys, overview
from explorer.app.frames.scored import Scored
from explorer.app.state.head_step import Head
from explorer.app.state.nearby_steps import MAP_ROWS
from explorer.app.state.playback import Playback
from explorer.policies import Policy

Frame = dict[str, Any]  # the records that have changed, by their names in static/store.js

_CHART_SECONDS = {True: 1.0, False: 0.15}  # by whether it is playing
_NONE = np.empty(0, int)


class Sent:
    """Remembers what each record was last made from, so that only news travels."""

    def __init__(self) -> None:
        self.retry: float | None = None  # seconds until a record that was held back is due
        self._keys: dict[str, Any] = {}
        self._times: dict[str, float] = {}

    def offer(self, frame: Frame, name: str, key: Any, make: Callable[[], Any]) -> None:
        if name not in self._keys or self._keys[name] != key:
            self._keys[name], frame[name] = key, make()
            self._times[name] = time.monotonic()

    def offer_value(self, frame: Frame, name: str, value: Any) -> None:
        self.offer(frame, name, value, lambda: value)

    def is_due(self, name: str, key: Any, seconds: float) -> bool:
        """For a record that is slow to make or to draw, and so is not sent with every step."""
        if self._keys.get(name) == key:
            return False
        wait = self._times.get(name, 0) + seconds - time.monotonic()
        self.retry = wait if wait > 0 else self.retry
        return wait <= 0


@dataclass(frozen=True)
class Place:
    """Where the screen stands, for all lanes."""

    index: int
    head: Head
    scored: Scored
    reach: int  # the widest window in play
    playing: bool


class Lane:
    def __init__(self) -> None:
        self.sent = Sent()
        self._tokens = _NONE
        self._rows: set[int] = set()

    def frame(self, shown: Playback | None, place: Place, planned: Policy | None) -> Frame:
        """`planned` is the policy that is being computed, to take this run's place."""
        frame: Frame = {}
        sent, index, head = self.sent, place.index, place.head
        sent.retry = None
        if shown is None:
            for name in ("run", "plan", "restart"):
                sent.offer_value(frame, name, None)
            return frame

        plan = planned and (planned, shown.trace.info, index, head.layer)
        sent.offer(frame, "plan", plan, lambda: plan and keys.plan_record(*plan))
        records, described = shown.records, overview.run_record(shown)
        sent.offer(frame, "run", (shown, described), lambda: described)
        sent.offer(frame, "restart", (shown, head), lambda: head)
        if "restart" in frame:
            self._tokens, self._rows = _NONE, set()
        covered = [(name, min(len(x), index + 1)) for name, x in shown.baselines().items()]
        timed = shown.greedy and min(len(shown.greedy), index + 1)
        detail, step = shown.detail(index), (shown, index, place.scored)
        known = covered, timed, shown.baselines_to_come(), detail is None
        sent.offer(frame, "step", (step, known), lambda: overview.step_record(*step))
        chosen = shown, head, records.selection is not None
        sent.offer(frame, "selection", chosen, lambda: keys.selection_record(records, *head))

        cut = shown.cut_before_the_map(index, head)
        sent.offer(
            frame, "cut", (shown, head, cut), lambda: cut and keys.row_record(shown, cut, head)
        )

        self._add_rows(frame, shown, place)
        self._add_tokens(frame, shown, place)
        charts = (shown, index, head, covered, detail is None)
        if "restart" in frame or sent.is_due("series", charts, _CHART_SECONDS[place.playing]):
            sent.offer(
                frame, "series", charts, lambda: overview.series_record(shown, [index], *head)
            )
            kept = shown, index, detail is None
            sent.offer(frame, "retention", kept, lambda: keys.retention_record(detail, index))
        return frame

    def _add_rows(self, frame: Frame, shown: Playback, place: Place) -> None:
        wanted = set(range(max(0, place.index - MAP_ROWS + 1), place.index + 1))
        made = (keys.row_record(shown, at, place.head) for at in sorted(wanted - self._rows))
        new, old = [row for row in made if row], self._rows - wanted
        if new or old:
            frame["rows"] = {"add": new, "drop": [*old]}
        self._rows = (self._rows - old) | {row["index"] for row in new}

    def _add_tokens(self, frame: Frame, shown: Playback, place: Place) -> None:
        needed = keys.tokens_needed(shown, place.index, place.head, place.reach)
        new, old = np.setdiff1d(needed, self._tokens), np.setdiff1d(self._tokens, needed)
        if len(new) or len(old):
            frame["tokens"] = {**keys.tokens_record(shown, new), "drop": old}
            frame["norms"] = keys.norms_record(shown.records, new, *place.head)
        self._tokens = needed
