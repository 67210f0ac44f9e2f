"""Intervals of a mean, from values that come in texts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

FEWEST_TOKENS = 200  # with fewer, there are too few blocks for an interval to be trusted
ROUNDING = 1e-4  # passes of different shapes differ by less, and that is no difference
_TINY = 1e-6  # keeps the logarithm of a divergence finite
ByText = Sequence[np.ndarray]


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


class Spread(NamedTuple):
    """A figure with its standard error, and the degrees of freedom of that."""

    mean: float
    error: float
    freedom: float

    def interval(self, tail: float = 0.025) -> Estimate:
        """Student's, which misses by `tail` on each side."""
        half = float(stdtrit(self.freedom, 1 - tail) * self.error) if self.freedom else np.inf
        return Estimate(self.mean, self.mean - half, self.mean + half)


def estimate(values: ByText, tail: float = 0.025) -> Estimate:
    return _jackknife(lambda mean: mean, values).interval(tail)


def positive_estimate(values: ByText, tail: float = 0.025) -> Estimate:
    """For values that are never negative and have a long tail: by the logarithm of their mean.

    A few texts often lack the rare costly one, and then also show too little spread. So the upper
    side is widened by a factor that was found by simulation, and tends to 1 with more texts.
    """
    spread = _jackknife(lambda mean: np.log(mean + _TINY), values)
    mean, low, high = spread.interval(tail)
    logs = mean, low, mean + (high - mean) * (1 + 2 * spread.error)
    with np.errstate(over="ignore"):
        return Estimate(*(np.exp(logs) - _TINY).clip(min=0).tolist())


def difference(ours: ByText, theirs: ByText, tail: float = 0.025) -> Estimate:
    return _jackknife(np.subtract, ours, theirs).interval(tail)


def log_ratio(ours: ByText, theirs: ByText, floor: float = ROUNDING) -> Spread:
    """Of two divergences. `floor` is added to both, so that those within rounding are alike."""
    return _jackknife(lambda a, b: np.log((a + floor) / (b + floor)), ours, theirs)


def ratio(ours: ByText, theirs: ByText, tail: float = 0.025) -> Estimate:
    """Of two divergences that are not zero."""
    return exponential(log_ratio(ours, theirs, _TINY**2).interval(tail))


def exponential(logarithm: Estimate) -> Estimate:
    with np.errstate(over="ignore"):
        return Estimate(*np.exp(logarithm).tolist())


def share_difference(ours: ByText, theirs: ByText, tries: int, tail: float = 0.025) -> Estimate:
    """For scores from 0 to 1, a few of which may well agree by chance and show no spread.

    What has not happened in so many `tries` may still happen in a share −ln(tail) / tries.
    """
    mean, low, high = difference(ours, theirs, tail)
    least = -float(np.log(tail)) / max(1, tries)
    return Estimate(mean, max(-1, min(low, mean - least)), min(1, max(high, mean + least)))


def rival_tail(contenders: int) -> float:
    """The tail at which the truly best of so many is told from the leader only 5% of the time."""
    return 0.05 / max(2, contenders - 1)


def excludes_zero(gap: Estimate) -> bool:
    return gap.low > ROUNDING or gap.high < -ROUNDING


def excess_columns(loss_gap: Estimate) -> dict[str, float]:
    """A difference of mean losses, as the share by which the perplexity is higher."""
    with np.errstate(over="ignore"):
        return columns("excess", Estimate(*np.expm1(loss_gap).tolist()))


def columns(name: str, value: Estimate) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), value, strict=True))


def _jackknife(figure: Callable[..., np.ndarray], *series: ByText) -> Spread:
    """A `figure` of the means of all values of each series, which have the same shapes.

    Values of one text are alike, so texts are the units, and a lone text of n values is cut into
    √n blocks. Where a few long texts outweigh the rest, they count as about that few.
    """
    units = [[values for values in each if len(values)] for each in series]
    if not units[0]:
        return Spread(np.nan, np.nan, 0)
    if len(units[0]) == 1:
        units = [np.array_split(only, round(len(only) ** 0.5)) for [only] in units]
    sums = np.array([[values.sum(dtype=np.float64) for values in each] for each in units])
    counts, totals = np.array([len(values) for values in units[0]]), sums.sum(1, keepdims=True)
    mean = figure(*totals / counts.sum()).item()
    if len(counts) < 2:
        return Spread(mean, np.inf, 0)
    without_each = figure(*(totals - sums) / (counts.sum() - counts))
    effective = counts.sum() ** 2 / (counts**2).sum()  # Kish's number of units
    error = np.sqrt((len(counts) - 1) * without_each.var())
    return Spread(mean, float(error), max(1, float(effective) - 1))
