from dataclasses import dataclass, replace

from explorer.policies.base import Policy, Rules
from explorer.policies.numbering import CacheOrder, OwnIds
from explorer.policies.sink import Sink
from explorer.policies.wrapper import Wrapper, wrapped, wrappers


@dataclass(frozen=True)
class Shifted(Wrapper):
    """Any policy, with each head's keys numbered 0, 1, 2… oldest first, and the query next.

    So a bounded policy streams past the model's trained length, as `Sink` does.
    """

    summary = "Position ids are places in the cache."

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.policy.rules.rereads or isinstance(self.policy.rules.numbering, OwnIds):
            raise ValueError(f"{self.policy.label} gives out its own position ids already")

    def as_run(self, shiftable: bool) -> Policy:
        run = self.policy.as_run(shiftable)
        if type(inner := run.unwrapped) is Sink:  # which has a quicker way
            return wrapped(replace(inner, positions="shifted").as_run(shiftable), wrappers(run))
        return replace(self, policy=run)

    @property
    def rules(self) -> Rules:
        return replace(self.policy.rules, numbering=CacheOrder(), positions=None)
