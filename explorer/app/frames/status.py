"""The records of what the session is doing."""

import re
from typing import Any, TypedDict

from explorer.app.state.catalogue import STUDIES
from explorer.app.state.playback import RunsOnShow
from explorer.app.state.session import Session


class StatusRecord(TypedDict):
    mode: str
    tab: str
    playing: bool
    speed: float
    stale: bool
    length: int
    activity: dict[str, Any] | None
    error: str
    remedy: str  # for that error, while there is no run to show
    note: str
    printed: str  # by the user's own code
    parted: int | None  # side by side, the first token in which the two texts differ


def status_record(session: Session) -> StatusRecord:
    shown, activity, setup = session.shown, session.activity, session.setup
    reads_document = setup.mode == "Read" and not session.replaying
    notes = [setup.document.remarks if reads_document else "", session.notice]
    return {
        "mode": "Read" if session.replaying else (session.answered or setup).mode,
        "tab": session.page_state.tab,
        "playing": session.playhead.playing,
        "speed": session.playhead.speed,
        "stale": session.stale,
        "length": shown.length if shown else 0,
        "activity": vars(activity) if activity else None,
        "error": "\n".join(map(_as_sentence, filter(None, [*session.dropped, session.error]))),
        "remedy": _remedy(session),
        "parted": _parting(shown) if shown and setup.mode == "Generate" else None,
        "note": " ".join(filter(None, notes)),
        "printed": session.printed,
    }


def _remedy(session: Session) -> str:
    names = (type(policy.unwrapped).__name__ for policy in session.setup.policies)
    if name := next((x for x in names if re.search(rf"\b{re.escape(x)}\b", session.error)), None):
        return f"{name} cannot run here. Change it, or choose another policy above."
    return "Choose another model or text above."


def _parting(shown: RunsOnShow) -> int | None:
    length = shown.computed
    first, *_, last = (x.records.numbers["token_id"][:length] for x in (shown.main, *shown.lanes))
    return next(map(int, (first != last).nonzero()[0]), None)


def _as_sentence(message: str) -> str:
    """A message of several lines ends in a traceback, and so gets no full stop."""
    return message if "\n" in message or message.endswith(".") else f"{message}."


class StudiesRecord(TypedDict):
    name: str
    question: str
    running: str | None  # which may be another study
    share: float
    outdated: bool
    hindrance: str


def studies_record(session: Session) -> StudiesRecord:
    studies = session.studies
    return {
        "name": studies.chosen,
        "question": STUDIES[studies.chosen].question,
        "running": studies.running.name if studies.running else None,
        "share": studies.share,
        "outdated": studies.is_outdated(session.setup, session.size) or session.replaying,
        "hindrance": session.study_hindrance,
    }
