from dataclasses import dataclass, replace
from typing import ClassVar

from explorer.policies.base import Allowance, Policy, ScoreBasedPolicy


@dataclass(frozen=True)
class Wrapper(Policy):
    """Changes one thing about another policy. Who sees whom is asked of `unwrapped`."""

    policy: Policy

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.policy, Policy):
            raise ValueError(f"{name} takes a cache policy such as H2O(), not {self.policy!r}")
        if any(type(other) is type(self) for other in wrappers(self.policy)):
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
    def size(self) -> int | None:
        return self.policy.size

    @property
    def budget(self) -> int | None:
        return self.policy.budget

    @property
    def sink_count(self) -> int:
        return self.policy.sink_count

    @property
    def no_guessing(self) -> str:
        return self.policy.no_guessing

    @property
    def storage_bits(self) -> int | None:
        return self.policy.storage_bits

    @property
    def scoring_policy(self) -> ScoreBasedPolicy | None:
        return self.policy.scoring_policy

    def as_run(self, shiftable: bool) -> Policy:
        return replace(self, policy=self.policy.as_run(shiftable))

    def reach(self, tokens: int) -> int:
        return self.policy.reach(tokens)

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        return self.policy.allowances(layers, prompt)


@dataclass(frozen=True)
class Sharing(Wrapper):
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
        scorer = policy.scoring_policy
        return scorer is not None and scorer.shares_between != cls.shares_between


def wrappers(policy: Policy) -> list[Wrapper]:
    """The wrappers around `policy.unwrapped`, innermost first."""
    return [*wrappers(policy.policy), policy] if isinstance(policy, Wrapper) else []


def wrapped(policy: Policy, around: list[Wrapper]) -> Policy:
    """`policy` inside wrappers like those given, innermost first."""
    for wrapper in around:
        policy = replace(wrapper, policy=policy)
    return policy
