"""Who sees whom in one pass. A pass's columns are those of a table, and then the new tokens'."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.store import Store, Vectors
from explorer.core.cache.table import Table
from explorer.decoders.base import lineage
from explorer.policies.base import STAND_IN_SINKS
from explorer.record.info import EMPTY

_MASK_ALIGNMENT = 8  # a fused kernel copies a mask whose width is no multiple of this


class Arrivals:
    """The tokens of a pass: a chain from stream index `first`, or a tree if `parents` is given.

    With `index` [1], it is a *single* token, which goes straight into a free column. While a graph
    is captured, `first` is then a tensor too.
    """

    def __init__(
        self,
        first: Any,
        tokens: Tensor,
        parents: list[int] | None = None,
        index: Tensor | None = None,
    ) -> None:
        self.first = first
        self.tokens = tokens
        self.single = index is not None
        self.tree = None if parents is None else lineage(parents)
        # How far each token lies after the first, and how many stream indices they cover.
        self.depths = np.arange(len(tokens)) if self.tree is None else self.tree.sum(1) - 1
        self.span = int(self.depths.max()) + 1
        self._index = torch.from_numpy(first + self.depths) if index is None else index
        self._copies: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self.depths)

    def index_on(self, device: torch.device) -> Tensor:
        """[tokens]: their stream indices."""
        if device not in self._copies:
            self._copies[device] = self._index.to(device)
        return self._copies[device]


class Columns:
    """One table in one pass, which leaves the table as it is. Tensors are [rows, columns].

    How long a key lasts is given by its `until`: the tokens of the pass whose depth is below that
    see it, once it has arrived. So it is 0 in a free column, and `span` + 1 for a key that outlasts
    the pass. `expiry` is the `until` that age alone gives; a score can only shorten it.
    """

    def __init__(self, table: Table, arrivals: Arrivals) -> None:
        self.table = table
        self.retention = table.retention
        self.arrivals = arrivals
        self.table_width = table.width  # as the pass begins; any further columns are new tokens'
        self.alike = table.alike
        self.index = arrivals.index_on(table.origins.device)
        self.previous = table.scores  # each key's score before the pass

        new = self.index.expand(len(table.held), -1)
        if arrivals.single:
            self.free = table.origins.argmin(1, keepdim=True)  # the first that is EMPTY
            self.origins = table.origins.scatter(1, self.free, new)
        else:
            self.origins = torch.cat([table.origins, new], 1)
            if table.scores is not None:
                self.previous = pad(table.scores, (0, len(arrivals)))
        self.expiry = self._expiry()
        self._masks: dict[Any, Tensor] = {}

    def _expiry(self) -> Tensor:
        origins = self.distinct(self.origins)
        span = self.arrivals.span
        if self.retention.expires:
            steps = torch.arange(1, span + 1, device=origins.device)
            later = (self.index[0] + steps)[:, None]
            keys = origins[:, None]
            hidden = (keys < later) & ~self.retention.sees(later, keys)
            lasting = (hidden.cumsum(1) == 0).sum(1)  # what has gone never comes back
            expiry = torch.where(origins == EMPTY, 0, lasting + 1)
        else:
            expiry = torch.where(origins == EMPTY, 0, span + 1)
        return expiry.expand_as(self.origins)

    def distinct(self, by_row: Tensor) -> Tensor:
        """Return the first row alone if all hold the same tokens, and else all of them."""
        return by_row[:1] if self.alike else by_row

    def of_layer(self, by_row: Tensor, place: int) -> Tensor:
        """Return the rows of the heads of the table's store `place`."""
        return self.retention.of_layer(by_row, place)

    def visible(self, origins: Tensor, until: Tensor, queries: slice) -> Tensor:
        """Return [rows, queries, columns], for some rows of `origins` and their `until`."""
        index = self.index[queries, None]
        lasts = index - self.index[0] < until[:, None]
        if self.arrivals.tree is None:
            return lasts & (origins[:, None] <= index)
        follows = torch.from_numpy(self.arrivals.tree[queries]).to(index.device)
        return lasts & pad(follows, (self.table_width, 0), value=True)

    def mask(
        self,
        place: int,
        queries: slice,
        until: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Return [groups or 1, 1, queries, columns], in which -inf hides a key.

        `until` [groups, columns] is given if the layer has evicted by score within the pass.
        """
        name = queries.start, queries.stop, dtype
        if name in self._masks:
            return self._masks[name]
        origins = self.of_layer(self.distinct(self.origins), place)
        is_shared = self.alike and until is None
        if until is None:
            until = self.of_layer(self.distinct(self.expiry), place)
        visible = self.visible(origins, until, queries)[:, None]
        width = visible.shape[-1]
        aligned = (*visible.shape[:3], width + -width % _MASK_ALIGNMENT)
        mask = visible.new_full(aligned, -torch.inf, dtype=dtype)[..., :width]
        mask.masked_fill_(visible, 0)
        if is_shared:
            self._masks[name] = mask
        return mask

    def front(self, tokens: int) -> int:
        """Return how many of the first columns it takes to include the stream's first `tokens`."""
        are_arriving = not self.arrivals.single and self.arrivals.first < tokens
        return tokens + self.table_width if are_arriving else tokens

    @cached_property
    def is_sink(self) -> Tensor:
        """[rows or 1, the first few columns]: the tokens on which sink mass is measured."""
        sinks = self.retention.spec.sinks or STAND_IN_SINKS
        origins = self.distinct(self.origins)[:, : self.front(sinks)]
        return (origins < sinks) & (origins != EMPTY)

    @cached_property
    def is_pinned(self) -> Tensor:
        return self.retention.spec.pins.has(self.origins)

    @cached_property
    def arrives(self) -> Tensor:
        """The number in the pass of each key's token. It is negative for the cache's keys."""
        return self.origins - self.index[0]

    @cached_property
    def opens(self) -> Tensor:
        """The first token of the pass after which each key is no longer among the protected."""
        pins = self.retention.spec.pins
        protected = self.retention.protected[:, None]
        if not pins:
            return self.arrives + protected
        # Pinned tokens do not count among the newest, so the others are numbered without them.
        number = self.origins - pins.below(self.origins)
        newest_number = self.index - pins.below(self.index + 1)
        return torch.searchsorted(newest_number, number + protected)

    def vectors(self, store: Store, new: Vectors) -> Vectors:
        """Return a layer's keys and values by column, as stored, given the pass's `new` ones."""
        old = store.by_column(self.table_width)
        if self.arrivals.single:
            return old
        return Vectors(torch.cat([old.keys, new.keys], 1), torch.cat([old.values, new.values], 1))
