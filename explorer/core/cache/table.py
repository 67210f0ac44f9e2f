"""Which token each place of a cache holds.

A *place* is a row of the stored keys and values. A new token takes the place of an evicted one and
nothing else moves, so places are in no order. (A *slot* is a key's rank, oldest first.)
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.core.cache.calling import call_policy
from explorer.core.model.anatomy import Layer
from explorer.policies import Policy
from explorer.record.info import EMPTY


def block(places: int) -> int:
    """How many places are allocated at a time: a cache has eight sizes for each doubling."""
    return max(64, 2 ** (places - 1).bit_length() // 16)


@dataclass(eq=False)
class Table:
    """Heads that always hold the same tokens share one table, across layers too.

    A shared table has one row, and any other has one for each key-value head.
    All rows hold equally many tokens.
    """

    rule: Policy  # its `sees` says which keys expire
    native_window: int | None  # as in `Layer`
    chunked: bool
    start: int  # the stream index that has position 0
    limit: int | None  # the most tokens that a row is expected to hold
    origins: Tensor  # [rows, places]
    scores: Tensor | None = None  # like `origins`, under a policy that scores at every step
    held: int = 0

    @classmethod
    def empty(
        cls, rule: Policy, layer: Layer, start: int, limit: int | None, rows: int = 1
    ) -> "Table":
        limits = (limit, layer.native_window and layer.native_window - 1)
        least = min((each for each in limits if each is not None), default=None)
        origins = torch.full((rows, 0), EMPTY, device=layer.device)
        return cls(rule, layer.native_window, layer.chunked, start, least, origins)

    @property
    def places(self) -> int:
        return self.origins.shape[1]

    @property
    def expires(self) -> bool:
        """Whether keys leave as they age."""
        return self.native_window is not None or self.rule.evicts_by_position

    @property
    def sliding_window(self) -> int | None:
        return None if self.chunked else self.native_window

    @property
    def emptied_every(self) -> int | None:
        """Scoring evicts a key at a time, so at the end of a chunk the table is emptied instead."""
        return self.native_window if self.chunked and self.scores is not None else None

    def copy(self) -> "Table":
        scores = None if self.scores is None else self.scores.clone()
        return replace(self, origins=self.origins.clone(), scores=scores)

    def places_for(self, tokens: int) -> int:
        """A full table has one place more than its limit, for the next token to arrive in."""
        blocks = tokens + -tokens % block(tokens)
        fits = self.limit is not None and tokens <= self.limit + 1
        return min(blocks, (self.limit or 0) + 1) if fits else blocks

    def growth(self, more: int) -> int:
        """How many more tokens a row is expected to hold once `more` have arrived."""
        return more if self.limit is None else max(0, min(more, self.limit - self.held))

    def most_held(self, length: int) -> int:
        """How many tokens a row is expected to hold at most, in a stream of this length."""
        if self.limit is not None or self.scores is not None or not self.rule.evicts_by_position:
            return length if self.limit is None else min(length, self.limit)
        origins = torch.arange(length, device=self.origins.device)
        queries = origins[-512:, None] + 1  # a rule may hold more just before the end than at it
        return int((self.sees(queries, origins[None]) & (origins < queries)).sum(-1).max())

    def dense_count(self, index: np.ndarray) -> np.ndarray:
        """How many tokens a row would hold after each step, if the policy evicted none."""
        if self.native_window and self.chunked:
            return (index + 1) % self.native_window
        return np.minimum(index + 1, self.native_window - 1) if self.native_window else index + 1

    def sees(self, index: Tensor, origins: Tensor) -> Tensor:
        seen = self.ask(self.rule.sees, index, origins)
        if not self.native_window:
            return seen
        span: int | Tensor = self.native_window
        if self.chunked:
            span = (self.ask(self.rule.position_ids, index, index) - self.start) % span + 1
        return seen & (self.ask(self.rule.distances, index, origins) < span)

    def ask(self, method: Callable[..., Any], *indices: Tensor) -> Tensor:
        """Call one of the rule's methods on copies of stream indices, which it may change."""

        def answer() -> Tensor:
            given = method(*(each.clone() for each in indices))
            return torch.as_tensor(given, device=indices[0].device)

        return call_policy(lambda: f"{self.rule.label}: {method.__name__}", answer)


class Move(NamedTuple):
    """Puts tokens of a pass into places."""

    places: Tensor  # [rows, moves, 1]
    tokens: Tensor  # like `places`
    enters: Tensor | None  # like `places`, bool: where false, the place stays as it is

    def write(self, stored: Tensor, new: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What to scatter along the places of `stored` [rows, places, width], and where."""
        shape = (stored.shape[0], -1, stored.shape[-1])
        places, new = self.places.expand(shape), new.gather(1, self.tokens.expand(shape))
        if self.enters is not None:
            new = new.where(self.enters, stored.gather(1, places))
        return stored, places, new
