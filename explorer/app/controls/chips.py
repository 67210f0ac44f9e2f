"""A chip for each pin and knock-out, which says what it does. A press removes it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from explorer.app.controls.control import Control, button
from explorer.app.state import what_if
from explorer.app.state.session import Session
from explorer.policies import Policy
from explorer.policies.changes import changes_in, with_changes
from explorer.policies.pinned import PROMPT
from explorer.policies.tokens import Indices, indices_text
from explorer.policies.wrapper import Change

_MOST_CHARACTERS = 20


def what_if_chips(session: Session) -> list[Control]:
    undo = partial(what_if.undo, session)
    return _chips(session, "what_if", session.setup.what_if.changes, undo)


def policy_chips(session: Session, field: str, policy: Policy) -> list[Control]:
    """Those of a policy that came with changes of its own. `field` is its name in the setup."""
    changes = changes_in(policy)

    def undo(change: Change) -> None:
        others = [each for each in changes if each is not change]
        session.change(**{field: with_changes(policy, others)})

    return _chips(session, field, changes, undo)


def _chips(
    session: Session, field: str, changes: Sequence[Change], undo: Callable[[Change], None]
) -> list[Control]:
    found = []
    for number, change in enumerate(changes):
        words = _wording(session, change)
        remove = partial(undo, change)
        chip = button(words, remove, help="Remove this change", look="chip", heir="rival")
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
