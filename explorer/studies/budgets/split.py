"""Shares a budget out between heads, given what each would lose at some sizes."""

import numpy as np

_STEP = 1.03  # between neighbouring capacities that a head can be given, beyond the first few


class Split:
    """An order in which heads grow, one step at a time. A budget takes the steps that it can pay.

    The step that saves the most harm for each token comes first. No head therefore shrinks when
    the budget grows, and each split has the least harm for the tokens that it uses, except that
    the last head to grow may stand partway to a larger saving.
    """

    def __init__(self, sizes: np.ndarray, harm: np.ndarray, costs: np.ndarray) -> None:
        """`harm` is [heads, sizes]. `costs` [heads] says how often each counts in the mean."""
        count = 1 + int(np.log(sizes[-1] / sizes[0]) / np.log(_STEP))
        finer = np.geomspace(sizes[0], sizes[-1], count).round().astype(int)
        self._ladder = np.union1d(sizes, finer)
        self._costs = costs
        curves = harm_at(sizes, harm, self._ladder[None])
        gains = np.stack([_gains(self._ladder, curve) for curve in curves]) / costs[:, None]

        # Among equal gains the smaller head grows first.
        order = np.argsort(-gains.T, axis=None, kind="stable")
        rungs, self._growing = np.divmod(order, len(harm))
        prices = np.diff(self._ladder)[rungs] * costs[self._growing]
        self._spent = sizes[0] * costs.sum() + prices.cumsum()

    def capacities(self, tokens: int) -> np.ndarray:
        """Return [heads], whose mean is at most `tokens`. It is even beyond the measured sizes."""
        if not self._ladder[0] < tokens < self._ladder[-1]:
            return np.full(len(self._costs), tokens)
        steps = np.searchsorted(self._spent, tokens * self._costs.sum(), "right")
        return self._ladder[np.bincount(self._growing[:steps], minlength=len(self._costs))]


def harm_at(sizes: np.ndarray, harm: np.ndarray, capacities: np.ndarray) -> np.ndarray:
    """Return each head's harm at `capacities` [heads or 1, any], from `harm` [heads, sizes].

    Between two sizes it follows a power of the capacity, or a straight line if it ends at 0.
    """
    capacities = capacities.clip(sizes[0], sizes[-1])
    upper = np.searchsorted(sizes, capacities).clip(min=1)
    small, large = sizes[upper - 1], sizes[upper]
    before = np.take_along_axis(harm, upper - 1, 1)
    after = np.take_along_axis(harm, upper, 1)
    along = np.log(capacities / small) / np.log(large / small)
    by_power = before ** (1 - along) * after**along
    by_line = before * (large - capacities) / (large - small)
    return np.where(after > 0, by_power, by_line)


def _gains(ladder: np.ndarray, curve: np.ndarray) -> np.ndarray:
    """Return for each step the harm that a token saves, on the curve's lower convex hull.

    A step that saves little is thus worth as much as the larger saving that it leads to.
    """
    saved = curve[:-1, None] - curve[1:]  # from the start of one step to the end of another
    tokens = ladder[1:] - ladder[:-1, None]
    rates = saved / tokens.clip(min=1)
    best_end = np.maximum.accumulate(rates[:, ::-1], 1)[:, ::-1]
    return np.where(tokens > 0, best_end, np.inf).min(0)
