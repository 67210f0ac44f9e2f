"""A run as the screen sees it, whether a model is still adding to it or it comes from a file."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from explorer.app.state.head_step import Head, HeadStep
from explorer.app.state.nearby_steps import MAP_ROWS, RECENT_STEPS, RECOVERED, NearbySteps
from explorer.app.state.setup import Setup
from explorer.policies import Policy
from explorer.policies.describing import built_in, facts_of
from explorer.record.detail import Detail
from explorer.record.info import PolicyFacts, RunInfo
from explorer.record.trace import Trace

MOST_KEYS = 16_384  # beyond this a step takes too long, and too much, to be watched
_LONGEST_PERIOD = 1024  # steps that are searched for a periodic policy's last cut
WINDOW_BYTES = "window_bytes"  # in a saved run, beside the baselines' losses
Losses: TypeAlias = dict[str, np.ndarray]  # of each token, by baseline


class Playback:
    """On its own, the replay of a trace. `Run` extends it with a model."""

    live = False  # whether a model can work out what is missing

    def __init__(self, trace: Trace, nearby_bytes: float = 0) -> None:
        self.trace, self.records = trace, trace.records
        facts, description = trace.info.policy_facts, trace.info.policy
        # A user's class may be unknown here, or have changed since, so it is never looked up.
        known = built_in(description) if facts is None or facts.built_in else None
        self.built_in_policy: Policy | None = known
        if facts is None and known:  # format 1
            facts = facts_of(known, shiftable=not trace.info.learned_positions)
        self._first_facts = facts or PolicyFacts(
            str(description.get("name")), score_name="its score"
        )
        # The map's rows, and any older one in which the last cut may lie.
        self._rows_back = max(MAP_ROWS, min(self.facts.period or 0, _LONGEST_PERIOD))
        self.nearby = NearbySteps(trace.info, nearby_bytes, self._rows_back)
        self.self_check = ""
        self.notes: list[str] = []
        self.unrepeatable = ""  # why steps cannot be recomputed, once one came out differently
        self.greedy: Trace | None = None  # the same text by greedy decoding, for its timing
        self.copying: np.ndarray | None = None  # [layers, heads], once it has been measured

    @property
    def facts(self) -> PolicyFacts:
        """A pinned prompt is known only once it is read."""
        return self.trace.info.policy_facts or self._first_facts

    @property
    def length(self) -> int:
        """The tokens that can be visited: those computed, and those known to come."""
        return len(self.trace)

    @property
    def finished(self) -> bool:
        return True

    @property
    def recomputes(self) -> bool:
        """Whether a step's attention can be had again, after it has left the memory budget."""
        return self.live and not self.unrepeatable

    def baselines(self) -> Losses:
        return {name: x for name, x in self.records.baselines.items() if name != WINDOW_BYTES}

    def window_bytes(self) -> np.ndarray | None:
        """The size of the window baseline's cache after each token, if that is known."""
        return self.records.baselines.get(WINDOW_BYTES)

    def baselines_to_come(self) -> list[str]:
        """Those that can still get further."""
        return []

    def speakers(self, indices: np.ndarray) -> np.ndarray | None:
        """In a chat, whose each token is, as a `Speaker`."""
        if not self.records.turns:
            return None
        starts, speakers = np.array(self.records.turns).T
        return speakers[starts.searchsorted(indices, "right") - 1].astype(np.uint8)

    def hidden_sizes(self, index: int, origins: np.ndarray) -> np.ndarray | None:
        """[origins, layers]: the norms of those tokens' hidden states, once they are known."""
        return None

    def has_hidden_sizes(self, index: int) -> bool:
        return self.hidden_sizes(index, np.array([index])) is not None

    def detail(self, index: int) -> Detail | None:
        return self.records.details.get(index) or self.nearby.whole.get(index)

    def recent_details(self, index: int, most: int = RECENT_STEPS) -> dict[int, Detail]:
        """Of the steps up to `index` that are at hand without a gap, the newest first."""
        found: dict[int, Detail] = {}
        while len(found) < most and (detail := self.detail(index - len(found))):
            found[index - len(found)] = detail
        return found

    def row(self, index: int, head: Head) -> HeadStep | None:
        if detail := self.detail(index):
            return HeadStep.of(detail, self.trace.info, head)
        return self.nearby.rows.get((index, head))

    def has_row(self, index: int, head: Head) -> bool:
        return self.detail(index) is not None or (index, head) in self.nearby.rows

    def cut_before_the_map(self, index: int, head: Head) -> int | None:
        """Return the step of the head's last cut, if that is older than the map at `index`."""
        for at in range(index - MAP_ROWS, max(-1, index - self._rows_back), -1):
            kept = self.detail(at) or self.nearby.rows.get((at, head))
            row = self.row(at, head) if kept and kept.scores is not None else None
            if row and row.scores is not None and np.isfinite(row.scores).any():
                return at
        return None

    def first_missing(self, whole: int, ahead: bool) -> int | None:
        """The first step to recompute: for the map, for `whole` steps of all heads, or `ahead`."""
        index, head = self.nearby.index, self.nearby.head
        oldest = max(0, index + 1 - self._rows_back)
        if oldest in self.records.details or not self.recomputes:
            return None
        if not self.has_row(oldest, head):  # so that the next presses of Back need no model
            oldest -= oldest % RECOVERED
        end = min(index + 1 + RECOVERED * ahead, len(self.trace))
        rows = (at for at in range(oldest, end) if not self.has_row(at, head))
        recent = range(max(0, index + 1 - whole), index + 1)
        steps = (at for at in recent if not self.detail(at) and at not in self.nearby.too_many)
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
