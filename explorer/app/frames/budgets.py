"""The record of the study of budgets by head, at the mean budget that its slider is set to."""

from typing import TypedDict

import numpy as np

from explorer.app.state.request import Finding


class BudgetsRecord(TypedDict):
    layerNumbers: list[int]
    groups: int
    keys: np.ndarray  # [layers, groups]: the capacities
    sizes: np.ndarray
    harm: np.ndarray  # [layers, groups, sizes]
    meanHarm: np.ndarray  # [sizes]
    prediction: str


def budgets_record(finding: Finding, tokens: int) -> BudgetsRecord:
    budgets = finding.result
    capacities = budgets.capacities(tokens)
    fitted, even = budgets.predicted(tokens)
    return {
        "layerNumbers": budgets.layer_numbers,
        "groups": capacities.shape[1],
        "keys": capacities,
        "sizes": budgets.sizes,
        "harm": budgets.harm,
        "meanHarm": budgets.harm.mean((0, 1)),
        "prediction": (
            f"{capacities.min():,} to {capacities.max():,} keys. The predicted divergence is "
            f"{fitted:.2g} nats, and {even:.2g} with even budgets."
        ),
    }
