"""Which of the measured candidates is best, which cannot be told from it, and which are behind."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from explorer.policies import Dense, Policy
from explorer.studies import intervals
from explorer.studies.intervals import ByText, Estimate, Spread
from explorer.text.thoughts import Reply

MEASURES = ("divergence", "perplexity", "recall", "answers")
_COSTS = MEASURES[:2]  # in which less is better
_CLEARLY = 1.5  # times the rival's divergence, on every text
_POOLED = 3  # the most candidates that a spread counts as having been seen in


@dataclass(eq=False)
class Entry:
    """A candidate, with its scores so far. Bytes are counted as they would be served."""

    label: str
    policy: Policy
    kind: str = ""  # the same at every budget, and in every format
    cache_bytes: int = 0
    peak_bytes: int = 0
    # By measure, an array for each case that it has run. For perplexity, they are losses.
    values: dict[str, list[np.ndarray]] = field(default_factory=lambda: {x: [] for x in MEASURES})
    replies: list[tuple[str, Reply, float]] = field(default_factory=list)  # document, reply, mark
    tested: int = 0  # cases in which it evicted or changed anything
    dropped_at: int = 0  # the race's look at which it was, counted from 1

    def snapshot(self) -> "Entry":
        """Return a copy that later scores do not change."""
        values = {measure: list(arrays) for measure, arrays in self.values.items()}
        return replace(self, values=values, replies=list(self.replies))

    def mean(self, measure: str) -> float:
        values = np.concatenate([np.zeros(0), *self.values[measure]])
        return float(values.mean()) if len(values) else np.nan

    def texts(self, measure: str) -> int:
        return sum(bool(len(each)) for each in self.values[measure])

    def paired(self, other: "Entry", measure: str) -> tuple[ByText, ByText]:
        """The values of the cases that both have run."""
        count = min(len(self.values[measure]), len(other.values[measure]))
        return self.values[measure][:count], other.values[measure][:count]

    def gap(self, other: "Entry", measure: str, tail: float = 0.025) -> Estimate:
        """This entry's score less the other's. For divergence, the logarithm of their ratio."""
        if other is self:
            return Estimate(0.0, 0.0, 0.0)
        if measure == "divergence":
            return intervals.log_ratio(*self.paired(other, measure)).interval(tail)
        ours, theirs = self.paired(other, measure)
        if measure in _COSTS:
            return intervals.difference(ours, theirs, tail)
        # The questions on one context tend to succeed or fail together, so they are one try.
        tries = sum(bool(len(x)) if measure == "answers" else len(x) for x in ours)
        return intervals.share_difference(ours, theirs, tries, tail)

    @property
    def tail(self) -> float:
        """That of its own intervals, which allow for the looks after which it was dropped."""
        return 0.025 * (share_of_look(self.dropped_at) if self.dropped_at else 1)


def leader(entries: Sequence[Entry], measure: str) -> Entry:
    return ranked(entries, measure)[0]


def ranked(entries: Sequence[Entry], measure: str) -> list[Entry]:
    """Dense leads wherever it fits: a cache that loses something beats it only by chance."""

    def rank(entry: Entry) -> tuple[float, ...]:
        score = np.nan_to_num(entry.mean(measure)) * (1 if measure in _COSTS else -1)
        scores = round(score, 5), round(entry.mean("divergence"), 5)
        return entry.policy != Dense(), -(entry.dropped_at or np.inf), *scores, entry.peak_bytes

    return sorted(entries, key=rank)


def ties(entries: Sequence[Entry], best: Entry, measure: str) -> list[Entry]:
    tail = intervals.rival_tail(len(entries))
    others = (entry for entry in entries if entry is not best and not entry.dropped_at)
    return [x for x in others if not intervals.excludes_zero(x.gap(best, measure, tail))]


def share_of_look(look: int) -> float:
    """Of the risk that a whole race may take. The shares of all looks add up to 1."""
    return 1 / (look * (look + 1))


def behind(
    entries: Sequence[Entry], best: Entry, measure: str, look: int, contenders: int
) -> list[Entry]:
    """Those that are clearly worse than `best`, at one of a race's looks.

    A few texts show little of one candidate's spread, but the divergences of all candidates rise
    and fall alike. So for those, the spread is the larger of its own and the field's usual one.
    """
    tail = intervals.rival_tail(contenders) * share_of_look(look)
    others = [entry for entry in entries if entry is not best]
    if measure != "divergence":
        gaps = (entry.gap(best, measure, tail) for entry in others)
        lags = (gap.low if measure in _COSTS else -gap.high for gap in gaps)
        return [x for x, lag in zip(others, lags, strict=True) if lag > intervals.ROUNDING]
    spreads = [intervals.log_ratio(*entry.paired(best, measure)) for entry in others]
    usual, found = float(np.median([each.error for each in spreads] or [0])), []
    for entry, own in zip(others, spreads, strict=True):
        pooled = Spread(own.mean, max(own.error, usual), own.freedom * min(len(others), _POOLED))
        pairs = zip(*entry.paired(best, measure), strict=True)
        always = all(ours.sum() >= _CLEARLY * theirs.sum() for ours, theirs in pairs)
        if (pooled if always else own).interval(tail).low > intervals.ROUNDING:
            found.append(entry)
    return found
