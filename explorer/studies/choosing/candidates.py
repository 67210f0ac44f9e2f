"""Finds the largest cache of each kind, in each format, that fits a budget."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from math import inf
from typing import Any, NamedTuple

from explorer import checks, policies
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.policies import Dense, Pinned, Policy
from explorer.policies.formats import USUAL, format_named
from explorer.policies.quantized import stored_in
from explorer.serving import ServingEngine
from explorer.studies.base import as_run
from explorer.studies.choosing.sizing import Sizer
from explorer.words import size_text

Maker = Callable[[int], Policy]  # from a size in tokens
PolicySpec = type[Policy] | Maker | Policy


class Candidate(NamedTuple):
    policy: Policy
    kind: str  # the same at every budget, and in every format


class Finder:
    def __init__(self, model: Model, sizer: Sizer, system: int) -> None:
        """If there is a system prompt, its `system` tokens are also tried pinned."""
        self._model, self._sizer, self._system = model, sizer, system
        self._reasons: dict[str, str] = {}
        self._found: set[str] = set()

    @property
    def left_out(self) -> dict[str, str]:
        """Why a kind, in some format, has no candidate at any budget."""
        return {name: why for name, why in self._reasons.items() if name not in self._found}

    def within(
        self, most: int, specs: Sequence[PolicySpec], formats: Sequence[str]
    ) -> Iterator[Candidate]:
        """`most` is in bytes."""
        for number, spec in enumerate(specs):
            if isinstance(spec, Policy):
                yield from self._attempt(spec.label, None, partial(self._as_given, spec, most))
                continue
            name = policies.name_of(spec) if isinstance(spec, type) else f"policies[{number}]"
            make = getattr(spec, "sized", spec)
            if hasattr(spec, "sized_for"):  # its best settings depend on the length of the texts
                make = partial(spec.sized_for, length=self._sizer.lengths.text)
            for stored, pins in product([None, *formats], dict.fromkeys([0, self._system])):
                whole = stored_in(Dense(), stored)
                if spec is Dense or self._fits(whole, most):  # then none would evict anything
                    yield from self._attempt("Dense", stored, partial(self._as_given, whole, most))
                else:
                    find = partial(self._largest, make, stored, pins, most)
                    yield from self._attempt(name + ", pinned" * bool(pins), stored, find)

    def _fits(self, policy: Policy, most: int) -> bool:
        with suppress(ValueError):  # a format that the model cannot take
            return self._sizer.bytes(policy) <= most
        return True

    def _attempt(
        self, kind: str, stored: str | None, find: Callable[[], Policy]
    ) -> Iterator[Candidate]:
        name = f"{kind}, {stored}" if stored else kind
        try:
            yield Candidate(find(), kind)
            self._found.add(name)
        except ValueError as error:
            self._reasons[name] = str(error)

    def _as_given(self, policy: Policy, most: int) -> Policy:
        policy, sizer = as_run(self._model, policy), self._sizer
        if sizer.engine:
            sizer.engine.options(policy, self._model, sizer.lengths)
        Engine(self._model, policy).check_room(sizer.lengths.text)
        if (needed := sizer.bytes(policy)) > most:
            raise ValueError(f"{policy.label} needs {size_text(needed)}")
        return policy

    def _largest(self, make: Maker, stored: str | None, pins: int, most: int) -> Policy:
        def at(tokens: int) -> Policy:
            try:
                policy = make(tokens)
            except TypeError as error:
                raise ValueError(f"it needs a default for every field: {error}") from error
            if not isinstance(policy, Policy):
                raise ValueError(f"it gave {policy!r}, which is not a cache policy")
            policy = Pinned(policy, range(pins)) if pins else policy
            policy = stored_in(policy, stored) if stored else policy
            return self._sizer.engine.most_like(policy) if self._sizer.engine else policy

        def too_large(tokens: int) -> bool:
            try:
                policy = at(tokens)
                return (policy.budget or 0) > trained or self._sizer.bytes(policy) > most
            except ValueError:  # such as a capacity below the tokens that always stay
                return False

        trained = self._model.trained_length or inf
        largest = bisect(range(1, self._sizer.lengths.text + 1), False, key=too_large)
        return self._as_given(at(max(largest, 1)), most)


def specs_from(given: Any) -> list[PolicySpec]:
    """By default every kind, the user's own first, so that a fault in one shows early."""
    if given is None:
        kinds = sorted(policies.available().values(), key=lambda kind: kind.is_built_in())
        return [kind for kind in kinds if not policies.is_slow(kind)]
    listed = list(given) if isinstance(given, list | tuple) else []
    if not listed or not all(map(_is_spec, listed)):
        raise ValueError(
            "policies must be a list of policy classes, policies, or functions from a size in "
            f"tokens to a policy, not {given!r}"
        )
    return listed


def formats_from(model: Model, formats: Any, bits: Any, engine: ServingEngine | None) -> list[str]:
    """By default the engine's. With none, llama.cpp's 8 and 4 bits, or else plain ones."""
    for name, given, example in (("formats", formats, '"q8_0"'), ("bits", bits, "8, 4")):
        if given is not None and not isinstance(given, list | tuple):
            raise ValueError(
                f"{name} must be a list, such as [{example}], or [] for none, not {given!r}"
            )
    if formats is None and bits is None:
        if engine:
            return engine.formats
        if not model.format_misfit(format_named(USUAL[0])):
            return list(USUAL)
        bits = 8, 4
    named = [format_named(each, "each of formats") for each in formats or ()]
    plain = [format_named(checks.one_of("bits", each, (8, 4))) for each in bits or ()]
    names = [x.name for x in named] + [
        (engine and engine.nearest_format(x)) or x.name for x in plain
    ]
    if engine and (foreign := [name for name in names if name not in engine.formats]):
        own = ", ".join(engine.formats) or "none"
        raise ValueError(f"{engine.name} has no format {foreign[0]}; it has {own}")
    return list(dict.fromkeys(names))


def _is_spec(item: Any) -> bool:
    if isinstance(item, type):
        return issubclass(item, Policy)
    return isinstance(item, Policy) or callable(item)
