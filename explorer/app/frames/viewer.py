"""One view in one browser: its frames hold only what it lacks."""

import time
from collections.abc import Callable
from functools import partial

from explorer.app.controls import bar
from explorer.app.frames.budgets import budgets_record
from explorer.app.frames.gallery import gallery_record
from explorer.app.frames.lane import Frame, Lane, Place, Sent
from explorer.app.frames.scored import scored_tokens
from explorer.app.frames.sinks import sinks_record
from explorer.app.frames.status import status_record, studies_record
from explorer.app.frames.study import study_record
from explorer.app.state import reloading
from explorer.app.state.page_state import ALL_HEADS, SINK_TOKENS, STUDIES_TAB
from explorer.app.state.playback import Playback
from explorer.app.state.session import Session

_ALL_HEADS_SECONDS = {True: 0.3, False: 0.15}  # between two pictures, by whether it is playing


class Viewer:
    def __init__(self, remembers: bool) -> None:
        """`remembers`: its tab keeps the settings over a reload."""
        self.sent = 0  # frames are numbered from 1
        self.heard = 0  # the number of its last command
        self.seen_at = time.monotonic()
        self._version: object = None  # of the session, when the last frame was made
        self._remembers, self._sent, self._lanes = remembers, Sent(), (Lane(), Lane())

    @property
    def retry(self) -> float | None:
        """Seconds until a record that was held back is due."""
        waits = (self._sent.retry, *(lane.sent.retry for lane in self._lanes))
        return min(filter(None, waits), default=None)

    def frame(self, session: Session) -> Frame | None:
        """The next frame, or None if there is no news."""
        if self._version is session.version and not self.retry:
            return None
        self._version = session.version
        frame: Frame = {}
        self._sent.retry = None
        with session.lock:
            self._add_state(frame, session)
            setup, page_state, index = session.setup, session.page_state, session.index
            lanes = session.shown.lanes if session.shown and index >= 0 else ()
            scored = scored_tokens(lanes, index)
            windows = [None if x.facts.score_name else x.facts.budget for x in lanes]
            windows += [None if setup.mode == "Chat" else x.budget for x in setup.policies]
            reach = max(window or index for window in windows)
            place = Place(index, session.head, scored, reach, session.playhead.playing)
            same_text = session.answered and session.answered.source == setup.source
            plans = session.stale and same_text and setup.mode == "Read" and not session.halted
            tab, order, page = page_state.tab, page_state.order, page_state.gallery_page
            finding = session.studies.findings.get(session.studies.chosen)
            fit = session.studies.budgets_on_show()

        main, rival, *_ = *lanes, None, None
        planned, planned_rival, *_ = *(setup.policies if plans else []), None, None
        frame |= self._lanes[0].frame(main, place, planned)
        if beside := self._lanes[1].frame(rival, place, planned_rival):
            frame["beside"] = beside
        if tab == STUDIES_TAB:
            self._sent.offer(frame, "study", finding, lambda: finding and study_record(finding))
            self._sent.offer(frame, "budgets", fit, lambda: fit and budgets_record(*fit))
        elif main:
            self._add_all_heads(frame, main, place, tab, order, page)
        if not frame:
            return None
        self.sent += 1
        return {**frame, "number": self.sent}

    def _add_state(self, frame: Frame, session: Session) -> None:
        offer = partial(self._sent.offer_value, frame)
        offer("heard", self.heard)
        offer("goal", session.playhead.goal)
        offer("status", status_record(session))
        offer("controls", bar.records(session))
        if session.page_state.tab == STUDIES_TAB:
            offer("studies", studies_record(session))
        if self._remembers:
            offer("settings", reloading.settings_of(session))
            offer("ownTexts", reloading.texts_of(session))

    def _add_all_heads(
        self, frame: Frame, shown: Playback, place: Place, tab: str, order: str, page: int
    ) -> None:
        make: Callable[[], object]
        if tab == ALL_HEADS:
            name, known = "gallery", (order, page, shown.copying is None)
            make = partial(gallery_record, shown, place.index, order, page)
        elif tab == SINK_TOKENS:
            name, known = "sinks", (tab, 0, shown.has_hidden_sizes(place.index))
            make = partial(sinks_record, shown, place.index)
        else:
            return
        steps = len(shown.recent_details(place.index))
        if place.playing and not steps and shown.recomputes:
            return  # the last picture stays, and says which steps it is of
        key = shown, place.index, steps, known, shown.recomputes
        if "restart" in frame or self._sent.is_due(name, key, _ALL_HEADS_SECONDS[place.playing]):
            self._sent.offer(frame, name, key, make)
