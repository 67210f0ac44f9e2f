"""The settings as the dashboard's tab keeps them over a reload, which starts a new kernel."""

from typing import Any

from explorer.app.state.desk import TABS
from explorer.app.state.row import Head
from explorer.app.state.session import Session
from explorer.app.state.setup import Document, Setup
from explorer.bundle import SAMPLES
from explorer.core.decoders import DECODERS
from explorer.core.policies.describing import built_in

_LONGEST_TEXT = 300_000  # characters; a browser lets a tab keep about five million bytes
SAVED_RUN = {"saved": True}  # in place of the settings


def settings_of(setup: Setup, tab: str) -> dict[str, Any]:
    return {
        **{name: getattr(setup, name) for name in ("model", "mode", "prompt_tokens", "prompt")},
        "messages": setup.messages,
        "policies": [policy.describe() for policy in setup.policies],
        "decoder": setup.decoder.describe(),
        "document": setup.document.name,
        "tab": tab,
    }


def text_of(document: Document) -> str | None:
    own = document.name not in SAMPLES.values()
    return document.text if own and len(document.text) <= _LONGEST_TEXT else None


def restore(session: Session, kept: dict[str, Any]) -> None:
    """`kept` has those two as "settings" and "text", and the "step" and "head" on show."""
    given, desk = dict(kept["settings"]), session.desk
    if given == SAVED_RUN:
        session.error = "A saved run is not kept over a reload. Open its file again"
        return
    name, tab, decoder = given.pop("document"), given.pop("tab"), dict(given.pop("decoder"))
    policy, rival, *_ = [*map(built_in, given.pop("policies")), None]
    document = desk.file(Document(name, kept["text"])) if kept["text"] else desk.documents.get(name)
    session.change(mode=given["mode"])  # which may choose another model
    session.change(
        **given | {"messages": tuple(given["messages"])},
        policy=policy or session.setup.policy,
        rival=rival,
        decoder=DECODERS[decoder.pop("name")](**decoder),
        document=document or session.setup.document,
    )
    desk.head, desk.tab = Head(*kept["head"]), tab if tab in TABS else desk.tab
    if document is None:
        session.error = f"{name} is too long to be kept over a reload. Open it again"
    elif given["mode"] != "Chat":
        session.playhead.play(False)
        session.playhead.stand_at(kept["step"])
