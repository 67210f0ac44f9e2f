"""Which token each place of a cache holds, and the keys and values that lie there.

A *place* is a row of the stored keys and values. A new token takes the place of an evicted one and
nothing else moves, so places are in no order.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.asking import sees
from explorer.core.cache.storage import Storage
from explorer.core.model.anatomy import Layer
from explorer.policies.base import ENDLESS, Allowance, Rules


def block(places: int) -> int:
    """How many places are allocated at a time: a cache has eight sizes for each doubling."""
    return max(64, 2 ** (places - 1).bit_length() // 16)


@dataclass(eq=False)
class Segment:
    """Key-value heads of one layer, stored as one rectangle."""

    layer: Layer
    readers: tuple[int, ...]  # the layer's row, then those of the layers that borrow its keys
    groups: tuple[int, ...]
    storages: tuple[Storage, Storage]
    keys: Tensor  # [groups, places, width], rotated, as stored
    values: Tensor  # [groups, places, width], as stored
    picks: Tensor | None  # `groups` on the device; None if they are all of the layer's
    slopes: Tensor | None  # [groups, heads of a group, 1, 1], under ALiBi

    @property
    def head_bytes(self) -> int:
        """What one token takes in one of these heads."""
        return (self.keys.shape[2] + self.values.shape[2]) * self.keys.itemsize

    def own(self, by_group: Tensor) -> Tensor:
        """These heads' part of a tensor whose first axis is the layer's groups."""
        return by_group if self.picks is None else by_group[self.picks]

    def stored(self, places: int) -> tuple[Tensor, Tensor]:
        if self.keys.shape[1] == places:
            return self.keys, self.values
        return self.keys[:, :places], self.values[:, :places]  # memory ran out while they grew

    def grow(self, places: int) -> None:
        if (more := places - self.keys.shape[1]) > 0:
            self.keys, self.values = (pad(t, (0, 0, 0, more)) for t in (self.keys, self.values))

    def part(self, heads: list[int], places: Tensor | None = None) -> "Segment":
        """A copy of some of these heads, with only the `places` [heads, places] if given."""
        chosen = torch.tensor(heads, device=self.keys.device)
        groups = tuple(self.groups[at] for at in heads)
        where = chosen if places is None else (chosen[:, None], places)
        return replace(
            self,
            groups=groups,
            keys=self.keys[where],
            values=self.values[where],
            picks=None if len(groups) == self.layer.groups else chosen.new_tensor(groups),
            slopes=None if self.slopes is None else self.slopes[chosen],
        )


class Contents(NamedTuple):
    """A table's columns, each [rows, places]."""

    origins: Tensor  # stream indices; EMPTY in a free place
    order: Tensor  # the free places, then the others from the oldest token to the newest
    scores: Tensor | None  # the last that each key got, if it will be scored again


