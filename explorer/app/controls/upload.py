"""The button that opens a text or a saved run. Too large a file is refused in the browser."""

import io
from typing import Any

import anywidget
import traitlets

from explorer import reader
from explorer.app import assets
from explorer.app.serve.downloads import UPLOAD_LIMIT
from explorer.app.state.session import Session
from explorer.app.state.setup import Document
from explorer.checks import size_text
from explorer.record import archive
from explorer.record.trace import open_trace


class Upload(anywidget.AnyWidget):
    _esm = assets.script("upload.js")
    limits = traitlets.Dict({"text": reader.TEXT_LIMIT, "run": UPLOAD_LIMIT}).tag(sync=True)

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.on_msg(self._receive)

    def _receive(self, _: Any, message: dict[str, Any], buffers: list[memoryview]) -> None:
        name = message["name"]
        try:
            if "over" in message:
                size, limit = size_text(message["size"]), size_text(message["over"])
                raise ValueError(f"{name} has {size}, and the limit is {limit}")
            open_file(self._session, name, bytes(buffers[0]) if buffers else b"")
        except ValueError as error:
            self._session.complain(str(error))


def open_file(session: Session, name: str, data: bytes) -> None:
    if archive.is_run(data[:64]) or name.endswith(".sinktrace"):
        file = io.BytesIO(data)
        file.name = name
        session.replay(open_trace(file))
    else:
        decoded = reader.decode(data, name)
        document = Document(name, decoded.text, decoded.note)
        session.change(document=document, mode="Read", imposed=True)
