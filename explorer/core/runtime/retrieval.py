"""`retrieval_heads`: which heads DuoAttention should keep full."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from explorer import checks, reader
from explorer.core.policies.base import Head
from explorer.core.policies.duo import top_heads
from explorer.core.runtime.model import Model, require_model


@dataclass(frozen=True, eq=False)
class RetrievalHeads:
    scores: np.ndarray  # [layers, groups]; higher is fuller
    _grid: list[list[Head]] = field(repr=False)

    def top(self, share: float) -> list[Head]:
        """That share of the key-value heads as (layer, group) pairs, best first."""
        return top_heads(self.scores, self._grid, checks.number("share", share, 0, 1))


@checks.known_keywords
def retrieval_heads(model: Model, pattern: str | os.PathLike[str] | None = None) -> RetrievalHeads:
    """Rank a model's key-value heads by how well they copy from far back.

    pattern: the DuoAttention authors' `full_attention_heads.tsv` for this model, or its folder.
        Its scores are then read instead of measured.
    """
    grid = require_model(model).head_grid
    shape = len(grid), len(grid[0])
    if pattern is None:
        return RetrievalHeads(model.copying_scores.copy(), grid)
    if not isinstance(pattern, str | os.PathLike):
        raise ValueError(f"pattern must be the path of a file or a folder, not {pattern!r}")
    path = Path(pattern, "full_attention_heads.tsv") if Path(pattern).is_dir() else Path(pattern)
    scores = np.array(reader.read_numbers(path))
    if scores.shape != shape:
        raise ValueError(
            f"{path} has {len(scores)} rows of {scores.shape[1]} scores, but {model.name} has "
            f"{shape[0]} layers of {shape[1]} key-value heads"
        )
    return RetrievalHeads(scores, grid)
