"""Finds the largest cache of each kind, in each format, that fits a budget."""

from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from math import ceil, inf
from typing import Any, NamedTuple

from explorer import checks, policies
from explorer.core.checked_model import Model
from explorer.policies import Dense, Pinned, Policy
from explorer.policies.formats import USUAL, format_named
from explorer.policies.quantized import stored_in
from explorer.serving import ServingEngine
from explorer.serving.base import OtherKindError
from explorer.studies import trials
from explorer.studies.base import as_run, names_in
from explorer.studies.choosing.sizing import Sizer
from explorer.words import size_text

Maker = Callable[[int], Policy]  # from a size in tokens
PolicySource = type[Policy] | Maker | Policy
_GROWTH = 1.25  # from one size to the next, in the search for the smallest that runs


class Spec(NamedTuple):
    """One item of `choose`'s `policies`."""

    source: PolicySource
    kind: str  # what it is called at every budget, and in every format
    name: str = ""  # the user's own, which then labels its rows

    @property
    def is_sized(self) -> bool:
        return not isinstance(self.source, Policy)

    @property
    def is_dense(self) -> bool:
        return self.source is Dense or self.source == Dense()


WHOLE = Spec(Dense, "Dense")  # stands for every kind where the whole cache fits


class Candidate(NamedTuple):
    policy: Policy
    spec: Spec
    is_pinned: bool = False  # the system prompt is

    @property
    def kind(self) -> str:
        return f"{self.spec.kind}, pinned" if self.is_pinned else self.spec.kind


class Finder:
    def __init__(self, model: Model, sizer: Sizer, system: int) -> None:
        """If there is a system prompt, its `system` tokens are also tried pinned."""
        self._model = model
        self._sizer = sizer
        self._pins = list(dict.fromkeys([0, system]))
        self._reasons: dict[str, str] = {}
        self._found: set[str] = set()
        self.other_kinds: set[str] = set()  # that the serving engine does not have

    @property
    def left_out(self) -> dict[str, str]:
        """Why a kind, in some format, has no candidate at any budget."""
        return {name: why for name, why in self._reasons.items() if name not in self._found}

    def within(
        self, most: int, specs: Sequence[Spec], formats: Sequence[str]
    ) -> Iterator[Candidate]:
        """Yield the largest candidates that hold at most `most` bytes."""
        for spec in specs:
            if isinstance(spec.source, Policy):
                yield from self._attempt(spec, None, 0, partial(self._as_given, spec.source, most))
                continue
            for stored, pins in product([None, *formats], self._pins):
                whole = stored_in(Dense(), stored)
                if spec.is_dense or self._fits(whole, most):  # then none would evict anything
                    find = partial(self._as_given, whole, most)
                    yield from self._attempt(spec if spec.is_dense else WHOLE, stored, 0, find)
                else:
                    find = partial(self._largest, self._maker(spec, stored, pins), most)
                    yield from self._attempt(spec, stored, pins, find)

    def smallest(self, specs: Sequence[Spec], formats: Sequence[str]) -> Policy | None:
        """Return the policy that needs the least budget, or None if none runs in any."""
        found = []
        for spec in specs:
            if isinstance(spec.source, Policy):
                with suppress(ValueError):
                    found.append(self._as_given(spec.source))
                continue
            for stored in (None, *formats):
                with suppress(ValueError):
                    found.append(self._as_given(stored_in(Dense(), stored)))
                if policy := self._first_that_runs(self._maker(spec, stored, 0)):
                    found.append(policy)
        return min(found, key=self._sizer.bytes, default=None)

    def _fits(self, policy: Policy, most: int) -> bool:
        with suppress(ValueError):  # a format that the model cannot take
            return self._sizer.bytes(policy) <= most
        return True

    def _attempt(
        self, spec: Spec, stored: str | None, pins: int, find: Callable[[], Policy]
    ) -> Iterator[Candidate]:
        name = ", ".join(filter(None, [spec.kind, "pinned" if pins else "", stored]))
        try:
            yield Candidate(find(), spec, bool(pins))
            self._found.add(name)
        except OtherKindError as error:
            if name == spec.kind:  # its formats and pins would only repeat the reason
                self._reasons[name] = str(error)
                self.other_kinds.add(name)
        except ValueError as error:
            self._reasons[name] = str(error)

    def _as_given(self, policy: Policy, most: float = inf) -> Policy:
        policy = as_run(self._model, policy)
        sizer = self._sizer
        if sizer.engine:
            sizer.engine.options(policy, self._model, sizer.lengths)
        trials.check_fit(self._model, policy, sizer.lengths.text)
        trials.tokens_before_cut(self._model, policy, sizer.all_tasks)
        if (needed := sizer.bytes(policy)) > most:
            reason = f"{policy.label} needs {size_text(needed)}"
            if sizer.engine and sizer.engine.only_masks(policy):
                reason += f", since {sizer.engine.name} masks evicted keys and does not free them"
            raise ValueError(reason)
        return policy

    def _maker(self, spec: Spec, stored: str | None, pins: int) -> Maker:
        make: Any = getattr(spec.source, "sized", spec.source)
        if hasattr(spec.source, "sized_for"):  # its best settings depend on the texts' length
            make = partial(spec.source.sized_for, length=self._sizer.lengths.text)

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

        return at

    def _largest(self, at: Maker, most: int) -> Policy:
        def too_large(tokens: int) -> bool:
            try:
                policy = at(tokens)
                return (policy.budget or 0) > trained or self._sizer.bytes(policy) > most
            except ValueError:  # such as a capacity below the tokens that always stay
                return False

        trained = self._model.trained_length or inf
        largest = bisect(range(1, self._sizer.lengths.text + 1), False, key=too_large)
        return self._as_given(at(max(largest, 1)), most)

    def _first_that_runs(self, at: Maker) -> Policy | None:
        tokens = 1
        while tokens <= self._sizer.lengths.text:
            with suppress(ValueError):
                return self._as_given(at(tokens))
            tokens = ceil(tokens * _GROWTH)
        return None


def usual_kinds() -> list[type[Policy]]:
    """Return every kind that is not slow: the user's own first, so that a fault shows early."""
    kinds = sorted(policies.available().values(), key=lambda kind: kind.is_built_in())
    return [kind for kind in kinds if not policies.is_slow(kind)]


def specs_from(given: Any) -> list[Spec]:
    if given is None:
        given = usual_kinds()
    is_named = isinstance(given, Mapping)
    sources = list(given.values()) if is_named else given
    if not isinstance(sources, list | tuple) or not sources or not all(map(_is_source, sources)):
        raise ValueError(
            "policies must be a list of policy classes, policies, or functions from a size in "
            f"tokens to a policy, or a dictionary that names them, not {given!r}"
        )
    if not is_named:
        return [Spec(source, _kind_of(source, number)) for number, source in enumerate(sources)]
    return [Spec(given[name], name, name) for name in names_in(given)]


def formats_from(model: Model, formats: Any, bits: Any, engine: ServingEngine | None) -> list[str]:
    """By default the engine's. With none, the usual ones of llama.cpp, or else plain ones."""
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


def _is_source(item: Any) -> bool:
    if isinstance(item, type):
        return issubclass(item, Policy)
    return isinstance(item, Policy) or callable(item)


def _kind_of(source: PolicySource, number: int) -> str:
    if isinstance(source, Policy):
        return source.label
    return policies.name_of(source) if isinstance(source, type) else f"policies[{number}]"
