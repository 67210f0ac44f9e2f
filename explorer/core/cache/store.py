"""The keys and values of one layer.

Seen from outside they are a rectangle of key-value heads by *columns*. Where heads need different
amounts of memory, each owns some *pages* of one pool, and only as many as it needs.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.storage import Storage
from explorer.core.model.anatomy import Layer

PAGE = 16  # columns


class Vectors(NamedTuple):
    """Keys and values of the same tokens. Keys are rotated, and both may be packed."""

    keys: Tensor
    values: Tensor


class Pages(NamedTuple):
    """Which head each page of a pool belongs to."""

    of_head: Tensor  # [groups, columns ÷ PAGE]; past its own pages, a head repeats its last one
    head: Tensor  # [pages]
    number: Tensor  # [pages]: each one's number among its head's
    membership: Tensor  # [groups, pages]: 1 where the head owns the page, in the model's precision

    @classmethod
    def of(cls, allocated: np.ndarray, width: int, like: "Store") -> "Pages":
        """`allocated` [groups] are the columns that each head needs, of `width` in all."""
        counts = -(-allocated // PAGE)
        starts = counts.cumsum() - counts
        head = np.repeat(np.arange(len(counts)), counts)
        number = np.arange(len(head)) - starts[head]
        of_head = starts[:, None] + np.minimum(np.arange(width // PAGE), counts[:, None] - 1)
        membership = np.arange(len(counts))[:, None] == head
        device = like.layer.device
        return cls(
            torch.tensor(of_head, device=device),
            torch.tensor(head, device=device),
            torch.tensor(number, device=device),
            torch.tensor(membership, dtype=like.value_storage.dtype, device=device),
        )


@dataclass(eq=False)
class Store:
    layer: Layer
    readers: tuple[int, ...]  # the layer's index, then those of the layers that borrow its keys
    key_storage: Storage
    value_storage: Storage
    slopes: Tensor | None  # [groups, heads of a group, 1, 1], under ALiBi
    vectors: Vectors  # [groups, columns, stored channels], or [pages, PAGE, stored channels]
    pages: Pages | None = None

    @property
    def owner(self) -> int:
        return self.readers[0]

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.pages.of_head.shape[1] * PAGE if self.pages else self.vectors.keys.shape[1]

    @property
    def head_bytes(self) -> int:
        """What one token takes in one head."""
        return sum(each.shape[2] * each.itemsize for each in self.vectors)

    @property
    def allocated_bytes(self) -> int:
        return sum(each.nbytes for each in self.vectors)

    def pack(self, keys: Tensor, values: Tensor) -> Vectors:
        return Vectors(self.key_storage.pack(keys), self.value_storage.pack(values))

    def unpack(self, stored: Vectors) -> Vectors:
        return Vectors(
            self.key_storage.unpack(stored.keys), self.value_storage.unpack(stored.values)
        )

    def by_column(self, width: int) -> Vectors:
        """Return the first `width` columns, as [groups, columns, …]. Pages are copied."""
        vectors = self.vectors
        if self.pages:
            vectors = Vectors(*(each[self.pages.of_head].flatten(1, 2) for each in vectors))
        return vectors if width == self.width else Vectors(*(each[:, :width] for each in vectors))

    def locate(self, columns: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices into `vectors` of some `columns` [groups, tokens].

        `groups` [groups, 1] counts the heads.
        """
        if self.pages is None:
            return groups, columns
        return self.pages.of_head.gather(1, columns // PAGE), columns % PAGE

    def write(self, columns: Tensor, new: Vectors) -> None:
        """Put `new` [groups, tokens, stored channels] into `columns` [groups, tokens]."""
        groups = torch.arange(self.layer.groups, device=columns.device)[:, None]
        where = self.locate(columns, groups)
        for stored, given in zip(self.vectors, new, strict=True):
            stored.index_put_(where, given)

    def overwrite(self, by_column: Vectors) -> None:
        """Replace everything, in place."""
        for stored, given in zip(self.vectors, by_column, strict=True):
            stored.copy_(_laid_out(given, self.width, self.pages))

    def holding(self, by_column: Vectors, allocated: np.ndarray, width: int) -> "Store":
        """Return a store of `width` columns, whose heads have memory for `allocated` of them."""
        pages = None if (allocated == width).all() else Pages.of(allocated, width, self)
        vectors = Vectors(*(_laid_out(each, width, pages) for each in by_column))
        return replace(self, vectors=vectors, pages=pages)

    def copy(self) -> "Store":
        return replace(self, vectors=Vectors(*(each.clone() for each in self.vectors)))


def _laid_out(by_column: Tensor, width: int, pages: Pages | None) -> Tensor:
    rectangle = pad(by_column, (0, 0, 0, width - by_column.shape[1]))
    if pages is None:
        return rectangle
    return rectangle.unflatten(1, (-1, PAGE))[pages.head, pages.number]
