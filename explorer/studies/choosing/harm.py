"""When a cache ruins the model, and how large a budget it takes to avoid that."""

from collections.abc import Callable
from math import log, sqrt

from explorer.studies import intervals
from explorer.studies.choosing.ranking import Entry

LEAST_SKILL = 0.2  # a dense model that scores less says little about a cache
_DIVERGENCE = 0.25  # nats
_EXCESS = 0.25  # the share by which perplexity is above Dense's
_SCORE_KEPT = 0.5  # of Dense's
_NEAR = 1.1  # the search ends once its two budgets are within this factor


def is_serious(entry: Entry, dense: Entry, by: str) -> bool:
    """Most caches that evict lose planted facts, so recall counts only where it ranks."""
    if entry.mean("divergence") > _DIVERGENCE:
        return True
    if entry.gap(dense, "perplexity").mean > log(1 + _EXCESS):
        return True
    for measure in ("answers", "recall") if by == "recall" else ("answers",):
        ours, theirs = (intervals.estimate(values).mean for values in entry.paired(dense, measure))
        if theirs >= LEAST_SKILL and ours < _SCORE_KEPT * theirs:
            return True
    return False


def least_harmless(
    harmful: int, harmless: Entry, harmless_within: Callable[[int], list[Entry]]
) -> Entry:
    """Bisect between a budget that is `harmful`, in bytes, and an entry that is `harmless`."""
    while harmless.cache_bytes > _NEAR * harmful:
        middle = round(sqrt(harmful * harmless.cache_bytes))
        if found := harmless_within(middle):
            harmless = min(found, key=lambda entry: entry.cache_bytes)
        else:
            harmful = middle
    return harmless
