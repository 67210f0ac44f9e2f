"""Which of the measured candidates is best, and which cannot be told from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from explorer.policies import Dense, Policy
from explorer.studies import intervals
from explorer.studies.choosing.workload import Scores

MEASURES = ("perplexity", "recall", "answers")


@dataclass(frozen=True, eq=False)
class Measured:
    """A policy that has been measured. Bytes are counted in the precision of serving."""

    label: str
    family: str
    policy: Policy
    scores: Scores
    cache_bytes: int
    peak_bytes: int

    def values(self, measure: str) -> list[np.ndarray]:
        return self.scores.losses if measure == "perplexity" else getattr(self.scores, measure)

    def mean(self, measure: str) -> float:
        return float(np.concatenate(self.values(measure)).mean())

    def gap(self, other: "Measured", measure: str, tail: float = 0.025) -> intervals.Estimate:
        """This entry's score less the other's. For perplexity, the scores are losses."""
        if other is self:
            return intervals.Estimate(0.0, 0.0, 0.0)
        between = intervals.difference if measure == "perplexity" else intervals.share_difference
        return between(self.values(measure), other.values(measure), tail)


def leader(entries: Sequence[Measured], measure: str) -> Measured:
    """Dense leads wherever it fits: a cache that loses something beats it only by chance."""

    def rank(entry: Measured) -> tuple[float, ...]:
        score = 0 if measure == "perplexity" else -round(entry.mean(measure), 9)
        return entry.policy != Dense(), score, round(entry.mean("perplexity"), 5), entry.peak_bytes

    return min(entries, key=rank)


def ties(entries: Sequence[Measured], best: Measured, measure: str) -> list[Measured]:
    tail = intervals.rival_tail(len(entries))
    others = (entry for entry in entries if entry is not best)
    return [x for x in others if not intervals.excludes_zero(x.gap(best, measure, tail))]
