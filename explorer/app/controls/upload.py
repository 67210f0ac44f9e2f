"""Opens a text, a policy or a saved run that the page has sent."""

import io

from explorer import reader, rows
from explorer.app.state.session import Session
from explorer.app.state.setup import Document
from explorer.policies.opening import is_policy_file, policy_from_text
from explorer.record import archive
from explorer.record.trace import open_trace

LIMITS = {"text": reader.TEXT_LIMIT, "run": 200_000_000}  # bytes; the page refuses more


def open_file(session: Session, name: str, data: bytes) -> None:
    if archive.is_run(data[:64]) or name.endswith(".sinktrace"):
        file = io.BytesIO(data)
        file.name = name
        session.replay(open_trace(file))
        return
    decoded = rows.as_text(data, name)
    if is_policy_file(decoded.text):
        session.change(policy=policy_from_text(decoded.text, name))
    else:
        session.read(Document(name, decoded.text, decoded.note))
