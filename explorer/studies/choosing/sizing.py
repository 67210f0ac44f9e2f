"""Finds the largest cache of each kind that fits a budget."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from explorer import checks, policies, serving
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.policies import Dense, Policy, Quantized
from explorer.studies.base import as_run
from explorer.studies.trials import Trial
from explorer.words import size_text

_KV_DTYPES = ("float32", "bfloat16", "float16")
Maker = Callable[[int], Policy]  # from a size in tokens
PolicySpec = type[Policy] | Maker | Policy


@dataclass(frozen=True)
class Candidate:
    policy: Policy
    family: str  # the same at every budget


class Sizer:
    """`left_out` gathers why a family has no candidate."""

    def __init__(
        self, model: Model, trials: Sequence[Trial], kv_dtype: Any, engine: str | None
    ) -> None:
        name = (
            str(kv_dtype).removeprefix("torch.") if isinstance(kv_dtype, torch.dtype) else kv_dtype
        )
        self.kv_dtype = model.dtype if name is None else checks.one_of("kv_dtype", name, _KV_DTYPES)
        self.length = max(trial.length for trial in trials)
        self.left_out: dict[str, str] = {}
        self._model, self._shapes = model, {(trial.length, trial.prompt) for trial in trials}
        self._serving = None if engine is None else serving.engine_named(engine)

    def as_served(self, policy: Policy, measured: int) -> int:
        """Bytes in `kv_dtype` and on the serving engine, from those of a run here."""
        if self._serving and policy.budget:
            measured += self._serving.spare_tokens * Engine(self._model, policy).cache.token_bytes
        if policy.rules.bits:
            return measured
        return (
            measured * getattr(torch, self.kv_dtype).itemsize // self._model.anatomy.dtype.itemsize
        )

    def peak(self, policy: Policy) -> int:
        """The bytes of the longest prompt before it is cut, or 0 if none is."""
        if not policy.rules.cuts_prompt:
            return 0
        prompt = max(prompt for _, prompt in self._shapes)
        return self.as_served(policy, Engine(self._model, policy).cache.forecast(prompt))

    def candidates(
        self, specs: Sequence[PolicySpec], bits: Sequence[int], most_bytes: int
    ) -> Iterator[Candidate]:
        for number, spec in enumerate(specs):
            if isinstance(spec, Policy):
                yield from self._attempt(spec.label, partial(self._as_given, spec, most_bytes))
                continue
            name = policies.name_of(spec) if isinstance(spec, type) else f"policies[{number}]"
            for width in (None, *bits):
                yield from self._sized(spec, name, width, most_bytes)

    def _sized(
        self, spec: Any, name: str, bits: int | None, most_bytes: int
    ) -> Iterator[Candidate]:
        make = getattr(spec, "sized", spec)
        if hasattr(spec, "sized_for"):  # its best settings depend on the length of the texts
            make = partial(spec.sized_for, length=self.length)
        stored = f", {bits} bits" if bits else ""
        whole = _stored(Dense(), bits)
        if self._bytes(whole) <= most_bytes:  # then no kind would evict anything
            return self._attempt(f"Dense{stored}", partial(self._as_given, whole, most_bytes))
        return self._attempt(f"{name}{stored}", partial(self._largest, make, bits, most_bytes))

    def _attempt(self, family: str, find: Callable[[], Policy]) -> Iterator[Candidate]:
        try:
            yield Candidate(find(), family)
        except ValueError as error:
            self.left_out[family] = str(error)

    def _as_given(self, policy: Policy, most_bytes: int) -> Policy:
        policy = as_run(self._model, policy)
        if self._serving:
            self._serving.check_exact(policy, self._model)
        Engine(self._model, policy).check_room(self.length)
        if (needed := self._bytes(policy)) > most_bytes:
            raise ValueError(f"{policy.label} needs {size_text(needed)}")
        return policy

    def _largest(self, make: Maker, bits: int | None, most_bytes: int) -> Policy:
        def at(tokens: int) -> Policy:
            try:
                policy = make(tokens)
            except TypeError as error:
                raise ValueError(f"it needs a default for every field: {error}") from error
            if not isinstance(policy, Policy):
                raise ValueError(f"it gave {policy!r}, which is not a cache policy")
            return _stored(self._serving.nearest(policy) if self._serving else policy, bits)

        def too_large(tokens: int) -> bool:
            try:
                return self._bytes(at(tokens)) > most_bytes
            except ValueError:  # such as a capacity below the tokens that always stay
                return False

        largest = bisect(range(1, self.length + 1), False, key=too_large)
        return self._as_given(at(max(largest, 1)), most_bytes)

    def _bytes(self, policy: Policy) -> int:
        cache = Engine(self._model, policy).cache
        most = max(cache.forecast(*shape) for shape in self._shapes)
        return self.as_served(policy, most)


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


def _is_spec(item: Any) -> bool:
    if isinstance(item, type):
        return issubclass(item, Policy)
    return isinstance(item, Policy) or callable(item)


def _stored(policy: Policy, bits: int | None) -> Policy:
    return Quantized(policy, bits) if bits else policy
