"""A run as the screen sees it, whether a model is still adding to it or it comes from a file."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from explorer.app.state.reserve import MAP_ROWS, RECENT_STEPS, RECOVERED, Reserve
from explorer.app.state.row import Head, Row
from explorer.app.state.setup import Setup
from explorer.core.policies import Policy
from explorer.core.policies.describing import built_in, facts_of
from explorer.record.detail import Detail
from explorer.record.info import PolicyFacts, RunInfo
from explorer.record.trace import Trace

MOST_KEYS = 16_384  # beyond this a step takes too long, and too much, to be watched
Losses: TypeAlias = dict[str, np.ndarray]  # of each token, by baseline


class Playback:
    """On its own, the replay of a trace. `Run` extends it with a model."""

    live = False  # whether a model can work out what is missing

    def __init__(self, trace: Trace, reserve_bytes: float = 0) -> None:
        self.trace, self.records = trace, trace.records
        facts, description = trace.info.policy_facts, trace.info.policy
        # A user's class may be unknown here, or have changed since, so it is never looked up.
        known = built_in(description) if facts is None or facts.built_in else None
        self.built_in_policy: Policy | None = known
        if facts is None and known:  # format 1
            facts = facts_of(known, shiftable=not trace.info.learned_positions)
        self.facts = facts or PolicyFacts(str(description.get("name")), score_name="its score")
        self.reserve = Reserve(trace.info, reserve_bytes)
        self.self_check = ""
        self.notes: list[str] = []
        self.greedy: Trace | None = None  # the same text by greedy decoding, for its timing
        self.copying: np.ndarray | None = None  # [layers, heads], once it has been measured

    @property
    def length(self) -> int:
        """The tokens that can be visited: those computed, and those known to come."""
        return len(self.trace)

    @property
    def finished(self) -> bool:
        return True

    def baselines(self) -> Losses:
        return self.records.baselines

    def baselines_to_come(self) -> list[str]:
        """Those that can still get further."""
        return []

    def speakers(self, indices: np.ndarray) -> np.ndarray | None:
        """In a chat, whose each token is: 0 the template's, 1 the user's, 2 the model's."""
        return None

    def hidden_sizes(self, index: int, origins: np.ndarray) -> np.ndarray | None:
        """[origins, layers]: the norms of those tokens' hidden states, once they are known."""
        return None

    def has_hidden_sizes(self, index: int) -> bool:
        return self.hidden_sizes(index, np.array([index])) is not None

    def detail(self, index: int) -> Detail | None:
        return self.records.details.get(index) or self.reserve.whole.get(index)

    def recent_details(self, index: int, most: int = RECENT_STEPS) -> dict[int, Detail]:
        """Of the steps up to `index` that are at hand without a gap, the newest first."""
        found: dict[int, Detail] = {}
        while len(found) < most and (detail := self.detail(index - len(found))):
            found[index - len(found)] = detail
        return found

    def row(self, index: int, head: Head) -> Row | None:
        if detail := self.detail(index):
            return Row.of(detail, self.trace.info, head)
        return self.reserve.rows.get((index, head))

    def has_row(self, index: int, head: Head) -> bool:
        return self.detail(index) is not None or (index, head) in self.reserve.rows

    def first_missing(self, whole: int, ahead: bool) -> int | None:
        """The first step to recompute: for the map, for `whole` steps of all heads, or `ahead`."""
        index, head = self.reserve.index, self.reserve.head
        oldest = max(0, index + 1 - MAP_ROWS)
        if oldest in self.records.details:
            return None
        if not self.has_row(oldest, head):  # so that the next presses of Back need no model
            oldest -= oldest % RECOVERED
        end = min(index + 1 + RECOVERED * ahead, len(self.trace))
        rows = (at for at in range(oldest, end) if not self.has_row(at, head))
        recent = range(max(0, index + 1 - whole), index + 1)
        steps = (at for at in recent if not self.detail(at) and at not in self.reserve.too_many)
        return next(rows, next(steps, None))


@dataclass(frozen=True)
class RunsOnShow:
    """The runs on the screen: one, or two side by side."""

    lanes: tuple[Playback, ...]
    setup: Setup | None  # what they answer; a saved run answers none

    @property
    def main(self) -> Playback:
        return self.lanes[0]

    @property
    def info(self) -> RunInfo:
        return self.main.trace.info

    @property
    def computed(self) -> int:
        return min(len(lane.trace) for lane in self.lanes)

    @property
    def length(self) -> int:
        return min(lane.length for lane in self.lanes)

    @property
    def finished(self) -> bool:
        return any(lane.finished and len(lane.trace) <= self.computed for lane in self.lanes)
