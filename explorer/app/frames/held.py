"""How many keys each head holds."""

import numpy as np

from explorer.record.detail import Detail
from explorer.record.info import EMPTY, RunInfo


def held_keys(detail: Detail, info: RunInfo) -> np.ndarray:
    """Count the keys that a step's token finds in the cache, which its own is not among.

    The result is [layers, groups], or [1] if all heads hold as many.
    """
    if EMPTY not in detail.origins[..., 0]:
        return np.array([detail.origins.shape[-1] - 1])
    return np.broadcast_to((detail.origins != EMPTY).sum(-1) - 1, (info.layers, info.groups))
