"""`retrieval_heads`: which heads DuoAttention should keep full."""

import os
from dataclasses import dataclass, field

import numpy as np

from explorer import checks
from explorer.core.checked_model import Model, require_model
from explorer.policies.base import Head
from explorer.policies.duo import DuoAttention, top_heads
from explorer.policies.duo_pattern import Pattern, read_pattern


@dataclass(frozen=True, eq=False)
class RetrievalHeads:
    scores: np.ndarray  # [layers, groups]; higher is fuller
    _grid: list[list[Head]] = field(repr=False)
    _sizes: dict[str, int] = field(repr=False, default_factory=dict)

    def top(self, share: float) -> list[Head]:
        """Return that share of the key-value heads as (layer, group) pairs, best first."""
        return top_heads(self.scores, self._grid, checks.number("share", share, 0, 1))

    def policy(self, share: float) -> DuoAttention:
        """Return DuoAttention with those heads, and with the sinks and window of a pattern."""
        return DuoAttention(self.top(share), **self._sizes)


@checks.known_keywords
def retrieval_heads(model: Model, pattern: str | os.PathLike[str] | None = None) -> RetrievalHeads:
    """Rank a model's key-value heads by how well they copy from far back.

    pattern: the DuoAttention authors' `full_attention_heads.tsv` for this model, or its folder.
        Its scores are then read instead of measured, and its sizes from the `config.json` there.
    """
    model = require_model(model)
    if pattern is None:
        return RetrievalHeads(model.copying_scores.copy(), model.head_grid)
    return heads_of_pattern(model, read_pattern(pattern))


def heads_of_pattern(model: Model, pattern: Pattern) -> RetrievalHeads:
    grid = model.head_grid
    rows, columns = pattern.scores.shape
    if (rows, columns) != (len(grid), len(grid[0])):
        raise ValueError(
            f"{pattern.files[0]} has {rows} rows of {columns} scores, but {model.name} has "
            f"{len(grid)} layers of {len(grid[0])} key-value heads"
        )
    return RetrievalHeads(pattern.scores, grid, pattern.sizes)
