"""What the dashboard's tab keeps over a reload, which starts a new kernel."""

from dataclasses import asdict
from typing import Any

from explorer.app.state import what_if
from explorer.app.state.head_step import Head
from explorer.app.state.session import Session
from explorer.app.state.setup import Document, WhatIf
from explorer.bundle import SAMPLES
from explorer.decoders import DECODERS, Decoder
from explorer.policies.describing import built_in
from explorer.policies.wrapper import Change

_MOST_CHARACTERS = 1_000_000  # of all texts; a browser lets a tab keep about five million bytes
_OF_SETUP = ("model", "mode", "prompt_tokens", "prompt", "system", "pins_system")
_OF_PAGE = ("tab", "order", "gallery_page", "more")


def settings_of(session: Session) -> dict[str, Any]:
    """Return all but the texts, as JSON. Settings that have yet to run might be what hangs."""
    setup, page_state, studies = (
        session.answered or session.setup,
        session.page_state,
        session.studies,
    )
    running = [studies.running.name] if studies.running else []
    return {
        "setup": {name: getattr(setup, name) for name in _OF_SETUP},
        "messages": setup.messages,
        "policies": [policy.describe() for policy in (setup.policy, setup.rival) if policy],
        "what_if": vars(setup.what_if) | {"changes": [x.describe() for x in setup.what_if.changes]},
        "decoder": setup.decoder.describe(),
        "decoders_left": {mode: each.describe() for mode, each in setup.decoders_left.items()},
        "document": setup.document.name,
        "row": setup.row,
        "page_state": {name: getattr(page_state, name) for name in _OF_PAGE},
        "models": list(page_state.models),
        "speed": session.playhead.speed,
        "study": studies.chosen,
        "form": dict(studies.values),
        "ticks": [[*key, ticked] for key, ticked in studies.ticked.items()],
        "results": list(dict.fromkeys([*studies.findings, *running])),
        "replaying": session.replaying,
    }


def texts_of(session: Session) -> list[dict[str, Any]]:
    """Return the user's texts, with None for each that does not fit. The one in use goes first."""
    own = [x for name, x in session.page_state.documents.items() if name not in SAMPLES.values()]
    fitting, room = set(), _MOST_CHARACTERS
    for document in sorted(own, key=lambda each: each.name != session.setup.document.name):
        if len(document.text) <= room:
            fitting.add(document.name)
            room -= len(document.text)
    return [asdict(each) | ({} if each.name in fitting else {"text": None}) for each in own]


def restore(session: Session, kept: dict[str, Any]) -> None:
    """`kept` has those two as "settings" and "texts", and the "step" and "head" if any is shown."""
    given, page_state, studies = kept["settings"], session.page_state, session.studies
    filed = {
        x["name"]: page_state.file(Document(**x)) for x in kept["texts"] if x["text"] is not None
    }
    document = (page_state.documents | filed).get(given["document"])
    policy, rival, *_ = [*map(built_in, given["policies"]), None]
    changes = tuple(x for x in map(built_in, given["what_if"]["changes"]) if isinstance(x, Change))
    session.change(mode=given["setup"]["mode"])  # which may choose another model
    session.change(
        **{name: given["setup"][name] for name in _OF_SETUP},
        messages=tuple(given["messages"]),
        policy=policy or session.setup.policy,
        rival=rival,
        what_if=WhatIf(**given["what_if"] | {"changes": changes}),
        decoder=_decoder(**given["decoder"]),
        decoders_left={mode: _decoder(**each) for mode, each in given["decoders_left"].items()},
        document=document or session.setup.document,
        row=given["row"] if document else 0,
    )
    if document is None and session.setup.mode == "Read":  # their text was too long to be kept
        what_if.leave(session)
    vars(page_state).update(
        {name: given["page_state"][name] for name in _OF_PAGE}, models=given["models"]
    )
    session.playhead.speed = given["speed"]
    studies.chosen, studies.values = given["study"], studies.values | given["form"]
    studies.ticked = {(study, field, name): on for study, field, name, on in given["ticks"]}
    if kept.get("head"):
        page_state.head = Head(*kept["head"])
    if session.setup.mode == "Chat":
        session.playhead.open_at_end()
    elif kept.get("head") and document and not given["replaying"]:
        session.playhead.play(False)
        session.playhead.stand_at(kept["step"])
    session.dropped += _dropped(given, [x["name"] for x in kept["texts"] if x["text"] is None])


def _decoder(name: str, **fields: Any) -> Decoder:
    return DECODERS[name](**fields)


def _dropped(settings: dict[str, Any], too_long: list[str]) -> list[str]:
    return [
        *(f"{name} was too long to be kept over the reload. Open it again" for name in too_long),
        *(
            f"The result of {name} was not kept over the reload. Press Run study to get it back"
            for name in settings["results"]
        ),
        *["The saved run was not kept over the reload. Open it again"] * settings["replaying"],
    ]
