"""An eviction as a value, and how it enters a table."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.columns import Columns
from explorer.core.cache.table import Contents, Segment, Table, in_order
from explorer.record.info import EMPTY

Vectors = dict[Segment, tuple[Tensor, Tensor]]
Write = tuple[Segment, tuple[Tensor, Tensor], Tensor]  # its vectors, and the new tokens' places


class Edit(NamedTuple):
    """Which keys stay after a pass, and any keys and values that are not in the cache yet."""

    contents: Contents  # by column
    # As stored, for the last columns: the new tokens', or all if the policy has merged them.
    vectors: Vectors
    is_scored: bool  # so that the table's rows may come to differ


def edit_of(columns: Columns, vectors: Vectors) -> Edit:
    stays = columns.until > columns.arrivals.span
    # The places that are free keep their order, and so do the others.
    listed, width = stays.gather(1, columns.order), stays.shape[1]
    rank, slots = listed.cumsum(1), torch.arange(width, device=stays.device)
    slots = torch.where(listed, rank + (width - 1 - rank[:, -1:]), slots - rank)
    order = torch.empty_like(slots).scatter_(1, slots, columns.order)
    if (kept := columns.previous) is not None:
        kept = (kept if columns.scores is None else columns.scores[:, -1, :-1]).where(stays, 0)
    contents = Contents(columns.origins.where(stays, EMPTY), order, kept)
    return Edit(contents, vectors, columns.scores is not None)


def placed(table: Table, edit: Edit, places: int) -> tuple[Contents, list[Write]]:
    """What a table of so many places would hold after the edit, and what to write for that."""
    origins, _, scores = edit.contents
    old, more = table.places, (0, places - table.places)
    if origins.shape[1] == old == places:
        return edit.contents, []
    enters, held = origins[:, old:] != EMPTY, pad(origins[:, :old], more, value=EMPTY)
    free = (held != EMPTY).byte().argsort(stable=True)
    # Tokens take the first free places. Those that are evicted already all go to the next one.
    targets = free.gather(1, torch.where(enters, enters.cumsum(1) - 1, enters.sum(1, keepdim=True)))
    if scores is not None:
        scores = pad(scores[:, :old], more).scatter_(1, targets, scores[:, old:])
    writes = [(x, pair, targets[table.rows[x], :, None]) for x, pair in edit.vectors.items()]
    return in_order(held.scatter_(1, targets, origins[:, old:]), scores), writes


def write(segment: Segment, vectors: tuple[Tensor, Tensor], targets: Tensor) -> None:
    for stored, given in zip((segment.keys, segment.values), vectors, strict=True):
        if merged := given.shape[1] - targets.shape[1]:
            stored[:, :merged], given = given[:, :merged], given[:, merged:]
        stored.scatter_(1, targets.expand_as(given), given)
