"""A chip for each pin and knock-out, which says what it does. A press removes it."""

from dataclasses import replace
from functools import partial
from typing import Any

from explorer.app.controls.control import Control, button
from explorer.app.state import what_if
from explorer.app.state.session import Session
from explorer.policies import Policy
from explorer.policies.changes import changes_in
from explorer.policies.pinned import PROMPT
from explorer.policies.tokens import Indices, indices_text

_MOST_CHARACTERS = 20


def chips(session: Session, field: str, policy: Policy) -> list[Control]:
    """`field` is the policy's name in the setup."""
    found = []
    for number, change in enumerate(changes_in(policy)):
        undo, words = partial(what_if.undo, session, field, number), _wording(session, change)
        chip = button(words, undo, help="Remove this change", look="chip", heir="rival")
        found.append(replace(chip, id=f"{field}.change.{number}"))
    return found


def _wording(session: Session, change: Any) -> str:
    what = "the prompt" if change.tokens == PROMPT else _quoted(session, change.tokens)
    if not hasattr(change, "part"):
        return f"{what} pinned"
    where = {"layer": change.layers, "head": change.heads}
    places = [f"{name} {indices_text(x)}" for name, x in where.items() if x is not None]
    parts = [
        f"{what} {'hidden' if change.part == 'key' else 'without its value'}",
        *[f"in {', '.join(places)}"] * bool(places),
        *[f"from {change.start}"] * bool(change.start),
        *[f"before {change.stop}"] * (change.stop is not None),
    ]
    return " ".join(parts)


def _quoted(session: Session, tokens: Indices) -> str:
    shown, numbers = session.shown, indices_text(tokens)
    texts = shown.main.records.texts if shown else []
    words = " ".join("".join(texts[x] for x in tokens[:_MOST_CHARACTERS] if x < len(texts)).split())
    words = words if len(words) <= _MOST_CHARACTERS else f"{words[: _MOST_CHARACTERS - 1]}…"
    return f"“{words}” ({numbers})" if words else f"token {numbers}"
