"""Sinks × window: the smallest cache that is good enough."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.core.checked_model import Model
from explorer.plots.sweep import sweep_figure
from explorer.policies import Dense, Sink
from explorer.studies import base, intervals, texts, trials
from explorer.studies.given import Text
from explorer.words import size_text


@dataclass(repr=False, eq=False)
class Sweep(base.Result):
    summary: str
    smallest: Sink | None  # None if no cache is shown to be within the tolerance
    dense_perplexity: float
    _table: pd.DataFrame
    _tolerance: float

    def to_frame(self) -> pd.DataFrame:
        """One row per cell. `excess` is perplexity ÷ dense − 1, with its 95% interval."""
        return self._table.copy()

    def figure(self) -> Figure:
        best = self.smallest
        winner = (best.sinks, best.window) if best else None
        return sweep_figure(self._table, self._tolerance, winner)


@checks.known_keywords
def sweep(
    model: Model,
    text: Text,
    sinks: Sequence[int] = (0, 1, 4),
    windows: Sequence[int] = (32, 64, 128, 256),
    *,
    tolerance: float = 0.05,
    max_tokens: int | None = None,
    executor: Executor | None = None,
    progress: trials.Progress = None,
) -> Sweep:
    """Score every pair of `sinks` and `windows` on the tokens after the largest has evicted.

    A cache is good enough if its whole interval lies within `tolerance` of dense perplexity
    (0.05 is 5%). The text is read up to the model's trained length. With an `executor`, each cell
    is one task.
    """
    checks.number("tolerance", tolerance, 0)
    sizes = checks.wholes("sinks", sinks, 0), checks.wholes("windows", windows, 1)
    cells: list[Any] = [base.as_run(model, Sink(*size)) for size in product(*sizes)]
    start = max(cell.budget for cell in cells) + 1
    ids, cut = texts.tokens_for_dense(model, text, max_tokens)
    if len(ids) < start + 2 and cut:
        raise ValueError(
            f"windows must be smaller: the largest cache holds {start - 1:,} tokens, and Dense is "
            f"a yardstick only within the model's trained length of {len(ids):,}"
        )
    if len(ids) < start + 2:
        raise ValueError(
            f"text is too short to tell: its {len(ids)} tokens fit in the largest cache, which "
            f"holds {start - 1}; use a longer text or smaller windows"
        )
    jobs = [(policy, [trials.Trial(ids, 0)]) for policy in (Dense(), *cells)]
    meter = trials.TokenMeter(progress, trials.tokens_in(jobs))
    yardstick, *outcomes = (each for [each] in trials.run(model, jobs, meter, executor))
    dense = yardstick.losses[start:]
    table = pd.DataFrame(
        {
            "sinks": cell.sinks,
            "window": cell.window,
            "cache_bytes": outcome.cache_bytes[-1],
            "perplexity": base.perplexity(outcome.losses[start:]),
            **intervals.excess_columns(intervals.difference([outcome.losses[start:]], [dense])),
        }
        for cell, outcome in zip(cells, outcomes, strict=True)
    )
    if stale := base.stale_note(model, cells):
        table.insert(2, "positions", "stale")
    by_size = table.sort_values(["cache_bytes", "perplexity"])["perplexity"]
    table["best_trade_off"] = by_size < by_size.cummin().shift(fill_value=np.inf)
    smallest, verdict = _verdict(table.loc[by_size.index], tolerance, len(dense))
    dense_score = f"Dense scores {base.perplexity(dense):.1f} on the {len(dense):,} tokens."
    summary = base.paragraph(verdict, dense_score, cut, stale)
    return Sweep(summary, smallest, base.perplexity(dense), table, tolerance)


def _verdict(by_size: pd.DataFrame, tolerance: float, scored: int) -> tuple[Sink | None, str]:
    goal = f"within {100 * tolerance:g}% of dense"
    proven = by_size[by_size["excess_high"] <= tolerance]
    possible = by_size[by_size["excess_low"] <= tolerance]
    if scored < intervals.FEWEST_TOKENS or (proven.empty and not possible.empty):
        return None, f"The text is too short to tell which cache is {goal}."
    if proven.empty:
        return None, f"None of these caches is {goal}: try larger windows."
    best = proven.iloc[0]
    policy = Sink(int(best["sinks"]), int(best["window"]), best.get("positions", "shifted"))
    verdict = (
        f"The smallest cache {goal} is {policy.label}: {size_text(best['cache_bytes'])}, "
        f"{base.interval_text(*best[['excess', 'excess_low', 'excess_high']])}."
    )
    if possible["cache_bytes"].iloc[0] < best["cache_bytes"]:
        verdict += " A smaller one may do too, but the text is too short to show it."
    return policy, verdict
