"""The files behind the page's download buttons."""

import io
from dataclasses import replace

from explorer.app.serve import export
from explorer.app.state.session import Session
from explorer.record import archive
from explorer.record.table import csv_bytes

_RUN_ATTENTION_BYTES = 100e6  # so that the file can be uploaded again; see controls/upload.py


def download(session: Session, kind: str) -> tuple[str, bytes]:
    """A file's name and content."""
    with session.lock:
        shown = session.shown.main if session.shown else None
        index, head = session.index, session.head
        finding = session.studies.findings.get(session.studies.chosen)
    if kind == "study" and finding:
        name = finding.request.name.lower().replace(" ", "-")
        return f"{name}.csv", csv_bytes(finding.result.to_frame())
    if shown is None or index < 0:
        raise ValueError("There is no run to download yet")
    if kind == "html":
        return "run.html", export.page(shown, index, *head)
    if kind == "csv":
        return "run.csv", csv_bytes(shown.trace.to_frame()[: index + 1])

    details, room = {}, _RUN_ATTENTION_BYTES
    for at, detail in shown.recent_details(index, index + 1).items():
        if (room := room - detail.nbytes) < 0:
            break
        details[at] = detail
    contents = shown.records.contents(index + 1, details)
    baselines = {name: losses[: index + 1] for name, losses in shown.baselines().items()}
    file = io.BytesIO()
    archive.write(replace(contents, baselines=baselines), file)
    return "run.sinktrace", file.getvalue()
