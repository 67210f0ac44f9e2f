"""The tables of a choice."""

from typing import Any

import numpy as np
import pandas as pd

from explorer.studies import intervals
from explorer.studies.choosing import ranking
from explorer.studies.choosing.ranking import Entry
from explorer.studies.choosing.workload import Case
from explorer.studies.facts import DEPTHS

UNFINISHED = "unfinished"  # the standing of every candidate that is still in the race


def policy_rows(
    dense: Entry, fitting: dict[float, list[Entry]], by: str, is_final: bool
) -> dict[Entry, dict[str, Any]]:
    """A policy stands under the smallest budget that it fits. Only a final table has winners."""
    places: dict[Entry, tuple[float, str]] = {}
    for mb, pool in fitting.items():
        left = [entry for entry in pool if entry not in places]
        standings = {entry: UNFINISHED for entry in pool if not entry.dropped_at}
        if is_final and pool:
            best = ranking.leader(pool, by)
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
        row[f"{measure}_texts"] = entry.texts(measure)
        row |= intervals.columns(f"{measure}_gap", entry.gap(dense, measure, entry.tail))
    return row


def by_text(entries: list[Entry], documents: list[str]) -> pd.DataFrame:
    """Return a row for each text that an entry has run. `documents` names them, in racing order."""
    measures = [measure for measure in ranking.MEASURES if entries[0].texts(measure)]
    rows = []
    for entry in entries:
        for number, divergences in enumerate(entry.values["divergence"]):
            row = {"policy": entry.label, "document": documents[number], "tokens": len(divergences)}
            rows.append(row | {x: _mean_on_text(entry, x, number) for x in measures})
    return pd.DataFrame(rows)


def _mean_on_text(entry: Entry, measure: str, number: int) -> float:
    arrays = entry.values[measure]
    if number >= len(arrays) or not len(arrays[number]):
        return np.nan
    mean = arrays[number].mean(dtype=np.float64)
    return float(np.exp(mean) if measure == "perplexity" else mean)


def between(first: Entry, second: Entry) -> pd.DataFrame:
    """Return the intervals of `first` against `second`, over the texts that both have run."""
    tail = min(first.tail, second.tail)
    rows: dict[str, tuple[float, ...]] = {}
    for measure in ranking.MEASURES:
        ours, theirs = first.paired(second, measure)
        if not (texts := sum(bool(len(values)) for values in ours)):
            continue
        if measure == "divergence":
            found = {"divergence_gap": intervals.difference(ours, theirs, tail)}
            if all(np.concatenate(values).sum() > 0 for values in (ours, theirs)):
                found["divergence_ratio"] = intervals.ratio(ours, theirs, tail)
        elif measure == "perplexity":
            found = {"perplexity_ratio": intervals.exponential(first.gap(second, measure, tail))}
        else:
            found = {f"{measure}_gap": first.gap(second, measure, tail)}
        rows |= {name: (*estimate, texts) for name, estimate in found.items()}
    return pd.DataFrame.from_dict(rows, orient="index", columns=["value", "low", "high", "texts"])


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
