"""Shifted positions: how a query comes to see a key at another id than the key was stored with.

A key is rotated once, as it enters the cache, and a logit depends only on the distance between its
query's rotation and its key's. Under Sink, the window slides as a whole, so distances inside it are
those of stream indices, and nothing needs doing. Only the *anchors* behind it, the sinks and any
pinned tokens, have come closer. They get a second logit, from the query rotated to its shifted id.
Under `Shifted` and a user's own ids, every key is treated as an anchor.
"""

from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from explorer.core.cache import user_code
from explorer.core.cache.cache import Cache
from explorer.core.cache.columns import Columns
from explorer.policies.base import ENDLESS
from explorer.policies.numbering import Numbering, SinkNumbering


class Shift(NamedTuple):
    """The second logits of one table in one pass. The first axis is its rows, or 1 for all."""

    query_ids: Tensor  # [rows, queries]
    is_anchor: Tensor  # [rows, queries or 1, the first few columns]: where the second logit counts
    # [rows, those columns]: each key's id less its stream index, by which a copy of it is rotated.
    # It is None if the anchors are seen at the ids at which they are stored.
    key_offsets: Tensor | None


def shift_of(columns: Columns) -> Shift | None:
    """Return a table's shift in a pass, or None if every query sees every key as it is stored."""
    numbering = columns.retention.spec.numbering
    arrivals = columns.arrivals
    origins = columns.distinct(columns.origins)
    if numbering.moves_keys:
        if numbering.is_bounded and columns.table.holds_all(arrivals.first):
            return None
        ids = _moved_ids(columns)
        everywhere = torch.ones_like(ids, dtype=torch.bool)[:, None]
        return Shift(ids[:, columns.table_width :], everywhere, ids - origins)

    if not has_anchors(numbering):
        return None
    if not arrivals.single and arrivals.first + arrivals.span <= _first_shifted(numbering):
        return None
    key_offsets = None
    if numbering.leading is None:  # tokens have been evicted from between the anchors
        key_offsets = -numbering.evicted_before(origins + numbering.window, origins)
    elif not arrivals.single:
        origins = origins[:, : columns.front(numbering.leading)]
    index = columns.index
    is_behind_window = origins[:, None] < index[:, None] - numbering.window
    return Shift(numbering.ids(index, index)[None], is_behind_window, key_offsets)


def seen_ids(columns: Columns, shift: Shift | None) -> Tensor:
    """Return [rows or 1, queries or 1, columns]: the id at which each query sees each key."""
    origins = columns.distinct(columns.origins)
    numbering = columns.retention.spec.numbering
    if not numbering.moves_keys:
        return numbering.ids(columns.index[:, None], origins[:, None])
    if shift is None or shift.key_offsets is None:
        return origins[:, None]
    return (origins + shift.key_offsets)[:, None]


def has_anchors(numbering: Numbering) -> TypeGuard[SinkNumbering]:
    """Whether a window slides towards some keys. A single token then always has a shift."""
    if not isinstance(numbering, SinkNumbering) or numbering.is_stale:
        return False
    return bool(numbering.sinks or numbering.pins)


def offsets_keys(numbering: Numbering) -> bool:
    """Whether a shift may have `key_offsets`."""
    return numbering.moves_keys or (has_anchors(numbering) and numbering.leading is None)


def unshifted_tokens(cache: Cache, length: int) -> int:
    """Return how long a pass after `length` tokens can be, and have no shift."""
    numbering = cache.spec.numbering
    if has_anchors(numbering):
        return max(0, _first_shifted(numbering) - length)
    if not numbering.moves_keys:
        return ENDLESS
    is_in_order = numbering.is_bounded and all(table.holds_all(length) for table in cache.tables)
    return ENDLESS if is_in_order else 0


def _first_shifted(numbering: SinkNumbering) -> int:
    """Return the stream index of the first query that has lost a token."""
    return numbering.sinks + numbering.window + 1


def _moved_ids(columns: Columns) -> Tensor:
    """Return [rows or 1, columns] of ids. They hold for the whole pass, which an eviction ends."""
    spec = columns.retention.spec
    origins = columns.distinct(columns.origins)
    most_keys = int(columns.table.held.max()) + len(columns.arrivals)
    oldest_first = origins.argsort(stable=True)[:, -most_keys:]
    listed = origins.gather(1, oldest_first)
    ids = user_code.position_ids(spec.policy, spec.numbering, columns.index[-1:], listed)
    return torch.zeros_like(origins).scatter_(1, oldest_first, ids)
