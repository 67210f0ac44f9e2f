"""Sinks × window: the smallest cache that is good enough."""

from collections.abc import Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.core.policies import Dense, Policy, Sink
from explorer.core.runtime.model import Model
from explorer.plots.sweep import sweep_figure
from explorer.studies import base

_RESAMPLES = 2000
_FEWEST_SCORED = 200  # with fewer tokens there are too few blocks for the interval to be trusted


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
    text: base.Text,
    sinks: Sequence[int] = (0, 1, 4),
    windows: Sequence[int] = (32, 64, 128, 256),
    *,
    tolerance: float = 0.05,
    max_tokens: int | None = None,
    executor: Executor | None = None,
    progress: base.Progress = None,
) -> Sweep:
    """Score every pair of `sinks` and `windows` on the tokens after the largest has evicted.

    A cache is good enough if its whole interval lies within `tolerance` of dense perplexity
    (0.05 is 5%). With an `executor`, each cell is one task.
    """
    checks.number("tolerance", tolerance, 0)
    sizes = _sizes("sinks", sinks, 0), _sizes("windows", windows, 1)
    cells = [Sink(count, window) for count in sizes[0] for window in sizes[1]]
    start = max(cell.budget for cell in cells) + 1
    ids = base.tokens_of(model, text, max_tokens)
    if len(ids) < start + 2:
        raise ValueError(
            f"text is too short to tell: its {len(ids)} tokens fit in the largest cache, which "
            f"holds {start - 1}; use a longer text or smaller windows"
        )
    policies: list[Policy] = [Dense(), *cells]
    if executor is None:  # its workers may have more memory
        base.check_fit(model, policies, len(ids))
    meter = base.Meter(progress, len(ids) * len(policies))
    if executor is None:
        runs = [_measure(model, policy, ids, meter) for policy in policies]
    else:
        runs = _on_executor(executor, model, policies, ids, meter)
    nlls, sizes_held = zip(*runs, strict=True)
    dense, losses = nlls[0][start:], np.array(nlls[1:], np.float64)[:, start:]

    low, high = np.expm1(block_bootstrap(losses - dense))
    table = pd.DataFrame(
        {
            "sinks": [cell.sinks for cell in cells],
            "window": [cell.window for cell in cells],
            "cache_bytes": sizes_held[1:],
            "perplexity": np.exp(losses.mean(1)),
            "excess": np.expm1((losses - dense).mean(1)),
            "excess_low": low,
            "excess_high": high,
        }
    )
    by_size = table.sort_values(["cache_bytes", "perplexity"])["perplexity"]
    table["best_trade_off"] = by_size < by_size.cummin().shift(fill_value=np.inf)
    smallest, verdict = _verdict(table.loc[by_size.index], tolerance, len(dense))
    summary = f"{verdict} Dense scores {base.perplexity(dense):.1f} on the {len(dense):,} tokens."
    if model.trained_length and len(ids) > model.trained_length:
        summary += (
            f" The text is longer than the model's trained length of {model.trained_length:,}, "
            "where dense itself fails: sweep a shorter one for a fair yardstick."
        )
    return Sweep(summary, smallest, base.perplexity(dense), table, tolerance)


def block_bootstrap(differences: np.ndarray) -> np.ndarray:
    """[cells, tokens] → [2, cells]: the 95% interval of each mean.

    Neighbouring tokens' losses are alike, so runs of √tokens are resampled, around a circle.
    All cells get the same resamples.
    """
    tokens = differences.shape[1]
    block = max(1, round(tokens**0.5))
    sums = np.pad(np.hstack([differences, differences[:, :block]]).cumsum(1), ((0, 0), (1, 0)))
    means = (sums[:, block : block + tokens] - sums[:, :tokens]) / block
    starts = np.random.default_rng(0).integers(tokens, size=(_RESAMPLES, tokens // block))
    return np.quantile([cell[starts].mean(1) for cell in means], [0.025, 0.975], axis=1)


def _sizes(name: str, values: Sequence[int], least: int) -> list[int]:
    if np.ndim(values) != 1 or not len(values):
        raise ValueError(f"{name} must be a list of whole numbers, not {values!r}")
    return sorted({checks.whole(name, value, least) for value in values})


def _measure(
    model: Model, policy: Policy, ids: list[int], meter: base.Meter | None = None
) -> tuple[np.ndarray, int]:
    """The losses, and the bytes that the cache holds at the end."""
    stream = (meter or base.Meter(None, len(ids))).read(model, policy, ids)
    return stream.nll, stream.last.cache_bytes


def _on_executor(
    executor: Executor, model: Model, policies: list[Policy], ids: list[int], meter: base.Meter
) -> list[tuple[np.ndarray, int]]:
    futures = [executor.submit(_measure, model, policy, ids) for policy in policies]
    try:
        for future in as_completed(futures):
            future.result()
            meter.add(len(ids))
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _verdict(by_size: pd.DataFrame, tolerance: float, scored: int) -> tuple[Sink | None, str]:
    goal = f"within {100 * tolerance:g}% of dense"
    proven = by_size[by_size["excess_high"] <= tolerance]
    possible = by_size[by_size["excess_low"] <= tolerance]
    if scored < _FEWEST_SCORED or (proven.empty and not possible.empty):
        return None, f"The text is too short to tell which cache is {goal}."
    if proven.empty:
        return None, f"None of these caches is {goal}: try larger windows."
    best = proven.iloc[0]
    policy = Sink(int(best["sinks"]), int(best["window"]))
    verdict = (
        f"The smallest cache {goal} is {policy.label}: {checks.size_text(best['cache_bytes'])}, "
        f"{best['excess']:+.1%} ({best['excess_low']:+.1%} to {best['excess_high']:+.1%})."
    )
    if possible["cache_bytes"].iloc[0] < best["cache_bytes"]:
        verdict += " A smaller one may do too, but the text is too short to show it."
    return policy, verdict
