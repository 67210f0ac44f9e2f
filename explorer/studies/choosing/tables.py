"""The tables of a choice."""

from typing import Any

import numpy as np
import pandas as pd

from explorer.studies import intervals
from explorer.studies.choosing import ranking
from explorer.studies.choosing.ranking import Entry
from explorer.studies.choosing.workload import Case
from explorer.studies.facts import DEPTHS


def policy_rows(
    dense: Entry, fitting: dict[float, list[Entry]], by: str
) -> dict[Entry, dict[str, Any]]:
    """A policy stands under the smallest budget that it fits."""
    places: dict[Entry, tuple[float, str]] = {}
    for mb, pool in fitting.items():
        left = [entry for entry in pool if entry not in places]
        best = ranking.leader(pool, by) if pool else dense
        standings = dict.fromkeys(ranking.ties(pool, best, by), "tie") | {best: "best"}
        for entry in ranking.ranked(left, by):
            places[entry] = mb, standings.get(entry, "dropped" if entry.dropped_at else "")
    everyone = {dense: (np.nan, "")} | places
    return {entry: _row(entry, dense, *place) for entry, place in everyone.items()}


def _row(entry: Entry, dense: Entry, mb: float, standing: str) -> dict[str, Any]:
    def mean(measure: str) -> float:
        """One that is of other texts than Dense's could not be compared with it."""
        return entry.mean(measure) if entry.texts(measure) == dense.texts(measure) else np.nan

    row: dict[str, Any] = {"policy": entry.label, "standing": standing}
    row |= {"texts": entry.texts("divergence"), "budget_mb": mb}
    row |= {"cache_bytes": entry.cache_bytes, "peak_bytes": entry.peak_bytes}
    divergence = intervals.positive_estimate(entry.values["divergence"], entry.tail)
    row |= intervals.columns(
        "divergence", intervals.Estimate(0, 0, 0) if entry is dense else divergence
    )
    row["perplexity"] = float(np.exp(mean("perplexity")))
    row |= intervals.excess_columns(entry.gap(dense, "perplexity", entry.tail))
    for measure in filter(dense.texts, ("recall", "answers")):
        row[measure] = mean(measure)
        row |= intervals.columns(f"{measure}_gap", entry.gap(dense, measure, entry.tail))
    return row


def facts(entries: list[Entry], cases: list[Case]) -> pd.DataFrame:
    rows = [
        (entry.label, case.document.name, depth, probe.asked - probe.stated, bool(recalled))
        for entry in entries
        for case, by_depth in zip(cases, entry.values["recall"], strict=False)
        for depth, probe, recalled in zip(DEPTHS, case.probes, by_depth, strict=False)
    ]
    return pd.DataFrame(rows, columns=["policy", "document", "depth", "distance", "recalled"])


def replies(entries: list[Entry]) -> pd.DataFrame:
    rows = [
        (entry.label, name, reply.answer, score, reply.is_cut_off)
        for entry in entries
        for name, reply, score in entry.replies
    ]
    return pd.DataFrame(rows, columns=["policy", "document", "reply", "score", "cut_off"])