@dataclass(eq=False)
class Table:
    """Says what segments of one size hold, so that the bookkeeping of all layers is done at once.

    Under a policy that scores keys it has a row for each head. Otherwise all share one row.
    Once it holds a token, every row has a free place for the next.
    """

    rules: Rules
    window: int | None  # the model's own, as in `Layer`
    start: int  # the stream index that has position 0
    allowance: Allowance | None  # under a policy that scores again and again
    limit: int | None  # the most tokens that a row is expected to hold, beside the pinned ones
    segments: list[Segment]
    contents: Contents
    held: np.ndarray  # [rows]
    alike: bool  # all rows hold the same tokens in the same places

    @property
    def places(self) -> int:
        return self.contents.origins.shape[1]

    @property
    def chunked(self) -> bool:
        return bool(self.window) and self.segments[0].layer.chunked

    @property
    def expires(self) -> bool:
        """Whether keys leave as they age."""
        return self.window is not None or self.rules.evicts_by_position

    @cached_property
    def rows(self) -> dict[Segment, slice]:
        if self.rules.scorer is None:
            return dict.fromkeys(self.segments, slice(0, 1))
        ends = accumulate(len(each.groups) for each in self.segments)
        pairs = zip(self.segments, ends, strict=True)
        return {each: slice(end - len(each.groups), end) for each, end in pairs}

    @cached_property
    def readers(self) -> list[tuple[int, Segment]]:
        """The rows of the layers that attend to each segment. Those that borrow it come last."""
        owners = [(each.readers[0], each) for each in self.segments]
        return owners + [(row, each) for each in self.segments for row in each.readers[1:]]

    @cached_property
    def head_rows(self) -> np.ndarray:
        """The table's row for each key-value head of `readers`."""
        every = np.arange(len(self.held))
        return np.concatenate(
            [np.resize(every[self.rows[x]], len(x.groups)) for _, x in self.readers]
        )

    @cached_property
    def head_places(self) -> np.ndarray:
        """Where each key-value head of `readers` lies in [layers, groups], flattened."""
        return np.array([row * x.layer.groups + g for row, x in self.readers for g in x.groups])

    @cached_property
    def row_bytes(self) -> np.ndarray:
        """[rows]: what a token takes in each."""
        by_head = [each.head_bytes for each in self.segments for _ in each.groups]
        return np.bincount(self.head_rows[: len(by_head)], by_head).astype(int)

    def by_head(self, by_row: Tensor) -> Tensor:
        """A tensor with the table's rows, as one with the heads of `readers`."""
        if len(by_row) == 1:
            return by_row.expand(len(self.head_rows), *by_row.shape[1:])
        borrowed = [by_row[self.rows[each]] for _, each in self.readers[len(self.segments) :]]
        return torch.cat([by_row, *borrowed]) if borrowed else by_row

    def most(self, length: int = ENDLESS) -> int | None:
        """`limit`, with the pinned tokens of a stream of this length."""
        if self.limit is None or not self.rules.pins:
            return self.limit
        return min(self.limit + self.rules.extra_pins(length), (self.window or ENDLESS) - 1)

    def pinned(self, length: int) -> int:
        """How many pinned tokens each row holds after so many, under a policy that scores keys."""
        if not self.rules.pins:
            return 0
        reach = int(self.dense_count(np.array(length - 1))) if self.window else length
        return self.rules.pins.between(length - reach, length)

    def places_for(self, tokens: int) -> int:
        """How many places a row needs to hold so many tokens, and one more."""
        blocks, most = tokens + 1 + -(tokens + 1) % block(tokens + 1), self.most()
        return min(blocks, most + 1) if most is not None and tokens <= most else blocks

    def growth(self, more: int) -> int:
        """How many more tokens a row is expected to hold once `more` have arrived."""
        most = self.most()
        return more if most is None else max(0, min(more, most - self.held.max()))

    def most_held(self, length: int) -> int:
        """How many tokens a row is expected to hold at most, in a stream of this length."""
        if (most := self.most(length)) is not None or not self.rules.evicts_by_position:
            return length if most is None else min(length, most)
        origins = torch.arange(length, device=self.contents.origins.device)
        queries = origins[-512:, None] + 1  # a rule may hold more just before the end than at it
        return int((self.sees(queries, origins[None]) & (origins < queries)).sum(-1).max())

    def dense_count(self, index: np.ndarray) -> np.ndarray:
        """How many tokens a row would hold after each step, if the policy evicted none."""
        if not (window := self.segments[0].layer.native_window):
            return index + 1
        chunked = self.segments[0].layer.chunked
        return (index + 1) % window if chunked else np.minimum(index + 1, window - 1)

    def sees(self, index: Tensor, origins: Tensor) -> Tensor:
        """Whether both the policy and the model's own window let a query see a key."""
        rules, seen = self.rules, sees(self.rules, index, origins)
        if not self.window:
            return seen
        span: int | Tensor = self.window
        if self.chunked:
            own = rules.position_ids(index, index) if rules.reuses_positions else index
            span = (own - self.start) % span + 1
        return seen & (rules.distances(index, origins) < span)

    def become(self, later: Contents) -> bool:
        """False if the tensors had to be replaced, so that a graph would miss their addresses."""
        both = zip(self.contents, later, strict=True)
        pairs = [(now, then) for now, then in both if now is not None and then is not None]
        if in_place := all((now.shape, now.dtype) == (x.shape, x.dtype) for now, x in pairs):
            for now, then in pairs:
                now.copy_(then)
        else:
            self.contents = later
        return in_place

    def copy(self, rules: Rules) -> "Table":
        segments = [replace(x, keys=x.keys.clone(), values=x.values.clone()) for x in self.segments]
        origins, order, scores = self.contents
        copies = Contents(
            origins.clone(), order.clone(), None if scores is None else scores.clone()
        )
        return replace(self, rules=rules, segments=segments, contents=copies)


def repacked(table: Table) -> list[Table]:
    """Tables with the same keys, in which no head has more places than it needs."""
    origins, order, scores = table.contents
    needed = np.array([table.places_for(count) for count in table.held.tolist()])
    # The tokens move to the front, oldest first, and the free places follow.
    held = order.new_tensor(table.held)[:, None]
    moved = order.gather(1, (torch.arange(table.places, device=order.device) - held) % table.places)
    tables = []
    for size in np.unique(needed).tolist():
        chosen, segments = needed == size, []
        for segment, rows in table.rows.items():
            if heads := np.flatnonzero(np.resize(chosen[rows], len(segment.groups))).tolist():
                places = moved[rows, :size].expand(len(segment.groups), -1)
                segments.append(segment.part(heads, places[heads]))
        own = order.new_tensor(np.flatnonzero(chosen))
        where = own[:, None], moved[own, :size]
        contents = in_order(origins[where], None if scores is None else scores[where])
        tables.append(replace(table, segments=segments, contents=contents, held=table.held[chosen]))
    return tables


def in_order(origins: Tensor, scores: Tensor | None) -> Contents:
    return Contents(origins, origins.argsort(stable=True), scores)
