"""Whether a graph's replay did what the plain step does.

They may round differently: a graph has its index as a tensor, and experts take another kernel.
"""

import numpy as np
import torch
from torch import Tensor

from explorer.core.forward import Outcome
from explorer.core.model.guards import is_exact


def agree(replayed: Outcome, plain: Outcome) -> bool:
    """Whether two steps give the same numbers within rounding, and keep the same keys or ties."""
    anatomy = plain.plan.anatomy
    exact = is_exact(torch.empty(0, dtype=anatomy.dtype, device=anatomy.layers[0].device))
    limit = 1e-3 if exact else 0.05
    pairs = zip(_numbers(replayed), _numbers(plain), strict=True)
    if not all(_are_close(ours, theirs, limit) for ours, theirs in pairs):
        return False
    for decision, ours, theirs in zip(plain.decisions, replayed.edits, plain.edits, strict=True):
        differs = ours.origins != theirs.origins
        if not differs.any():
            continue
        if decision.scores is None:
            return False
        # Among heads that compete, a near tie may also fall to another head of the layer.
        retention = decision.columns.retention
        teams = len(differs) // (retention.layer.groups if retention.competes else 1)
        all_scores = decision.scores[:, -1].reshape(teams, -1)
        for scores, own in zip(all_scores, differs.view(teams, -1), strict=True):
            if own.any() and not _is_near_tie(scores[own], limit):
                return False
    return True


def _is_near_tie(scores: Tensor, limit: float) -> bool:
    """Whether two keys have swapped fates, and score almost the same."""
    least, most = scores.aminmax()
    return len(scores) == 2 and bool(most - least <= limit * most.abs())


def _numbers(outcome: Outcome) -> list[np.ndarray]:
    assert outcome.report
    report = outcome.report.fetch()
    output = outcome.output
    tensors = [output.logits - output.logits.mean(), output.states]
    if output.state is not None:
        tensors += output.state.tensors
    floats = [each for each in report.values() if each.dtype.kind == "f"]
    return [report["tokens"], *floats, *(each.float().numpy(force=True) for each in tensors)]


def _are_close(ours: np.ndarray, theirs: np.ndarray, limit: float) -> bool:
    if theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    is_finite = np.isfinite(theirs)
    if not np.array_equal(ours[~is_finite], theirs[~is_finite], equal_nan=True):
        return False
    ours = ours[is_finite].astype(float)
    theirs = theirs[is_finite].astype(float)
    return bool(np.linalg.norm(ours - theirs) <= limit * max(float(np.linalg.norm(theirs)), 1))
