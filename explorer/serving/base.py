"""What all serving engines share. `model` is a `Model`, or None where that is not known."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from explorer.policies import Dense, Policy
from explorer.policies.formats import FORMATS, Format
from explorer.policies.quantized import stored_in


@dataclass(frozen=True)
class Serving:
    engine: str
    version: str  # against which the flags were checked
    policy: Policy
    flags: list[str] = field(default_factory=list)  # for some engines, Python expressions
    request: dict[str, int] = field(default_factory=dict)  # fields that every request needs
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        line = f"On {self.engine} {self.version}: {' '.join(self.flags) or 'no option is needed'}"
        fields = ", ".join(f'"{name}": {value}' for name, value in self.request.items())
        return " ".join(
            [line + (f", with {fields} in each request." if fields else "."), *self.notes]
        )


class Lengths(NamedTuple):
    """Of the longest text with its reply, and of the longest prompt; 0 where not known."""

    text: int = 0
    prompt: int = 0


class CannotRunError(Exception):
    """Its message is the reason."""


class ServingEngine:
    name: ClassVar[str]
    version: ClassVar[str]
    can: ClassVar[str]  # completes "it can only …"
    holds_half: ClassVar[bool] = True  # an unrounded cache, whatever the checkpoint's precision
    masks: ClassVar[tuple[type[Policy], ...]] = ()  # kinds whose evicted keys it only hides

    @property
    def formats(self) -> list[str]:
        return [name for name, each in FORMATS.items() if self.name in each.engines]

    def options(self, policy: Policy, model: Any, lengths: Lengths = Lengths()) -> Serving:
        """Refuse a policy unless it runs here as it is measured."""
        with self._refusing(policy):
            if (near := self.most_like(policy)) != _tidied(policy):
                self.options(near, model, lengths)  # or that could not be named either
                raise CannotRunError(f"the nearest that it runs is {near.label}")
            serving = Serving(self.name, self.version, policy)
            self.fill(serving, model, lengths)
            return serving

    def most_like(self, policy: Policy) -> Policy:
        """`nearest`, in the nearest format."""
        with self._refusing(policy):
            stored = policy.rules.format and self.nearest_format(policy.rules.format)
            return stored_in(self.nearest(stored_in(policy, None)), stored)

    def nearest(self, policy: Policy) -> Policy:
        """The policy that it runs which is most like `policy`, an unrounded one."""
        if policy != Dense():
            raise CannotRunError(f"it can only {self.can}")
        return policy

    def fill(self, serving: Serving, model: Any, lengths: Lengths) -> None:
        """Add the flags and the notes."""

    def places(self, policy: Policy, length: int, window: int | None) -> int | None:
        """The tokens for which a layer takes memory, if that differs from those that we hold.

        `window` is the layer's own, in a model that has layers without one too.
        """
        return None

    def holds_latents(self, model: Any) -> bool:
        """Rather than the keys and values that a model with latent attention makes of them."""
        return True

    def nearest_format(self, wanted: Format) -> str | None:
        def distance(name: str) -> int:
            own = FORMATS[name]
            return abs(own.keys.bits - wanted.keys.bits) + abs(own.values.bits - wanted.values.bits)

        if wanted.name in self.formats:
            return wanted.name
        return min(self.formats, key=distance, default=None)

    @contextmanager
    def _refusing(self, policy: Policy) -> Iterator[None]:
        try:
            yield
        except CannotRunError as reason:
            raise ValueError(f"{self.name} cannot run {policy.label}: {reason}") from None


def _tidied(policy: Policy) -> Policy:
    """With any format outermost."""
    return stored_in(policy, policy.rules.format and policy.rules.format.name)


def rounded_up(count: int, unit: int) -> int:
    return count + -count % unit
