"""The policies that one page offers, and how its controls turn one into another."""

import inspect
from dataclasses import fields, replace
from typing import Any

from explorer import policies
from explorer.policies import Adaptive, PerHead, Policy, Pyramid, Shifted, name_of
from explorer.policies.base import DEFINED
from explorer.policies.quantized import stored_in
from explorer.policies.wrapper import Sharing, Wrapper, wrapped, wrappers

SHARING: dict[str, type[Sharing]] = {"between layers": Pyramid, "between heads": Adaptive}


class PolicyChoices:
    def __init__(self, first: Policy) -> None:
        self._defined = _definitions()
        self.kinds = policies.available()
        self._last: dict[str, Policy] = {}  # the settings with which each was left
        self._replaced: set[type[Policy]] = set()
        self.offer(first)

    def headings(self) -> dict[str, str]:
        """The heading under which each name is listed."""
        kinds = self.kinds.items()
        return {name: x.picker_group if x.is_built_in() else "Your own" for name, x in kinds}

    def kind(self, name: str) -> type[Policy]:
        """Return the newest definition of a listed policy, or refuse one that lacks a method."""
        kind = self.kinds[name]
        if missing := " or ".join(sorted(getattr(kind, "__abstractmethods__", ()))):
            raise ValueError(f"{name} has no method {missing}. Check the spelling in its class")
        return kind

    def switch(self, current: Policy, name: str, size: int) -> Policy:
        """Return `instead_of`, and remember the settings with which `current` was left."""
        self._last[name_of(type(current.unwrapped))] = current.unwrapped
        if isinstance(current.unwrapped, PerHead):
            self.offer(current)
        return self.instead_of(current, name, size)

    def instead_of(self, current: Policy, name: str, size: int) -> Policy:
        """The policy `name` at a cache of `size` tokens, stored as the current one is."""
        last, kind = self._last.get(name), self.kind(name)
        if isinstance(last, PerHead):  # it has no other size
            return stored_as(last, current)
        if last is None or type(last) is not kind or last.size not in (None, size):
            try:
                last = kind.sized(size)
            except TypeError as error:
                raise ValueError(f"{name} needs a default for every field: {error}") from error
        return stored_as(last, current)

    def offer(self, policy: Policy) -> None:
        """List the class of a policy that was given from code, or a `PerHead` as it is."""
        kind = type(policy.unwrapped)
        self.kinds[name_of(kind)] = kind
        self._replaced.discard(kind)
        if kind is PerHead:
            self._last[name_of(kind)] = policy.unwrapped

    def refresh(self, current: list[Policy]) -> set[str]:
        """Take in the classes defined since the last look, and return their names.

        They replace those of the same name.
        """
        known, self._defined = self._defined, _definitions()
        new = {name: kind for name, kind in self._defined.items() if known.get(name) is not kind}
        older = (*self.kinds.values(), *(type(policy.unwrapped) for policy in current))
        self._replaced |= {kind for kind in older if new.get(name_of(kind), kind) is not kind}
        # An abstract class is a base for others, unless it takes the place of a listed policy.
        self.kinds |= {x: new[x] for x in new if x in self.kinds or not inspect.isabstract(new[x])}
        return set(new)

    def as_defined(self, policy: Policy) -> Policy:
        """Return `policy` in the newest definition of its class, or say why that cannot be."""
        old = policy.unwrapped
        if isinstance(old, PerHead) and type(old.parts[0]) in self._replaced:
            parts = {size: self.as_defined(part) for size, part in old.by_capacity.items()}
            return wrapped(replace(old, policy=parts), wrappers(policy))
        if type(old) not in self._replaced:
            return policy
        name = name_of(type(old))
        kind = self.kind(name)
        # What was left at its default follows the new definition.
        values = {item.name: (getattr(old, item.name), item.default) for item in fields(old)}
        moved = {field: now for field, (now, usual) in values.items() if repr(now) != repr(usual)}
        given = {field: value for field, value in moved.items() if field in kind.knobs()}
        try:
            return wrapped(kind(**given), wrappers(policy))
        except Exception as error:  # the user's own __post_init__ may raise anything
            raise ValueError(
                f"The new definition of {name} refuses these settings: {error}"
            ) from error


def _definitions() -> dict[str, type[Policy]]:
    return {name_of(kind): kind for kind in list(DEFINED.values())}


def adjusted(policy: Policy, kind: Any, values: dict[str, Any]) -> Policy:
    """With new values in the policy, or in the wrapper around it, that is of this kind."""

    def turned(part: Any) -> Any:
        return replace(part, **values) if type(part) is kind else part

    return wrapped(turned(policy.unwrapped), list(map(turned, wrappers(policy))))


def stored_as(policy: Policy, other: Policy) -> Policy:
    return stored_in(policy, other.rules.format and other.rules.format.name)


def with_shifting(policy: Policy, on: bool) -> Policy:
    bare = wrapped(policy.unwrapped, sharings(policy))
    return stored_as(Shifted(bare) if on else bare, policy)


def with_sharing(policy: Policy, name: str) -> Policy:
    shared = SHARING[name](policy.unwrapped) if name else policy.unwrapped
    return with_shifting(stored_as(shared, policy), policy.rules.renumbers)


def sharings(policy: Policy) -> list[Wrapper]:
    return [each for each in wrappers(policy) if type(each) in SHARING.values()]
