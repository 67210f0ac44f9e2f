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
from explorer.studies import base, copies, intervals, texts, trials
from explorer.studies.given import Text, Texts, one_or_more
from explorer.words import size_text


@dataclass(repr=False, eq=False)
class Sweep(base.Result):
    summary: str
    smallest: Sink | None  # None if no cache is shown to be within the tolerance
    dense_perplexity: float
    skipped_rows: dict[str, str]  # why a row of the texts was left out, by the row's name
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
    text: Text | Texts,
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
    (0.05 is 5%). Each text is read up to the model's trained length. With an `executor`, each
    cell is one task.
    """
    checks.number("tolerance", tolerance, 0)
    sizes = checks.wholes("sinks", sinks, 0), checks.wholes("windows", windows, 1)
    cells: list[Any] = [base.as_run(model, Sink(*size)) for size in product(*sizes)]
    start = max(cell.budget for cell in cells) + 1
    given, cut = texts.for_dense(model, one_or_more(text), max_tokens)
    distinct = [same[0] for same in copies.grouped(model, given)]
    # One from which the largest cache evicts nothing would only water the others down.
    documents = [each for each in distinct if len(each.scored(start + 1))]
    if not documents:
        raise _too_short(max(len(each.ids) for each in distinct), start - 1, bool(cut))
    jobs = [(x, [trials.Trial(each.ids, 0) for each in documents]) for x in (Dense(), *cells)]
    outcomes = trials.run(
        model, jobs, trials.TokenMeter(progress, trials.tokens_in(jobs)), executor
    )
    dense, *losses = (
        [each.losses[x.scored(start + 1) - 1] for each, x in zip(own, documents, strict=True)]
        for own in outcomes
    )
    table = pd.DataFrame(
        {
            "sinks": cell.sinks,
            "window": cell.window,
            "cache_bytes": own[0].cache_bytes[-1],
            "perplexity": base.perplexity(np.concatenate(scored)),
            **intervals.excess_columns(intervals.difference(scored, dense)),
        }
        for cell, own, scored in zip(cells, outcomes[1:], losses, strict=True)
    )
    if stale := base.stale_note(model, cells):
        table.insert(2, "positions", "stale")
    by_size = table.sort_values(["cache_bytes", "perplexity"])["perplexity"]
    table["best_trade_off"] = by_size < by_size.cummin().shift(fill_value=np.inf)
    count, yardstick = sum(map(len, dense)), base.perplexity(np.concatenate(dense))
    smallest, verdict = _verdict(table.loc[by_size.index], tolerance, count)
    scope = f" of {len(documents)} of the {len(distinct)} texts" * (len(distinct) > 1)
    dense_score = f"Dense scores {yardstick:.1f} on the {count:,} tokens{scope}."
    summary = base.paragraph(verdict, dense_score, cut, stale, *copies.notes(given, distinct))
    return Sweep(summary, smallest, yardstick, given.skipped_rows, table, tolerance)


def _too_short(length: int, held: int, is_cut: bool) -> ValueError:
    if length > held + 2:
        return ValueError(
            f"text is too short to tell: no reply follows the {held} tokens of the largest cache"
        )
    if is_cut:
        return ValueError(
            f"windows must be smaller: the largest cache holds {held:,} tokens, and Dense is a "
            f"yardstick only within the model's trained length of {length:,}"
        )
    return ValueError(
        f"text is too short to tell: its {length} tokens fit in the largest cache, which holds "
        f"{held}; use a longer text or smaller windows"
    )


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
