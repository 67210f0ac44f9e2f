"""What `head_budgets` returns."""

from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.plots.budgets import budgets_figure
from explorer.policies import PerHead
from explorer.policies.base import Head
from explorer.studies import base
from explorer.studies.budgets.split import Split, harm_at

_SHOWN_SHARE = 0.25  # of the largest size: the mean capacity that is shown unless one is given
_ROUNDING = 1e-6  # less harm is none
_MOST_TOKENS = 2**31 - 1


class HeadBudgets(base.Result):
    """What each key-value head needs.

    harm: [layers, groups, sizes], in nats a token: the divergence from Dense that is predicted if
        that head alone runs the policy at that size. It never rises with the size. Entries that
        stand for the same keys in `model.head_grid` are equal, and count once.
    sizes: the capacities that were measured, ascending.
    even: the policy as it was given: a class, or a function from a size to a policy.
    layer_numbers: the number in the model of each layer of `harm`.
    usual_tokens: the mean capacity that `summary` speaks of.
    skipped_rows: why a row of the texts was left out, by the row's name.
    """

    def __init__(
        self,
        harm: np.ndarray,
        sizes: np.ndarray,
        even: Any,
        head_grid: list[list[Head]],
        layer_numbers: list[int],
        method: str,
        skipped_rows: dict[str, str],
    ) -> None:
        self.sizes = sizes
        self.even = even
        self.layer_numbers = layer_numbers
        self.skipped_rows = skipped_rows
        self.usual_tokens = max(int(sizes[0]), round(_SHOWN_SHARE * sizes[-1]))

        entries = np.reshape(head_grid, (-1, 2))
        self._heads, head_of, costs = np.unique(
            entries, axis=0, return_inverse=True, return_counts=True
        )
        self._head_of = head_of.reshape(harm.shape[:2])
        # A layer with fewer groups repeats each, and a layer that borrows keys adds to their harm.
        totals = np.zeros((len(self._heads), len(sizes)))
        for heads, of_layer in zip(self._head_of, harm, strict=True):
            distinct, first = np.unique(heads, return_index=True)
            totals[distinct] += of_layer[first]
        self._curves = np.maximum.accumulate(totals[:, ::-1], 1)[:, ::-1]
        self.harm = self._curves[self._head_of]
        self._split = Split(sizes, self._curves, costs)
        self.summary = base.paragraph(self._finding(), method)

    def capacities(self, tokens: int) -> np.ndarray:
        """Return [layers, groups]: the capacities of `policy(tokens)`."""
        return self._split.capacities(_checked(tokens))[self._head_of]

    def policy(self, tokens: int) -> PerHead:
        """Return the policy of least predicted harm whose mean capacity is at most `tokens`.

        Nothing is known outside the measured `sizes`, so there every head gets `tokens`.
        """
        return PerHead(self.even, self.capacities(tokens))

    def predicted(self, tokens: int) -> tuple[float, float]:
        """Return the harm of all heads together: under `policy(tokens)`, and with even capacities.

        Outside the measured `sizes`, both are those of the nearest size.
        """
        fitted = self._split.capacities(_checked(tokens))
        both = np.stack([fitted, np.full_like(fitted, tokens)], 1)
        of_fitted, of_even = harm_at(self.sizes, self._curves, both).sum(0).tolist()
        return of_fitted, of_even

    def to_frame(self) -> pd.DataFrame:
        """One row for each size of each head that has keys of its own."""
        layers, groups = self._heads.repeat(len(self.sizes), 0).T
        sizes = np.tile(self.sizes, len(self._heads))
        columns = {"layer": layers, "group": groups, "size": sizes, "harm": self._curves.ravel()}
        return pd.DataFrame(columns)

    def in_words(self) -> pd.DataFrame:
        """One row for each size, taken as the mean capacity."""
        rows = []
        for tokens in self.sizes[:-1].tolist():
            fitted, even = self.predicted(tokens)
            capacities = self.capacities(tokens)
            rows.append(
                {
                    "mean capacity": str(tokens),
                    "heads hold": f"{capacities.min()} to {capacities.max()}",
                    "predicted harm": f"{fitted:.2g}",
                    "with even budgets": f"{even:.2g}",
                }
            )
        return pd.DataFrame(rows)

    def figure(self, tokens: int | None = None) -> Figure:
        """Each head's capacity, at a mean of `tokens`: by default a quarter of the largest size."""
        tokens = self.usual_tokens if tokens is None else tokens
        return budgets_figure(self.capacities(tokens), self.layer_numbers, tokens)

    def _finding(self) -> str:
        tokens = self.usual_tokens
        capacities = self.capacities(tokens)
        fitted, even = self.predicted(tokens)
        held = (
            f"At a mean capacity of {tokens:,} tokens, the heads get {capacities.min():,} to "
            f"{capacities.max():,}."
        )
        if even < _ROUNDING:
            return held
        return f"{held} Their predicted harm is {fitted / even:.2f} times that of even budgets."


def _checked(tokens: Any) -> int:
    return checks.whole("tokens", tokens, 1, _MOST_TOKENS)
