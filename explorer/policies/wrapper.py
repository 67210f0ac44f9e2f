from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from explorer.policies.base import Allowance, Policy, Rules
from explorer.policies.numbering import Array


@dataclass(frozen=True)
class Wrapper(Policy):
    """Changes one thing about another policy."""

    nests: ClassVar[bool] = False  # whether it may wrap another of its kind

    policy: Policy

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.policy, Policy):
            raise ValueError(f"{name} takes a cache policy such as H2O(), not {self.policy!r}")
        if not self.nests and any(type(other) is type(self) for other in wrappers(self.policy)):
            raise ValueError(f"{self.policy.label} cannot be wrapped in {name} again")
        super().__post_init__()

    @property
    def label(self) -> str:
        own = (str(getattr(self, name)) for name in self.knobs() if name != "policy")
        return f"{type(self).__name__}({', '.join([self.policy.label, *own])})"

    @property
    def unwrapped(self) -> Policy:
        return self.policy.unwrapped

    @property
    def parts(self) -> list[Policy]:
        return self.policy.parts

    @property
    def size(self) -> int | None:
        return self.policy.size

    @property
    def budget(self) -> int | None:
        return self.policy.budget

    @property
    def rules(self) -> Rules:
        return self.policy.rules

    def sees(self, index: Array, origins: Array) -> Array:
        return self.policy.sees(index, origins)

    def position_ids(self, index: Array, origins: Array) -> Array:
        return self.rules.numbering.ids(index, origins)

    def as_run(self, shiftable: bool) -> Policy:
        return replace(self, policy=self.policy.as_run(shiftable))


@dataclass(frozen=True)
class Change(Wrapper):
    """A wrapper that asks "what if?" of some tokens, by pinning them or knocking them out."""

    nests = True


@dataclass(frozen=True)
class Sharing(Wrapper, ABC):
    """Shares out a scoring policy's budget unevenly."""

    shares_between: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.suits(self.policy):
            raise ValueError(
                f"{type(self).__name__} needs a policy that scores keys and gives all "
                f"{self.shares_between} the same capacity, which {self.policy.label} is not"
            )

    @classmethod
    def suits(cls, policy: Policy) -> bool:
        rules = policy.rules
        if rules.scorer is None or rules.by_head or rules.scorer.shares_across_layers:
            return False
        return rules.scorer.shares_between != cls.shares_between

    def unshared(self, layers: int, prompt: int | None) -> list[Allowance]:
        """Return each layer's allowance under the policy inside."""
        rules = self.policy.rules
        assert rules.scorer
        return (rules.allowances or rules.scorer.allowances)(layers, prompt)

    @abstractmethod
    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]: ...

    @property
    def rules(self) -> Rules:
        return replace(self.policy.rules, allowances=self.allowances)


def wrappers(policy: Policy) -> list[Wrapper]:
    """Return the wrappers around `policy.unwrapped`, innermost first."""
    return [*wrappers(policy.policy), policy] if isinstance(policy, Wrapper) else []


def wrapped(policy: Policy, around: Sequence[Wrapper]) -> Policy:
    """Return `policy` inside wrappers like those given, innermost first."""
    for wrapper in around:
        policy = replace(wrapper, policy=policy)
    return policy
