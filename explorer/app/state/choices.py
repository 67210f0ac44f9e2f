"""The policies that one page offers, and how its controls turn one into another."""

from dataclasses import fields, replace
from typing import Any

from explorer.core import policies
from explorer.core.policies import Adaptive, Policy, Pyramid, Quantized, name_of
from explorer.core.policies.wrapper import Sharing, Wrapper, wrapped, wrappers

SHARING: dict[str, type[Sharing]] = {"between layers": Pyramid, "between heads": Adaptive}


class PolicyChoices:
    def __init__(self, first: Policy) -> None:
        self._defined = policies.available()
        self.kinds = dict(self._defined)
        self._last: dict[str, Policy] = {}  # the settings with which each was left
        self._replaced: set[type[Policy]] = set()
        self.offer(first)

    def headings(self) -> dict[str, str]:
        """The heading under which each name is listed."""
        kinds = self.kinds.items()
        return {name: x.picker_group if x.is_built_in() else "Your own" for name, x in kinds}

    def instead_of(self, current: Policy, name: str, size: int) -> Policy:
        """The policy `name` at a cache of `size` tokens, stored as the current one is."""
        self._last[name_of(type(current.unwrapped))] = current.unwrapped
        last, kind = self._last.get(name), self.kinds[name]
        if last is None or type(last) is not kind or last.size not in (None, size):
            try:
                last = kind.sized(size)
            except TypeError as error:
                raise ValueError(f"{name} needs a default for every field: {error}") from error
        return with_bits(last, current.storage_bits)

    def offer(self, policy: Policy) -> None:
        """List the class of a policy that was given from code."""
        kind = type(policy.unwrapped)
        self.kinds[name_of(kind)] = kind
        self._replaced.discard(kind)

    def refresh(self, current: list[Policy]) -> bool:
        """Take in the classes defined since the last look, and say if one is in `current`."""
        defined = policies.available()
        new = {name: kind for name, kind in defined.items() if self._defined.get(name) is not kind}
        kinds = (type(policy.unwrapped) for policy in current)
        redefined = {kind for kind in kinds if new.get(name_of(kind), kind) is not kind}
        self._replaced |= redefined
        self._defined, self.kinds = defined, self.kinds | new
        return bool(redefined)

    def as_defined(self, policy: Policy) -> Policy:
        """`policy` in the newest definition of its class."""
        old = policy.unwrapped
        if type(old) not in self._replaced:
            return policy
        kind = self.kinds[name_of(type(old))]
        # What was left at its default follows the new definition.
        values = {item.name: (getattr(old, item.name), item.default) for item in fields(old)}
        moved = {name: now for name, (now, usual) in values.items() if repr(now) != repr(usual)}
        given = {name: value for name, value in moved.items() if name in kind.knobs()}
        return wrapped(kind(**given), wrappers(policy))


def adjusted(policy: Policy, kind: Any, values: dict[str, Any]) -> Policy:
    """With new values in the policy, or in the wrapper around it, that is of this kind."""

    def turned(part: Any) -> Any:
        return replace(part, **values) if type(part) is kind else part

    return wrapped(turned(policy.unwrapped), list(map(turned, wrappers(policy))))


def with_bits(policy: Policy, bits: int | None) -> Policy:
    bare = wrapped(policy.unwrapped, sharings(policy))
    return Quantized(bare, bits) if bits else bare


def with_sharing(policy: Policy, name: str) -> Policy:
    shared = SHARING[name](policy.unwrapped) if name else policy.unwrapped
    return with_bits(shared, policy.storage_bits)


def sharings(policy: Policy) -> list[Wrapper]:
    return [each for each in wrappers(policy) if type(each) in SHARING.values()]
