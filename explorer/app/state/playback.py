"""A run as the screen sees it, whether a model is still adding to it or it comes from a file."""

from explorer import checks
from explorer.core.policies import POLICIES, Policy
from explorer.record.trace import Trace


class Playback:
    """On its own, the replay of a trace. `Run` extends it with a model."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        fields = dict(trace.info.policy)
        name = checks.one_of("the run's policy", fields.pop("name", None), POLICIES)
        self.policy: Policy = POLICIES[name](**fields)
        self.policy_as_run = self.policy.as_run(shiftable=not trace.info.learned_positions)
        self.status = "saved run"
        self.self_check = ""
        self.notes: list[str] = []
        self.baselines: dict[str, Trace] = {}  # "window", "dense", and "greedy" for its timing

    @property
    def length(self) -> int:
        """The tokens that can be visited: those computed, and those known to come."""
        return len(self.trace)

    @property
    def finished(self) -> bool:
        return True

    @property
    def first_eviction(self) -> int | None:
        """The first step that misses a token."""
        if (selection := self.trace.selection) is not None:
            return selection.kept.shape[-1]
        return self.policy.budget and self.policy.budget + 1
