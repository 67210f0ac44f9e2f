"""The changes that a token's menu offers, and how they enter and leave a session's policies."""

from explorer import checks
from explorer.app.state.session import Session
from explorer.policies import Knockout, Pinned, Policy
from explorer.policies.changes import changes_in, with_changes


def make(session: Session, kind: str, tokens: range, start: int, in_rival: bool) -> None:
    """Show the changed run beside the untouched one. A chat's replies would differ, so not there.

    A knock-out begins with the query `start`. `in_rival`: the token was chosen in the second run.
    """
    setup, shown = session.setup, session.shown
    if session.replaying or shown is None:
        raise ValueError("A saved run has no model, and so cannot be changed")
    policy = setup.rival if setup.rival and in_rival and not setup.changes else setup.policy
    so_far = setup.rival if setup.rival and setup.changes else policy
    layer, head = shown.info.layer_numbers[session.head.layer], session.head.head
    knockouts = {
        "hide": Knockout(so_far, tokens, start=start),
        "layer": Knockout(so_far, tokens, layer, start=start),
        "head": Knockout(so_far, tokens, layer, head, start=start),
        "value": Knockout(so_far, tokens, start=start, part="value"),
    }
    checks.one_of("a change", kind, ["pin", *knockouts])
    changed = knockouts.get(kind) or Pinned(so_far, tokens)
    if setup.mode == "Chat":
        session.change(policy=changed)
    else:
        session.change(policy=policy, rival=changed)


def undo(session: Session, field: str, number: int) -> None:
    """Remove one of the changes in the setup's "policy" or "rival", counted from the innermost."""
    policy: Policy = getattr(session.setup, field)
    rest = with_changes(policy, [x for at, x in enumerate(changes_in(policy)) if at != number])
    is_untouched = field == "rival" and rest == session.setup.policy
    session.change(**{field: None if is_untouched else rest})
