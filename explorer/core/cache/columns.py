"""Who sees whom in one pass. A table's *columns* are its places, then the tokens of the pass."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.table import Move, Table
from explorer.decoders.base import lineage
from explorer.record.info import EMPTY


class Arrivals:
    """The tokens of a pass: a chain from stream index `first`, or a tree if `parents` is given."""

    def __init__(self, first: int, count: int, parents: list[int] | None = None) -> None:
        self.is_chain = parents is None
        self._tree = None if parents is None else lineage(parents)
        self.depths = np.arange(count) if self._tree is None else self._tree.sum(1) - 1
        self.index = first + self.depths
        self._copies: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self.index)

    def index_on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = torch.from_numpy(self.index).to(device)
        return self._copies[device]

    def follows(self, rows: slice, device: torch.device) -> Tensor:
        """[rows, tokens]: true where the column is the row itself or comes before it."""
        if self._tree is None:
            return self.index_on(device) <= self.index_on(device)[rows, None]
        return torch.from_numpy(self._tree[rows]).to(device)


class Listing(NamedTuple):
    """The keys that some queries see: [rows, queries, keys], oldest first and after any padding."""

    columns: Tensor  # 0 pads
    origins: Tensor  # EMPTY pads
    counts: list[int]  # per query
    scores: Tensor | None = None
    stays: Tensor | None = None


class Columns:
    """One table in one pass. It changes nothing, and outlives changes to the table."""

    def __init__(self, table: Table, arrivals: Arrivals) -> None:
        self.table, self.arrivals = table, arrivals
        self.places, self.held = table.places, table.held
        self.index = arrivals.index_on(table.origins.device)
        new = self.index.expand(len(table.origins), -1)
        self.origins = torch.cat([table.origins, new], 1)  # [rows, columns]

    @cached_property
    def filled(self) -> Tensor:
        return self.origins != EMPTY

    @cached_property
    def by_age(self) -> Tensor:
        """[rows, held + tokens]: the columns that hold a token, oldest first."""
        return self.origins.argsort()[:, self.places - self.held :]

    def visible(self, queries: slice) -> Tensor:
        """[rows, queries, columns]"""
        if self.table.expires:
            lasting = self._lasting[:, self.index[queries] - self.index[0]]
        else:
            lasting = self.filled[:, None]
        follows = self.arrivals.follows(queries, self.index.device)
        return lasting & pad(follows, (self.places, 0), value=True)

    @cached_property
    def _lasting(self) -> Tensor:
        """[rows, depths + 1, columns]: whether a key has not expired for a query at each depth."""
        depths = torch.arange(int(self.arrivals.depths.max()) + 2, device=self.index.device)
        index, origins = (self.index[0] + depths)[:, None], self.origins[:, None]
        unseen = (origins < index) & ~self.table.sees(index, origins).bool()
        return (unseen.cumsum(1) == 0) & self.filled[:, None]  # what has gone never comes back

    def listing(self, queries: slice) -> Listing:
        visible = self.visible(queries)
        by_age = self.by_age[:, None].expand(-1, visible.shape[1], -1)
        seen = visible.gather(2, by_age)
        ranks = seen.cumsum(-1)
        counts = ranks[0, :, -1].tolist()
        # Each seen key moves to its slot, counted from 1; the unseen ones pile up at 0.
        slots = (ranks + max(counts) - ranks[..., -1:]) * seen
        columns = by_age.new_full((*seen.shape[:2], max(counts) + 1), EMPTY)
        return self._listed(columns.scatter_(2, slots, by_age)[..., 1:], counts)

    def _listed(self, columns: Tensor, counts: list[int]) -> Listing:
        """`columns` is padded with EMPTY."""
        if min(counts) == max(counts):
            origins = self.origins[:, None].expand(-1, len(counts), -1)
            return Listing(columns, origins.gather(2, columns), counts)
        real, columns = columns != EMPTY, columns.clamp(min=0)
        origins = self.origins[:, None].take_along_dim(columns, 2)
        return Listing(columns, origins.where(real, EMPTY), counts)

    # The rest says what the table holds once a whole chain has been accepted.

    @cached_property
    def keep(self) -> Tensor:
        """[rows, columns]"""
        return self._lasting[:, -1] if self.table.expires else self.filled

    @cached_property
    def held_after(self) -> list[int]:
        """How many tokens a row holds after each step."""
        if not self.table.expires:
            return list(range(self.held + 1, self.held + 1 + len(self.arrivals)))
        arrived = self.origins[0] <= self.index[:, None]
        return (self._lasting[0, 1:] & arrived).sum(-1).tolist()

    @cached_property
    def scores(self) -> Tensor | None:
        """[rows, columns]"""
        return None

    def changes(self) -> tuple[Move, Tensor, Tensor | None]:
        """The move of the new keys, and the table's new origins and scores. Make room first."""
        added = self.table.places - self.places

        def parted(by_column: Tensor) -> tuple[Tensor, Tensor]:
            old, new = by_column.split_with_sizes([self.places, len(self.arrivals)], 1)
            return pad(old, (0, added)) if added else old, new

        def moved(by_column: Tensor, blank: int) -> Tensor:
            old, new = parted(by_column)
            old, places, entering = move.write(old.where(stays, blank)[..., None], new[..., None])
            return old.scatter_(1, places, entering)[..., 0]

        stays, enters = parted(self.keep)
        move, scores = self._move(stays.byte(), enters), self.scores
        return move, moved(self.origins, EMPTY), None if scores is None else moved(scores, 0)

    def _move(self, stays: Tensor, enters: Tensor) -> Move:
        """Entering tokens take the first free places."""
        entering = enters.sum(1).tolist()
        places = stays.argsort(stable=True)[:, : max(entering), None]
        tokens = (~enters).byte().argsort(stable=True)[:, : max(entering), None]
        even = min(entering) == max(entering)
        return Move(places, tokens, None if even else enters[..., None].gather(1, tokens))
