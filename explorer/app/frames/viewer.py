"""Remembers what one view in one browser has been sent, and makes frames of only what changed."""

import time
from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np

from explorer.app.frames import keys, overview
from explorer.app.frames.study import study_record
from explorer.app.state.catalogue import STUDIES
from explorer.app.state.playback import Playback
from explorer.app.state.session import Session

Frame = dict[str, Any]  # the records that have changed, by their names in static/store.js

_IN_FLIGHT = 2  # frames that a view may owe an acknowledgement for; later changes are merged
_SILENCE_SECONDS = 5  # after which one more is sent anyway, in case messages were lost
_CHART_SECONDS = {True: 1.0, False: 0.15}  # by whether it is playing: charts are slow to draw
_NONE = np.empty(0, int)


class Viewer:
    def __init__(self) -> None:
        self.sent = self.painted = 0  # frames are numbered from 1
        self._sent_at = 0.0
        self.retry: float | None = None  # seconds until a part that was held back is due
        self._sent_for: dict[str, Any] = {}
        self._tokens = _NONE
        self._rows: set[int] = set()
        self._charted = 0.0

    def frame(self, session: Session) -> Frame | None:
        """The next frame; None if there is no news, or the view has not caught up."""
        self.retry = None
        silent = time.monotonic() - self._sent_at > _SILENCE_SECONDS
        if self.sent - self.painted >= _IN_FLIGHT and not silent:
            return None
        frame: Frame = {}

        def offer(name: str, key: Any, make: Callable[[], Any]) -> None:
            if name not in self._sent_for or self._sent_for[name] != key:
                self._sent_for[name], frame[name] = key, make()

        with session.lock:
            status = _status(session)
            shown, index, setup = session.shown, session.playhead, session.setup
            head = session.layer, session.head
            result = session.results.get(session.tab)
            plans = session.stale and not session.opening and setup.mode == "Read"
        offer("status", status, lambda: status)
        offer("study", result, lambda: result and study_record(*result))

        if shown and index >= 0 and plans:
            planned = setup.policy, shown.trace.info, index, head[0]
            offer("plan", planned, lambda: keys.plan_record(*planned))
        else:
            offer("plan", None, lambda: None)
        if shown and index >= 0:
            reach = index if shown.facts.score_name else shown.facts.budget or index
            reach = max(reach, (plans and setup.policy.budget) or 0)
            self._add_run(frame, offer, shown, index, head, reach, status["playing"])
        else:
            offer("run", None, lambda: None)
        if not frame:
            return None
        self.sent, self._sent_at = self.sent + 1, time.monotonic()
        return {**frame, "number": self.sent}

    def _add_run(
        self,
        frame: Frame,
        offer: Callable[[str, Any, Callable[[], Any]], None],
        shown: Playback,
        index: int,
        head: tuple[int, int],
        reach: int,
        playing: bool,
    ) -> None:
        records, described = shown.records, overview.run_record(shown)
        offer("run", (shown, described), lambda: described)
        offer("restart", (shown, head), lambda: head)
        if "restart" in frame:
            self._tokens, self._rows = _NONE, set()
        covered = [(name, min(len(other), index + 1)) for name, other in shown.baselines.items()]
        offer("step", (shown, index, covered), lambda: overview.step_record(shown, index))
        chosen = records.selection is not None
        offer("selection", (shown, head, chosen), lambda: keys.selection_record(records, *head))

        needed = keys.tokens_needed(records, index, *head, reach)
        new, old = np.setdiff1d(needed, self._tokens), np.setdiff1d(self._tokens, needed)
        if len(new) or len(old):
            frame["tokens"] = {**keys.tokens_record(records, new), "drop": old}
            frame["norms"] = keys.norms_record(records, new, *head)
        self._tokens = needed

        wanted = set(range(max(0, index - overview.MAP_ROWS + 1), index + 1))
        if wanted != self._rows:
            rows = (keys.row_record(shown, at, *head) for at in sorted(wanted - self._rows))
            frame["rows"] = {"add": [row for row in rows if row], "drop": [*self._rows - wanted]}
        self._rows = wanted

        charts = (shown, index, head, covered)
        wait = self._charted + _CHART_SECONDS[playing] - time.monotonic()
        if self._sent_for.get("series") != charts and wait > 0 and "restart" not in frame:
            self.retry = wait
        elif self._sent_for.get("series") != charts:
            self._charted = time.monotonic()
            offer("series", charts, lambda: overview.series_record(shown, [index], *head))
            offer("retention", (shown, index), lambda: keys.retention_record(records, index))


class StatusRecord(TypedDict):
    mode: str
    tab: str
    question: str | None
    studyShare: float | None
    playing: bool
    speed: float
    stale: bool
    length: int
    activity: dict[str, Any] | None
    error: str
    note: str


def _status(session: Session) -> StatusRecord:
    shown, activity, setup = session.shown, session.activity, session.setup
    study = STUDIES.get(session.tab)
    return {
        "mode": setup.mode,
        "tab": session.tab,
        "question": study.question if study else None,
        "studyShare": session.study_share if session.study else None,
        "playing": session.playing,
        "speed": session.speed,
        "stale": session.stale,
        "length": shown.length if shown else 0,
        "activity": vars(activity) if activity else None,
        "error": session.error,
        "note": setup.document.note if setup.mode == "Read" and not session.replaying else "",
    }
