"""The files behind the page's download buttons."""

import io
from dataclasses import replace

from explorer.app.controls.upload import LIMITS
from explorer.app.serve import export
from explorer.app.state.playback import Playback
from explorer.app.state.session import Session
from explorer.record import archive
from explorer.record.csv_files import csv_bytes
from explorer.record.detail import Detail
from explorer.words import over_limit

_RUN_ATTENTION_BYTES = 100e6
_STEP_OVERHEAD = 4096  # bytes: the zip's entries for a step's arrays


def download(session: Session, kind: str) -> tuple[str, bytes]:
    """A file's name and content."""
    with session.lock:
        shown = session.shown.main if session.shown else None
        index, head = session.index, session.head
        finding = session.studies.findings.get(session.studies.chosen)
    if kind == "study":
        if finding is None:
            raise ValueError("There is no table to download yet")
        name = finding.request.name.lower().replace(" ", "-")
        return f"{name}.csv", csv_bytes(finding.result.to_frame())
    if shown is None or index < 0:
        raise ValueError("There is no run to download yet")
    if kind == "html":
        return "run.html", export.page(shown, index, *head)
    if kind == "csv":
        return "run.csv", csv_bytes(shown.trace.to_frame()[: index + 1])
    return "run.sinktrace", _run_file(shown, index)


def _run_file(shown: Playback, index: int) -> bytes:
    """With as much of the newest attention as Open file will take back."""
    baselines = {name: losses[: index + 1] for name, losses in shown.baselines().items()}

    def written(details: dict[int, Detail]) -> bytes:
        file = io.BytesIO()
        archive.write(
            replace(shown.records.contents(index + 1, details), baselines=baselines), file
        )
        return file.getvalue()

    limit = LIMITS["run"]
    if (bare := len(written({}))) > limit:
        raise ValueError(
            f"{over_limit('Even with no attention, the run', bare, limit)}. Download it from an "
            "earlier step, or use trace.save in Python"
        )
    details, room = {}, min(_RUN_ATTENTION_BYTES, limit - bare)
    for at, detail in shown.recent_details(index, index + 1).items():
        if (room := room - detail.nbytes - _STEP_OVERHEAD) < 0:
            break
        details[at] = detail
    return written(details)
