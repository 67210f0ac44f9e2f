"""The tables of a choice."""

from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from explorer.studies import base, intervals
from explorer.studies.choosing import ranking
from explorer.studies.choosing.ranking import Measured
from explorer.studies.choosing.workload import Workload
from explorer.studies.facts import DEPTHS


def policy_rows(
    dense: Measured, fitting: dict[float, list[Measured]], by: str, measures: list[str]
) -> dict[Measured, dict[str, Any]]:
    """A policy stands under the smallest budget that it fits."""
    places: dict[Measured, tuple[float, str]] = {}
    for mb, pool in fitting.items():
        left = [entry for entry in pool if entry not in places]
        best = ranking.leader(pool, by) if pool else dense
        standings = dict.fromkeys(ranking.ties(pool, best, by), "tie") | {best: "best"}
        while left:
            left.remove(entry := ranking.leader(left, by))
            places[entry] = mb, standings.get(entry, "")
    found = {}
    for entry, (mb, standing) in ({dense: (np.nan, "")} | places).items():
        row: dict[str, Any] = {"policy": entry.label, "standing": standing, "budget_mb": mb}
        row |= {"cache_bytes": entry.cache_bytes, "peak_bytes": entry.peak_bytes}
        row["perplexity"] = base.perplexity(np.concatenate(entry.scores.losses))
        row |= intervals.excess_columns(entry.gap(dense, "perplexity"))
        for measure in measures[1:]:
            row[measure] = entry.mean(measure)
            row |= intervals.columns(f"{measure}_gap", entry.gap(dense, measure))
        found[entry] = row
    return found


def facts(entries: list[Measured], workload: Workload) -> pd.DataFrame:
    rows = [
        (entry.label, quiz.document.name, depth, probe.asked - probe.stated, bool(recalled))
        for entry in entries
        for quiz, by_depth in zip(workload.quizzes, entry.scores.recall, strict=True)
        for depth, probe, recalled in zip(DEPTHS, quiz.probes, by_depth, strict=True)
    ]
    return pd.DataFrame(rows, columns=["policy", "document", "depth", "distance", "recalled"])


def replies(entries: list[Measured], workload: Workload) -> pd.DataFrame:
    rows = [
        (entry.label, document.name, reply, score)
        for entry in entries
        for document, reply, score in zip(
            workload.asked, entry.scores.replies, chain(*entry.scores.answers), strict=True
        )
    ]
    return pd.DataFrame(rows, columns=["policy", "document", "reply", "score"])
