"""Sizes and launches the Triton kernel. Triton is imported only when the kernel first runs."""

from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.eviction.scan.keys import TIE, Keys

_LARGEST_TILE = 32768  # rows times columns, each rounded up to a power of two
_FEWEST_COLUMNS = 256  # so that a cache that starts empty needs few compilations as it grows
_LOGITS_AT_ONCE = 8192  # more would not fit into a multiprocessor's registers


class Tile(NamedTuple):
    """How much a program handles at once. The kernel is compiled once for each tile."""

    rows: int
    heads: int
    columns: int

    @property
    def warps(self) -> int:
        """A thread takes eight logits, as far as the number of threads allows."""
        return min(max(self.rows * self.heads * self.columns // 256, 1), 16)


def tile_for(team: int, heads: int, columns: int) -> Tile:
    rows = _power_of_two(team)
    padded_columns = max(_power_of_two(columns), _FEWEST_COLUMNS)
    heads_that_fit = max(_LOGITS_AT_ONCE // (rows * padded_columns), 1)
    return Tile(rows, min(_power_of_two(heads), heads_that_fit), padded_columns)


def fits(team: int, columns: int) -> bool:
    tile = tile_for(team, 1, columns)
    return tile.rows * tile.columns <= _LARGEST_TILE


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


def run(
    logits: Tensor,
    keys: Keys,
    capacity: Tensor,
    floor: Tensor,
    decay: float,
    team: int,
    until: Tensor,
    scores: Tensor,
) -> None:
    """Fill `until` and `scores`. All tensors are contiguous, but `logits` only in its columns."""
    from explorer.core.eviction.scan.kernel import scan_team

    rows, steps, columns = scores.shape
    tile = tile_for(team, logits.shape[1], columns)
    tensors = (logits, *keys, capacity, floor, until, scores)
    sizes = (*logits.shape[1:], *logits.stride()[:3], columns, steps, team)
    launch = scan_team[(rows // team,)]
    with torch.cuda.device_of(logits):
        # Triton 3.9 warns unless it is told whether to fuse products with sums.
        launch(*tensors, *sizes, decay, TIE, *tile, num_warps=tile.warps, enable_fp_fusion=True)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
