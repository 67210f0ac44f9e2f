"""A capacity of its own for each key-value head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from explorer import checks
from explorer.policies.base import Head, ModelHeads, Policy, Rules
from explorer.policies.numbering import Numbering
from explorer.policies.sink import Sink
from explorer.policies.window import Window
from explorer.policies.wrapper import Wrapper

Maker = Callable[[int], Policy]  # from a size in tokens
_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class PerHead(Policy):
    """Each key-value head behaves as under `policy.sized(capacity)`, with its own capacity.

    policy: a class, or a function from a size in tokens to a policy. A function is called at
        once, and the field then holds a dictionary of its policy for each capacity.
    capacities: [layers, groups].

    Position ids are the original ones, also under `Sink` and `Window`.
    """

    picker_group = "By head"
    summary = "Each head has a capacity of its own."

    policy: Any
    capacities: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "capacities", _checked(self.capacities))
        if isinstance(self.policy, Mapping):
            object.__setattr__(self, "policy", dict(self.policy))
        elif not isinstance(self.policy, type):
            make = maker_of(self.policy)
            object.__setattr__(self, "policy", {size: make(size) for size in self._sizes})
        _require_one_kind(self.parts)

    def __eq__(self, other: Any) -> bool:
        """By what the heads run, whether that came from a class, a function or a file."""
        is_alike = type(other) is type(self) and other.capacities == self.capacities
        return is_alike and other.parts == self.parts

    def __hash__(self) -> int:
        return hash(self.capacities)

    @cached_property
    def _sizes(self) -> list[int]:
        return sorted({capacity for layer in self.capacities for capacity in layer})

    @cached_property
    def by_capacity(self) -> dict[int, Policy]:
        if isinstance(self.policy, type):
            make = maker_of(self.policy)
            return {size: make(size) for size in self._sizes}
        if set(self.policy) != set(self._sizes):
            raise ValueError(
                f"policy is for the capacities {list(self.policy)}, but capacities has "
                f"{self._sizes}. To change a capacity, make a new PerHead from a class"
            )
        return {size: for_one_head(self.policy[size]) for size in self._sizes}

    @cached_property
    def _head_sizes(self) -> list[int]:
        """The size of what each head runs, which a function need not make its capacity."""
        by_capacity = {capacity: part.size or 0 for capacity, part in self.by_capacity.items()}
        return [by_capacity[capacity] for layer in self.capacities for capacity in layer]

    @property
    def parts(self) -> list[Policy]:
        return list(self.by_capacity.values())

    @property
    def label(self) -> str:
        kind = self.policy if isinstance(self.policy, type) else type(self.parts[0])
        least = min(self._head_sizes)
        most = max(self._head_sizes)
        if least == most:
            return f"PerHead({kind.__name__}, {most})"
        return f"PerHead({kind.__name__}, {least}–{most}, mean {np.mean(self._head_sizes):.0f})"

    @property
    def size(self) -> int:
        return ceil(np.mean(self._head_sizes))

    @property
    def budget(self) -> int | None:
        by_size = {size: policy.budget or 0 for size, policy in self.by_capacity.items()}
        budgets = [by_size[size] for layer in self.capacities for size in layer]
        return ceil(sum(budgets) / len(budgets)) if all(budgets) else None

    @property
    def rules(self) -> Rules:
        largest = self.parts[-1].rules
        return Rules(self, sinks=largest.sinks, scorer=largest.scorer, by_head=self._by_head)

    def describe(self) -> dict[str, Any]:
        parts = [
            {"capacity": capacity, "policy": part.describe()}
            for capacity, part in self.by_capacity.items()
        ]
        return super().describe() | {"policy": parts}

    def _by_head(self, model: ModelHeads) -> dict[Head, Policy]:
        grid = model.head_grid
        layers, groups = np.shape(self.capacities)
        if (layers, groups) != (len(grid), len(grid[0])):
            raise ValueError(
                f"capacities is for {layers} layers of {groups} key-value heads, but the model "
                f"has {len(grid)} layers of {len(grid[0])}"
            )
        capacities: dict[Head, int] = {}
        for heads, given in zip(grid, self.capacities, strict=True):
            for head, capacity in zip(heads, given, strict=True):
                if capacities.setdefault(head, capacity) != capacity:
                    raise ValueError(
                        f"capacities gives both {capacities[head]} and {capacity} to head "
                        f"{head[1]} of layer {head[0]}, whose keys lie behind several entries"
                    )
        return {head: self.by_capacity[capacity] for head, capacity in capacities.items()}


def maker_of(policy: Any) -> Maker:
    """Return a function from a size to the policy that one head of that size runs."""
    if isinstance(policy, Policy):
        name = type(policy).__name__
        raise ValueError(
            f"policy must be a class such as {name}, or a function from a size in tokens to a "
            f"policy, since the size of {policy.label} would be replaced"
        )
    is_class = isinstance(policy, type)
    if not callable(policy) or (is_class and not issubclass(policy, Policy)):
        raise ValueError(
            "policy must be a policy class such as H2O, or a function from a size in tokens to a "
            f"policy, not {policy!r:.80}"
        )
    make: Any = policy.sized if is_class else policy

    def sized(tokens: int) -> Policy:
        try:
            return for_one_head(make(tokens))
        except TypeError as error:
            raise ValueError(f"policy could not be made from a size alone: {error}") from error

    return sized


def for_one_head(policy: Any) -> Policy:
    """Return `policy` with original position ids, or refuse one that a head cannot run alone."""
    if not isinstance(policy, Policy):
        raise ValueError(f"policy gave {policy!r:.80}, which is not a cache policy")
    if type(policy) is Window:
        policy = Sink(0, policy.window)
    if isinstance(policy, Sink) and policy.positions == "shifted":
        policy = replace(policy, positions="original")
    if obstacle := _obstacle(policy):
        raise ValueError(f"{policy.label} cannot run with a capacity for each head: {obstacle}")
    return policy


def _obstacle(policy: Policy) -> str:
    rules = policy.rules
    if isinstance(policy, Wrapper):
        return f"put {type(policy).__name__} around PerHead, and not inside it"
    if rules.by_head:
        return "it sizes its heads itself"
    if rules.rereads:
        return "all its heads read one window afresh"
    if type(rules.numbering) is not Numbering:
        return "its position ids are not the original ones"
    if rules.scorer and rules.scorer.shares_between:
        return f"its {rules.scorer.shares_between} share one budget, and so must evict together"
    if rules.scorer and rules.scorer.scores_whole_layer:
        return "a layer's heads share their scores, and so must evict together"
    if policy.size is None:
        return "it has no size. A policy of your own needs `sized` and `budget`"
    return ""


def _checked(capacities: Any) -> tuple[tuple[int, ...], ...]:
    rows = capacities.tolist() if hasattr(capacities, "tolist") else capacities
    try:
        widths = {len(row) for row in rows}
    except TypeError:
        widths = set()
    if len(widths) != 1 or 0 in widths:
        raise ValueError(
            "capacities must have a row for each layer, with a number for each key-value head, "
            f"not be {capacities!r:.80}"
        )
    return tuple(
        tuple(checks.whole("each of capacities", each, 1, _LARGEST) for each in row) for row in rows
    )


def _require_one_kind(policies: list[Policy]) -> None:
    """The heads of a layer are scored at the same kind of moment, and from the same statistics."""

    def kind_of(policy: Policy) -> tuple[Any, ...]:
        scorer = policy.rules.scorer
        if scorer is None:
            return (type(policy),)
        when = "period" if policy.rules.period else scorer.when
        return type(policy), when, scorer.calibration_text()

    first = policies[0]
    for other in policies[1:]:
        if kind_of(other) != kind_of(first):
            raise ValueError(
                "policy must give policies of one class that evict in the same way, but it gave "
                f"{first.label} and {other.label}"
            )
