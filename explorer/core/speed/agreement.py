"""Whether a graph's replay did what the plain step does.

They may round differently: a graph has its index as a tensor, and experts take another kernel.
"""

import numpy as np
import torch
from torch import Tensor

from explorer.core.forward import Outcome
from explorer.core.model.guards import is_exact


def agree(replayed: Outcome, plain: Outcome) -> bool:
    """They must give the same numbers within rounding, and keep the same keys but for near ties."""
    anatomy = plain.plan.anatomy
    exact = is_exact(torch.empty(0, dtype=anatomy.dtype, device=anatomy.layers[0].device))
    limit = 1e-3 if exact else 0.05
    pairs = zip(_numbers(replayed), _numbers(plain), strict=True)
    if not all(_are_close(ours, theirs, limit) for ours, theirs in pairs):
        return False
    for columns, ours, theirs in zip(plain.plan.columns, replayed.edits, plain.edits, strict=True):
        for row in (ours.contents.origins != theirs.contents.origins).any(1).nonzero()[:, 0]:
            if columns.scores is None:
                return False
            differs = ours.contents.origins[row] != theirs.contents.origins[row]
            least, most = columns.scores[row, -1, :-1][differs].aminmax()
            if differs.sum() != 2 or most - least > limit * most.abs():
                return False
    return True


def _numbers(outcome: Outcome) -> list[np.ndarray]:
    assert outcome.report
    report, logits = outcome.report.fetch(), outcome.logits
    tensors: list[Tensor] = [logits - logits.mean(), outcome.states]
    tensors += [] if outcome.state is None else outcome.state.tensors
    floats = [each for each in report.values() if each.dtype.kind == "f"]
    return [report["tokens"], *floats, *(each.float().numpy(force=True) for each in tensors)]


def _are_close(ours: np.ndarray, theirs: np.ndarray, limit: float) -> bool:
    if theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    is_finite = np.isfinite(theirs)
    if not np.array_equal(ours[~is_finite], theirs[~is_finite], equal_nan=True):
        return False
    ours, theirs = ours[is_finite].astype(float), theirs[is_finite].astype(float)
    return bool(np.linalg.norm(ours - theirs) <= limit * max(float(np.linalg.norm(theirs)), 1))
