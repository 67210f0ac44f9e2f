"""How two policies that differ only in pins and knock-outs relate."""

from explorer.policies.base import ENDLESS, Policy, Rules
from explorer.policies.wrapper import Change, wrapped, wrappers


def changes_in(policy: Policy) -> list[Change]:
    """Return a policy's pins and knock-outs, innermost first."""
    return [each for each in wrappers(policy) if isinstance(each, Change)]


def with_changes(policy: Policy, changes: list[Change]) -> Policy:
    """Return `policy` with `changes` in place of those that it has."""
    others = [each for each in wrappers(policy) if not isinstance(each, Change)]
    return wrapped(policy.unwrapped, [*others, *changes])


def changes_between(policy: Policy, changed: Policy | None) -> list[Change]:
    """Return the changes that make `changed` of `policy`, or [] if it is anything else."""
    found: list[Change] = []
    while changed != policy:
        if not isinstance(changed, Change):
            return []
        found.insert(0, changed)
        changed = changed.policy
    return found


def steps_in_common(first: Policy, second: Policy) -> int:
    """Return for how many steps two policies, as they run, are sure to give the same records."""
    ours = first.rules
    theirs = second.rules
    if with_changes(first, []) != with_changes(second, []):
        return 0
    if ours.pins_prompt or theirs.pins_prompt:
        return 0
    knocks = set(ours.knocks) ^ set(theirs.knocks)
    return min([_until_pins_differ(ours, theirs), *(knock.first_query for knock in knocks)])


def _until_pins_differ(ours: Rules, theirs: Rules) -> int:
    if ours.pins == theirs.pins:
        return ENDLESS
    if ours.cuts_prompt:  # they bear on how the cut is shared out between layers
        return 0
    shorter, longer = sorted((ours.pins.indices, theirs.pins.indices), key=len)
    differing = (min(a, b) for a, b in zip(shorter, longer, strict=False) if a != b)
    token = next(differing, None)  # the first that only one of them pins
    if token is None:
        token = longer[len(shorter)]
    by_age = not ours.inner.has_users_code and not ours.scorer
    if not by_age:
        return token
    return token + min(getattr(part, "window", ENDLESS) for part in ours.inner.parts)
