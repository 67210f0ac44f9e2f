"""Intervals of a mean, from paired differences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

FEWEST_TOKENS = 200  # with fewer, there are too few blocks for an interval to be trusted
_ROUNDING = 1e-4  # passes of different shapes differ by less, and that is no difference


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def estimate(by_document: Sequence[np.ndarray], tail: float = 0.025) -> Estimate:
    """The mean of all values, with an interval that misses by `tail` on each side.

    Values of one document are alike, so documents are the units: this is Student's interval with
    the jackknife's standard error. A lone document of n values is cut into √n blocks instead.
    """
    units = [values for values in by_document if len(values)]
    if not units:
        return Estimate(np.nan, np.nan, np.nan)
    if len(units) == 1:
        units = np.array_split(units[0], round(len(units[0]) ** 0.5))
    sums = np.array([values.sum(dtype=np.float64) for values in units])
    counts = np.array([len(values) for values in units])
    mean = float(sums.sum() / counts.sum())
    if len(units) < 2:
        return Estimate(mean, -np.inf, np.inf)
    without_each = (sums.sum() - sums) / (counts.sum() - counts)
    error = np.sqrt((len(units) - 1) * without_each.var())
    half = float(stdtrit(len(units) - 1, 1 - tail) * error)
    return Estimate(mean, mean - half, mean + half)


def difference(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], tail: float = 0.025
) -> Estimate:
    return estimate([a - b for a, b in zip(ours, theirs, strict=True)], tail)


def share_difference(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], tail: float = 0.025
) -> Estimate:
    """For scores from 0 to 1, a few of which may well agree by chance and show no spread.

    What has not happened in n tries may still happen in a share −ln(tail) / n of them.
    """
    mean, low, high = difference(ours, theirs, tail)
    least = -float(np.log(tail)) / sum(map(len, ours))
    return Estimate(mean, max(-1, min(low, mean - least)), min(1, max(high, mean + least)))


def rival_tail(contenders: int) -> float:
    """The tail at which the truly best of so many is told from the leader only 5% of the time."""
    return 0.05 / max(2, contenders - 1)


def excludes_zero(gap: Estimate) -> bool:
    return gap.low > _ROUNDING or gap.high < -_ROUNDING


def excess_columns(loss_gap: Estimate) -> dict[str, float]:
    """A difference of mean losses, as the share by which the perplexity is higher."""
    with np.errstate(over="ignore"):
        return columns("excess", Estimate(*np.expm1(loss_gap).tolist()))


def columns(name: str, value: Estimate) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), value, strict=True))
