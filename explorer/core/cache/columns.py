"""Who sees whom in one pass. A table's *columns* are its places, and those of the new tokens."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.asking import position_ids
from explorer.core.cache.table import Segment, Table
from explorer.decoders.base import lineage
from explorer.policies.base import STAND_IN_SINKS
from explorer.record.info import EMPTY


class Arrivals:
    """The tokens of a pass: a chain from stream index `first`, or a tree if `parents` is given.

    With `index` [1], it is a *single* token, which goes straight into a free place. While a graph
    is captured, `first` is then a tensor too.
    """

    def __init__(
        self,
        first: Any,
        tokens: Tensor,
        parents: list[int] | None = None,
        index: Tensor | None = None,
    ) -> None:
        self.first, self.tokens, self.single, self._index = first, tokens, index is not None, index
        self.tree = None if parents is None else lineage(parents)
        self.depths = np.arange(len(tokens)) if self.tree is None else self.tree.sum(1) - 1
        self.span = int(self.depths.max()) + 1  # how many stream indices they cover
        self._copies: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self.depths)

    def index_on(self, device: torch.device) -> Tensor:
        """[tokens]: their stream indices."""
        if device not in self._copies:
            index = (
                torch.from_numpy(self.first + self.depths) if self._index is None else self._index
            )
            self._copies[device] = index.to(device)
        return self._copies[device]


class Columns:
    """One table in one pass, which leaves the table as it is. Tensors are [rows, columns].

    `until` says how long each key lasts: the pass's first `until` depths see it, once it has
    arrived. So it is 0 in a free place, and `span` + 1 for a key that outlasts the pass.
    """

    def __init__(self, table: Table, arrivals: Arrivals) -> None:
        origins, order, scores = table.contents
        self.table, self.arrivals, self.places = table, arrivals, table.places
        self.index = arrivals.index_on(origins.device)
        new = self.index.expand(len(origins), -1)
        if arrivals.single:
            self.origins, self.order = origins.scatter(1, order[:, :1], new), order.roll(-1, 1)
        else:
            columns = torch.arange(len(arrivals), device=new.device) + self.places
            self.origins = torch.cat([origins, new], 1)
            self.order = torch.cat([order, columns.expand_as(new)], 1)
            scores = None if scores is None else pad(scores, (0, len(arrivals)))
        self.previous, self.alike = scores, table.alike
        self.expiry = self.until = self._expiry()
        self.scores: Tensor | None = None  # [rows, the last few tokens, columns], once scored
        self.views: list[Any] = []  # what the scorer was last shown, if it merges
        self._shared: dict[Any, Tensor] = {}

    def _expiry(self) -> Tensor:
        """`until`, as the policy's `sees` and the model's own window have it."""
        origins, span = self.origins[: 1 if self.alike else None], self.arrivals.span
        lasting: Any = span
        if self.table.expires:
            later = (self.index[0] + torch.arange(1, span + 1, device=origins.device))[:, None]
            hidden = (origins[:, None] < later) & ~self.table.sees(later, origins[:, None])
            lasting = (hidden.cumsum(1) == 0).sum(1)  # what has gone never comes back
        return ((origins != EMPTY) * (lasting + 1)).expand_as(self.origins)

    def note_scores(self, rows: slice, living: Tensor, scores: Tensor) -> None:
        """Both are [rows, the last few tokens, keys]. From now on `until` may be written to."""
        if self.scores is None:  # it has a spare column, which takes any padding
            self.until = self.until.clone()
            blank = torch.zeros_like(self.origins) if self.previous is None else self.previous
            self.scores = pad(blank, (0, 1))[:, None].repeat(1, living.shape[1], 1)
        self.scores = self.scores.to(torch.result_type(self.scores, scores))
        self.scores[rows].scatter_(2, living, scores.to(self.scores.dtype))

    def rows_of(self, segment: Segment) -> slice:
        return slice(0, 1) if self.alike else self.table.rows[segment]

    def visible(self, rows: slice, queries: slice) -> Tensor:
        """[rows, queries, columns]"""
        index, tree = self.index[queries, None], self.arrivals.tree
        lasts = index - self.index[0] < self.until[rows, None]
        if tree is None:
            return lasts & (self.origins[rows, None] <= index)
        follows = torch.from_numpy(tree[queries]).to(index.device)
        return lasts & pad(follows, (self.places, 0), value=True)

    def mask(self, segment: Segment, queries: slice, dtype: torch.dtype = torch.float32) -> Tensor:
        """[groups or 1, 1, queries, columns]: -inf hides a key. Layers share it if they can."""
        name = queries.start, queries.stop, dtype
        if (mask := self._shared.get(name)) is None:
            visible = self.visible(self.rows_of(segment), queries)[:, None]
            # With rows that are aligned, a fused kernel need not copy it in every layer.
            width = visible.shape[-1]
            mask = visible.new_full(
                (*visible.shape[:3], width + -width % 8), -torch.inf, dtype=dtype
            )
            mask = mask[..., :width].masked_fill_(visible, 0)
            if self.alike:
                self._shared[name] = mask
        return mask

    @cached_property
    def is_sink(self) -> Tensor:
        """Of the first few columns: tokens take the first free place, so the sinks lie there."""
        sinks, first = self.table.rules.sinks or STAND_IN_SINKS, self.arrivals.first
        is_new = not self.arrivals.single and first < sinks
        origins = self.origins[:, : sinks + self.places * is_new]
        return (origins < sinks) & (origins != EMPTY)

    @cached_property
    def is_pinned(self) -> Tensor:
        return self.table.rules.pins.has(self.origins)

    def standing(self) -> tuple[Tensor, Tensor]:
        """Under Sink's shifted ids: which keys lie behind each query's window, [queries, columns].

        Their ids stand still, and lie below their stream indices by the second, [columns].
        """
        sink: Any = self.table.rules.inner
        origins = self.origins[0]
        is_behind = origins < self.index[:, None] - sink.window
        return is_behind, sink.evicted_before(origins + sink.window, origins)

    @cached_property
    def moved_ids(self) -> Tensor:
        """The position ids, under a policy that moves keys. They hold for the whole pass."""
        order = self.order[:, -int(self.table.held.max()) - len(self.arrivals) :]
        ids = position_ids(self.table.rules, self.index[-1:], self.origins.gather(1, order))
        return torch.zeros_like(self.origins).scatter_(1, order, ids)

    def slope_bias(self, segment: Segment, queries: slice) -> Tensor | None:
        """ALiBi's [groups, heads of a group, queries, columns]."""
        if segment.slopes is None:
            return None
        rows, rules, index = self.rows_of(segment), self.table.rules, self.index[queries, None]
        if rules.moves_keys:
            ids = self.moved_ids[rows, None, None]
            return segment.slopes * (ids - ids[..., self.places :][..., queries].mT)
        ids = rules.position_ids(index, self.origins[rows, None, None])
        return segment.slopes * (ids - rules.position_ids(index, index))

    def vectors(self, segment: Segment, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """A segment's keys and values by column, as stored, given the layer's new ones."""
        old_keys, old_values = segment.stored(self.places)
        if self.arrivals.single:
            return old_keys, old_values
        keys, values = segment.own(keys), segment.own(values)
        return torch.cat([old_keys, keys], 1), torch.cat([old_values, values], 1)
