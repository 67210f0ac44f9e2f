"""The files behind the page's download buttons."""

import io
from dataclasses import replace

from explorer.app.serve import export
from explorer.app.state.session import Session
from explorer.record import archive
from explorer.record.table import csv_bytes

_RUN_ATTENTION_BYTES = 100e6  # so that the file can be uploaded again; see UPLOAD_LIMIT
UPLOAD_LIMIT = 200_000_000


def download(session: Session, kind: str) -> tuple[str, bytes]:
    """A file's name and content."""
    with session.lock:
        shown, index, result = session.shown, session.playhead, session.results.get(session.tab)
        head = session.layer, session.head
    if kind == "study" and result:
        return f"{result[0].tab.lower().replace(' ', '-')}.csv", csv_bytes(result[1].to_frame())
    if shown is None or index < 0:
        raise ValueError("There is no run to download yet")
    if kind == "html":
        return "run.html", export.page(shown, index, *head)
    if kind == "csv":
        return "run.csv", csv_bytes(shown.trace.to_frame()[: index + 1])

    contents, details, room = shown.records.contents(), {}, _RUN_ATTENTION_BYTES
    for at in sorted((at for at in contents.details if at <= index), reverse=True):
        room -= contents.details[at].nbytes
        if room < 0:
            break
        details[at] = contents.details[at]
    numbers, texts = contents.numbers[: index + 1], contents.texts[: index + 1]
    file = io.BytesIO()
    archive.write(replace(contents, numbers=numbers, texts=texts, details=details), file)
    return "run.sinktrace", file.getvalue()
