"""A run as the screen sees it, whether a model is still adding to it or it comes from a file."""

from explorer.core.policies import Policy
from explorer.core.policies.describing import built_in, facts_of
from explorer.record.info import PolicyFacts
from explorer.record.trace import Trace

MOST_KEYS = 16_384  # beyond this a step takes too long, and too much, to be watched


class Playback:
    """On its own, the replay of a trace. `Run` extends it with a model."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.records = trace, trace.records
        facts, description = trace.info.policy_facts, trace.info.policy
        # A user's class may be unknown here, or have changed since, so it is never looked up.
        known = built_in(description) if facts is None or facts.built_in else None
        self.built_in_policy: Policy | None = known
        if facts is None and known:  # format 1
            facts = facts_of(known, shiftable=not trace.info.learned_positions)
        self.facts = facts or PolicyFacts(str(description.get("name")), score_name="its score")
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
