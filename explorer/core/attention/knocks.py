"""Which queries get nothing from which keys, under `Knockout`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from explorer.core.cache.columns import Columns
from explorer.core.cache.table import Segment
from explorer.policies.base import Knock


def knocked_out(
    knocks: Sequence[Knock], part: str, columns: Columns, segment: Segment, heads: int
) -> Tensor | None:
    """[groups or 1, heads of a group or 1, queries, columns], or None if none removes `part`."""
    index, origins = columns.index[:, None], columns.origins[columns.rows_of(segment), None, None]
    found = None
    for knock in (each for each in knocks if each.part == part):
        hit = knock.tokens.has(origins) & (origins < index) & (index >= knock.start)
        if knock.stop is not None:
            hit &= index < knock.stop
        if knock.heads is not None:
            every = torch.arange(heads, device=index.device).view(segment.layer.groups, -1, 1, 1)
            hit = hit & knock.heads.has(segment.own(every))
        found = hit if found is None else found | hit
    return found
