"""An eviction as a value, and how it enters a table."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.store import Vectors
from explorer.core.cache.table import Table
from explorer.record.info import EMPTY


class Edit(NamedTuple):
    """Which keys stay after a pass. Tensors are [rows, the pass's columns]."""

    origins: Tensor  # EMPTY where a key has gone
    scores: Tensor | None  # if the table keeps them
    new: list[Vectors]  # by store: the pass's tokens. A single token has written itself already
    merged: dict[int, Vectors]  # by store, if the policy has merged keys: all of the columns
    is_scored: bool  # so that the table's rows may come to differ


class Placement(NamedTuple):
    """What a table holds after an edit, by its own columns."""

    origins: Tensor
    scores: Tensor | None
    targets: Tensor | None  # [rows, tokens]: the columns that the new tokens go to


def placed(table: Table, edit: Edit, old_width: int) -> Placement:
    """Find columns for the new tokens. The table had `old_width` columns as the pass began."""
    more = (0, table.width - old_width)
    origins = edit.origins
    scores = edit.scores
    if origins.shape[1] == old_width == table.width:
        return Placement(origins, scores, None)

    staying = pad(origins[:, :old_width], more, value=EMPTY)
    free_first = (staying != EMPTY).byte().argsort(stable=True)
    # Tokens take the first free columns. Those that are evicted already all go to the next one.
    enters = origins[:, old_width:] != EMPTY
    turns = torch.where(enters, enters.cumsum(1) - 1, enters.sum(1, keepdim=True))
    targets = free_first.gather(1, turns)
    if scores is not None:
        scores = pad(scores[:, :old_width], more).scatter_(1, targets, scores[:, old_width:])
    return Placement(staying.scatter_(1, targets, origins[:, old_width:]), scores, targets)


def enter(table: Table, edit: Edit, placement: Placement, old_width: int) -> bool:
    """Make an edit. Return whether a tensor was replaced, so that a graph would miss it."""
    for place, new in enumerate(edit.new):
        store = table.stores[place]
        if merged := edit.merged.get(place):
            store.overwrite(Vectors(*(each[:, :old_width] for each in merged)))
            new = Vectors(*(each[:, old_width:] for each in merged))
        assert placement.targets is not None
        store.write(table.retention.of_layer(placement.targets, place), new)

    table.origins.copy_(placement.origins)
    if table.scores is None or placement.scores is None:
        return False
    if table.scores.dtype != placement.scores.dtype:  # a scorer may rank in float64
        table.scores = placement.scores
        return True
    table.scores.copy_(placement.scores)
    return False
