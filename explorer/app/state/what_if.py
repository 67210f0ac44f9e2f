"""The changes that a token's menu offers, and how they enter and leave a session."""

from dataclasses import replace
from typing import Any

import numpy as np

from explorer import checks
from explorer.app.state.playback import Playback
from explorer.app.state.session import Session
from explorer.app.state.setup import Setup
from explorer.policies import Dense, Knockout, Pinned
from explorer.policies.wrapper import Change
from explorer.record.detail import of_group

_PLAYED_ON = 32  # steps after a knock-out, which are enough for its harm to show


def make(session: Session, kind: str, tokens: range, start: int, in_rival: bool) -> None:
    """Add a change, or say why it would do nothing.

    A knock-out begins with the query `start`. `in_rival`: the token was chosen in the second run.
    """
    setup, shown = session.setup, session.shown
    if shown is None or shown.setup is None:
        raise ValueError("A saved run has no model, and so cannot be changed")
    if not setup.has_text_of(shown.setup):
        raise ValueError("That token belongs to a text that you have left")
    layer = shown.info.layer_numbers[session.head.layer]
    change = _change(kind, tokens, start, layer, session.head.head)
    made = setup.what_if.changes
    lane = shown.lanes[-1] if made or in_rival else shown.main
    if any(_covers(each, change) for each in made):
        session.notice = "That change has been made already."
        return
    if kind != "pin" and not session.stale and _is_evicted(change, lane):
        session.notice = (
            f"{'That token is' if len(tokens) == 1 else 'Those tokens are'} evicted already, so "
            "nothing would change from here on. Tick “In the earlier steps too”, or pin first."
        )
        return

    if in_rival and setup.rival and not made:
        swapped = replace(setup.what_if, is_swapped=True)
        setup = replace(setup, policy=setup.rival, rival=setup.policy, what_if=swapped)
    changes = (*(each for each in made if not _covers(change, each)), change)
    what_if = replace(setup.what_if, changes=changes, is_from_code=False)
    _ask_for(session, replace(setup, what_if=what_if))
    if kind != "pin" and start == session.index and not session.playhead.playing:
        session.playhead.play(True, stop_at=start + _PLAYED_ON)


def undo(session: Session, change: Change) -> None:
    what_if = session.setup.what_if
    if others := tuple(each for each in what_if.changes if each is not change):
        session.change(what_if=replace(what_if, changes=others))
    else:
        leave(session)


def leave(session: Session) -> None:
    """Remove all changes, and give back the comparison that they took the place of."""
    _ask_for(session, session.setup.without_changes())


def _ask_for(session: Session, setup: Setup) -> None:
    session.change(policy=setup.policy, rival=setup.rival, what_if=setup.what_if)


def _change(kind: str, tokens: range, start: int, layer: int, head: int) -> Change:
    """Return a change around Dense, which only holds the place of the policy on show."""
    changes = {
        "hide": Knockout(Dense(), tokens, start=start),
        "layer": Knockout(Dense(), tokens, layer, start=start),
        "head": Knockout(Dense(), tokens, layer, head, start=start),
        "value": Knockout(Dense(), tokens, start=start, part="value"),
        "pin": Pinned(Dense(), tokens),
    }
    return changes[checks.one_of("a change", kind, list(changes))]


def _is_evicted(change: Any, lane: Playback) -> bool:
    """Whether the heads of a knock-out had lost all its tokens by the step at which it begins."""
    detail, info = lane.detail(change.start), lane.trace.info
    if detail is None or change.tokens[-1] >= change.start:
        return False
    rows = [info.row_of(layer) for layer in change.layers or info.layer_numbers]
    groups = {info.group_of(head) for head in change.heads or range(info.heads)}
    held = [of_group(detail.origins, row, group) for row in rows for group in groups]
    return not np.isin(held, change.tokens).any()


def _covers(first: Any, second: Any) -> bool:
    """Whether the change `first` does all that `second` does."""
    if type(first) is not type(second) or not set(first.tokens) >= set(second.tokens):
        return False
    if not hasattr(first, "part"):  # two pins
        return True
    return (
        first.layers in (None, second.layers)
        and first.heads in (None, second.heads)
        and first.part in ("key", second.part)
        and first.start <= second.start
        and first.stop in (None, second.stop)
    )
