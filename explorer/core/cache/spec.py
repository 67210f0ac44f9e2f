"""A policy as data: what each key-value head of one model does.

This is the only file of the core that reads a policy's `rules`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from explorer.core.model.anatomy import Anatomy
from explorer.policies.base import ENDLESS, Allowance, Knock, ModelHeads, Policy, ScoreBasedPolicy
from explorer.policies.formats import Format
from explorer.policies.numbering import Numbering
from explorer.policies.tokens import Tokens


class Timing(Enum):
    """When keys are scored."""

    NEVER = auto()
    EACH_TOKEN = auto()
    PERIOD = auto()  # a head is cut whenever it holds `period` keys more than its capacity
    PROMPT = auto()  # every head is cut once, after the first feed


class HeadRule(NamedTuple):
    """What one key-value head does. Pinned tokens come on top of all its numbers."""

    policy: Any  # its `sees` and its `score` are those of this head
    limit: int  # the most keys that the head holds between steps; ENDLESS if that grows
    capacity: int = ENDLESS  # the keys that it keeps when it evicts by score
    protected: int = 0  # the newest of those, which stay whatever their score
    floor: int = ENDLESS  # the part of its capacity that other heads cannot take from it
    period: int = 1

    @property
    def competes(self) -> bool:
        """Whether the heads of its layer compete for the capacity above their floors."""
        return self.floor < self.capacity

    @property
    def voters(self) -> int:
        """How many of the newest tokens' attention and queries its scorer is shown at a cut."""
        return max(1, self.protected)


@dataclass(frozen=True, eq=False)
class Spec:
    """Everything that the core knows of a policy."""

    policy: Policy  # as it runs, with its wrappers
    anatomy: Anatomy
    heads: list[list[HeadRule]]  # by layer and key-value head
    timing: Timing
    scorer: ScoreBasedPolicy | None  # it stands for all heads in what they have in common
    numbering: Numbering
    sinks: int
    pins: Tokens
    knocks: tuple[Knock, ...]
    format: Format | None
    rereads: int | None  # how many tokens are read afresh for every query
    allowances: Callable[[int, int | None], list[Allowance]] | None  # as in `Rules`
    prompt: int = 0  # the length of the prompt that is to be cut, once it has begun
    calibration: Sequence[Tensor] = ()  # by layer: the totals of the scorer's calibration text

    @cached_property
    def expires(self) -> bool:
        """Whether the policy's `sees` evicts keys as they age."""
        return self.policy.evicts_by_position

    @cached_property
    def has_users_sees(self) -> bool:
        return self.policy.has_users_sees

    @cached_property
    def has_users_code(self) -> bool:
        return self.policy.has_users_code

    @property
    def merges(self) -> bool:
        return self.scorer is not None and self.scorer.merges

    @property
    def repeats_prompt(self) -> bool:
        return self.scorer is not None and self.scorer.repeats_prompt

    def extra_pins(self, length: int = ENDLESS) -> int:
        """Return how many tokens of a stream are pinned and are not sinks."""
        return self.pins.between(self.sinks, length)

    def knocks_in(self, start: int, stop: int) -> list[Knock]:
        """Return the knock-outs that may change the queries from `start` to before `stop`."""
        return [knock for knock in self.knocks if knock.reaches(start, stop)]

    def for_prompt(self, length: int) -> "Spec":
        """Return the spec for cutting a prompt, on whose length a layer's capacity may depend."""
        policies = [[head.policy for head in layer] for layer in self.heads]
        unpinned = length - self.pins.between(0, length)
        heads = _scoring_heads(self.anatomy, policies, self.timing, self.allowances, unpinned)
        return replace(self, heads=heads, prompt=length)


def resolve(policy: Policy, anatomy: Anatomy, model: ModelHeads) -> Spec:
    rules = policy.rules
    by_head = rules.by_head(model) if rules.by_head else {}
    policies = []
    for owner in anatomy.owner_of:
        layer = anatomy.layers[anatomy.owners[owner]]
        heads = [(layer.number, group) for group in range(layer.groups)]
        policies.append([by_head.get(head, rules.inner) for head in heads])

    timing = _timing_of(rules.scorer)
    if timing is Timing.NEVER:
        head_rules = [[HeadRule(x, x.budget or ENDLESS) for x in layer] for layer in policies]
    else:
        head_rules = _scoring_heads(anatomy, policies, timing, rules.allowances, None)
    return Spec(
        policy=policy,
        anatomy=anatomy,
        heads=head_rules,
        timing=timing,
        scorer=rules.scorer,
        numbering=rules.numbering,
        sinks=rules.sinks,
        pins=rules.pins,
        knocks=rules.knocks,
        format=rules.format,
        rereads=rules.rereads,
        allowances=rules.allowances,
    )


def _timing_of(scorer: ScoreBasedPolicy | None) -> Timing:
    if scorer is None:
        return Timing.NEVER
    named: dict[str | int, Timing] = {"step": Timing.EACH_TOKEN, "prompt": Timing.PROMPT}
    return named.get(scorer.when, Timing.PERIOD)


def _scoring_heads(
    anatomy: Anatomy,
    policies: list[list[Any]],
    timing: Timing,
    shared: Callable[[int, int | None], list[Allowance]] | None,
    prompt: int | None,
) -> list[list[HeadRule]]:
    """A budget is shared out between the layers that own keys. `shared` does it, if given."""
    distinct = {id(policy): policy for layer in policies for policy in layer}
    allowances = {
        name: (shared or policy.allowances)(len(anatomy.owners), prompt)
        for name, policy in distinct.items()
    }

    def rule_of(policy: Any, owner: int) -> HeadRule:
        allowance = allowances[id(policy)][owner]
        period = policy.when if timing is Timing.PERIOD else 1
        if timing is Timing.PROMPT:
            limit = policy.budget or ENDLESS
        else:
            limit = allowance.capacity + period - 1
        return HeadRule(
            policy=policy,
            limit=limit,
            capacity=allowance.capacity,
            protected=allowance.protected,
            floor=allowance.floor,
            period=period,
        )

    layers = zip(policies, anatomy.owner_of, strict=True)
    return [[rule_of(policy, owner) for policy in layer] for layer, owner in layers]
