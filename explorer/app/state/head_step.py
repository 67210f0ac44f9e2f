"""What the screen needs of one step in one head: a small part of the step's `Detail`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from explorer.record.detail import Detail, of_group
from explorer.record.info import EMPTY, RunInfo


class Head(NamedTuple):
    layer: int  # its row in an array, which in a hybrid is not its number
    head: int


@dataclass(frozen=True)
class HeadStep:
    """Arrays have an entry for each key, oldest first. They share no memory with the detail."""

    origins: np.ndarray
    positions: np.ndarray
    log_attention: np.ndarray
    normalizer: float
    scores: np.ndarray | None
    stays: np.ndarray | None
    norms: np.ndarray | None  # [2, keys]

    @classmethod
    def of(cls, detail: Detail, info: RunInfo, head: Head) -> "HeadStep":
        layer, group = head.layer, info.group_of(head.head)
        origins = of_group(detail.origins, layer, group)
        real = slice(origins.searchsorted(EMPTY, "right"), None)  # any padding comes first
        return cls(
            origins[real].copy(),
            of_group(detail.positions, layer, group)[real].copy(),
            detail.log_attention(*head)[real],
            float(detail.normalizer[head]),
            None if detail.scores is None else detail.scores[layer, group, real].copy(),
            None if detail.stays is None else detail.stays[layer, group, real].copy(),
            None if detail.norms is None else detail.norms[:, layer, group, real].copy(),
        )
