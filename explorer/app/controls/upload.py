"""Opens a text or a saved run that the page has sent."""

import io

from explorer import reader, rows
from explorer.app.state.session import Session
from explorer.app.state.setup import Document
from explorer.record import archive
from explorer.record.trace import open_trace

LIMITS = {"text": reader.TEXT_LIMIT, "run": 200_000_000}  # bytes; the page refuses more


def open_file(session: Session, name: str, data: bytes) -> None:
    if archive.is_run(data[:64]) or name.endswith(".sinktrace"):
        file = io.BytesIO(data)
        file.name = name
        session.replay(open_trace(file))
    else:
        decoded = rows.as_text(data, name)
        session.read(Document(name, decoded.text, decoded.note))
