"""Which token lies in each column of the cache, for all layers of one kind at once.

A new token takes the first free column, so columns are in no order. Only `trim` moves tokens.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.retention import Retention
from explorer.core.cache.store import PAGE, Store, Vectors
from explorer.policies.base import ENDLESS
from explorer.record.info import EMPTY


@dataclass(eq=False)
class Table:
    """Once it holds a token, every row has a free column for the next."""

    retention: Retention
    stores: list[Store]  # of `retention.layers`
    origins: Tensor  # [rows, columns]: stream indices; EMPTY in a free column
    scores: Tensor | None  # like `origins`: each key's last, if it will be scored again
    held: np.ndarray  # [rows]: how many tokens
    allocated: np.ndarray  # [rows]: how many of the columns have memory behind them
    alike: bool  # all rows hold the same tokens in the same columns

    @property
    def width(self) -> int:
        return self.origins.shape[1]

    @cached_property
    def readers(self) -> list[tuple[int, int]]:
        """Each layer that attends here, with its store's place. Layers that borrow come last."""
        places = list(enumerate(self.stores))
        owners = [(store.owner, place) for place, store in places]
        return owners + [(layer, place) for place, store in places for layer in store.readers[1:]]

    @cached_property
    def row_bytes(self) -> np.ndarray:
        """[rows]: what a token takes in all the heads of each."""
        head_rows = self.retention.head_rows
        by_head = np.repeat([store.head_bytes for store in self.stores], head_rows.shape[1])
        return np.bincount(head_rows.ravel(), by_head).astype(int)

    @property
    def is_ready(self) -> bool:
        """False while it is empty, or if memory ran out while its stores grew."""
        return self.width > 0 and self.stores[0].width == self.width

    def holds_all(self, length: int) -> bool:
        """Whether it has evicted none of `length` tokens, which then lie in order."""
        return self.held.min() == length - self.retention.start

    def growth(self, more: int) -> np.ndarray:
        """[rows]: how many more tokens each is expected to hold once `more` have arrived."""
        return (self.retention.most() - self.held).clip(0, more)

    def lacks_room(self, held: np.ndarray) -> bool:
        """Whether it must grow before its rows can hold so many tokens."""
        return bool((held >= self.allocated).any()) or not self.is_ready

    def grow(self, held: np.ndarray) -> None:
        allocated = _evened(np.maximum(self.allocated, self._columns_for(held)))
        width = int(allocated.max())
        for place, store in enumerate(self.stores):  # one at a time, so that none is there twice
            own = allocated[self.retention.head_rows[place]]
            grown = store.holding(store.by_column(self.width), own, width)
            store.vectors = grown.vectors
            store.pages = grown.pages
        more = (0, width - self.width)
        scores = None if self.scores is None else pad(self.scores, more)
        self.origins = pad(self.origins, more, value=EMPTY)
        self.scores = scores
        self.allocated = allocated

    def trim(self, fully: bool) -> bool:
        """Give back free columns: all that can go, or else only once there are many.

        Return whether anything changed.
        """
        spare = self.allocated - self.held
        ceiling = self.retention.ceiling
        will_fill = (ceiling < ENDLESS) & (self.allocated <= ceiling + PAGE)
        most_spare = _blocks(self.allocated) * (1 if self.retention.competes else 2)
        if not (fully or ((spare > most_spare) & ~will_fill).any()):
            return False
        allocated = _evened(np.minimum(self.allocated, self._columns_for(self.held)))
        if (allocated >= self.allocated).all():
            return False
        self._repack(allocated)
        return True

    def copy(self, retention: Retention) -> "Table":
        return replace(
            self,
            retention=retention,
            stores=[store.copy() for store in self.stores],
            origins=self.origins.clone(),
            scores=None if self.scores is None else self.scores.clone(),
        )

    def _columns_for(self, held: np.ndarray) -> np.ndarray:
        """Return by row the columns to allocate for so many tokens, the next, and some to come."""
        needed = held + 1
        blocks = _blocks(needed)
        if self.retention.competes:  # a head's share drifts slowly, up or down
            needed = needed + PAGE
        elif held.min() < held.max():  # in whole blocks, some row would fill up at every step
            needed = needed + blocks - PAGE
        else:
            needed = needed + -needed % blocks
        ceiling = self.retention.ceiling
        return np.where(held <= ceiling, np.minimum(needed, ceiling + 1), needed)

    def _repack(self, allocated: np.ndarray) -> None:
        """Move each row's tokens to its first columns, oldest first. It all happens, or nothing."""
        width = int(allocated.max())
        free_last = self.origins.where(self.origins != EMPTY, torch.iinfo(torch.int64).max)
        order = free_last.argsort(stable=True)[:, :width]
        stores = []
        for place, store in enumerate(self.stores):
            own_order = self.retention.of_layer(order, place)[:, :, None]
            moved = (each.take_along_dim(own_order, 1) for each in store.by_column(self.width))
            own = allocated[self.retention.head_rows[place]]
            stores.append(store.holding(Vectors(*moved), own, width))
        more = (0, width - order.shape[1])
        origins = pad(self.origins.gather(1, order), more, value=EMPTY)
        scores = None if self.scores is None else pad(self.scores.gather(1, order), more)

        self.stores = stores
        self.origins = origins
        self.scores = scores
        self.allocated = allocated


def _blocks(columns: np.ndarray) -> np.ndarray:
    """Return how many columns are allocated at a time, which makes eight sizes a doubling."""
    bit_lengths = np.frexp(columns - 1)[1].astype(int)
    return np.maximum(64, 2**bit_lengths // 16)


def _evened(columns: np.ndarray) -> np.ndarray:
    """Return the same for all rows if that costs no page, and else whole pages for each."""
    in_pages = columns + -columns % PAGE
    if in_pages.min() == in_pages.max():
        return np.full_like(columns, columns.max())
    return in_pages
