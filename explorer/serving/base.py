"""What all serving engines share. `model` is a `Model`, or None where that is not known."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from explorer.policies import Dense, PerHead, Policy, Sink, SnapKV, TriAttention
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


class OtherKindError(ValueError):
    """The engine has no policy of this kind, at any size."""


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
        try:
            near = self._most_like(policy)
            serving = self._serving(near, model, lengths)
            if near == _tidied(policy):
                return replace(serving, policy=policy)
            reasons = []
        except CannotRunError as reason:
            reasons = [str(reason)]
        if other := next(self._stand_ins(policy, model, lengths), None):
            reasons.append(f"the nearest that it runs is {other.label}")
        raise ValueError(self._refusal(policy, "; ".join(reasons)))

    def only_masks(self, policy: Policy) -> bool:
        """Whether it keeps the memory of the keys that this policy evicts."""
        return isinstance(policy.unwrapped, self.masks)

    def most_like(self, policy: Policy) -> Policy:
        """`nearest`, in the nearest format."""
        try:
            return self._most_like(policy)
        except CannotRunError as reason:
            raise OtherKindError(self._refusal(policy, str(reason))) from None

    def nearest(self, policy: Policy) -> Policy:
        """The policy that it runs which is most like `policy`, an unrounded one."""
        if policy != Dense():
            raise CannotRunError(f"it can only {self.can}")
        return policy

    def fill(self, serving: Serving, model: Any, lengths: Lengths) -> None:
        """Add the flags and the notes."""

    def places(self, policy: Policy, model: Any, length: int, window: int | None) -> int | None:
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

    def _most_like(self, policy: Policy) -> Policy:
        if isinstance(policy.unwrapped, PerHead):
            raise CannotRunError(
                "no serving engine gives each head its own capacity, but the drop-in model does"
            )
        stored = policy.rules.format and self.nearest_format(policy.rules.format)
        return stored_in(self.nearest(stored_in(policy, None)), stored)

    def _serving(self, policy: Policy, model: Any, lengths: Lengths) -> Serving:
        self.fill(serving := Serving(self.name, self.version, policy), model, lengths)
        if misfit := model and policy.rules.format and model.format_misfit(policy.rules.format):
            raise CannotRunError(misfit)
        return serving

    def _stand_ins(self, policy: Policy, model: Any, lengths: Lengths) -> Iterator[Policy]:
        """Policies that run here, the most like `policy` first."""
        stored, size = policy.rules.format, policy.size
        evicting = [kind.sized(size) for kind in (Sink, SnapKV, TriAttention)] if size else []
        whole = stored_in(Dense(), stored and stored.name)
        for each in (policy, stored_in(policy, None), *evicting, whole, Dense()):
            with suppress(CannotRunError):
                yield self._serving(self._most_like(each), model, lengths).policy

    def _refusal(self, policy: Policy, reason: str) -> str:
        return f"{self.name} cannot run {policy.label}: {reason}"


def _tidied(policy: Policy) -> Policy:
    """With any format outermost."""
    return stored_in(policy, policy.rules.format and policy.rules.format.name)


def rounded_up(count: int, unit: int) -> int:
    return count + -count % unit
