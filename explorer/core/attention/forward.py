"""The outcome of one forward pass, before any of it has entered the cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.core.attention.plan import Plan
from explorer.core.attention.weights import LayerResult
from explorer.core.cache.cache import Cache
from explorer.core.cache.columns import Arrivals, Columns
from explorer.core.cache.table import Table
from explorer.core.model.carrier import Carrier
from explorer.record.detail import Guesses

# How many tokens each table would hold after each step, and what stores those steps.
Entering = tuple[dict[Table, Sequence[int]], Callable[[], None]]


class Needs(NamedTuple):
    """What is wanted of a pass."""

    recorded: slice  # the tokens whose attention is kept, with a start and a stop
    logits: int  # how many of the last tokens'
    may_fuse: bool


@dataclass
class Pass:
    tokens: list[int]
    parents: list[int] | None  # None for a chain
    plan: Plan
    fused: bool
    state: Carrier | None  # a hybrid's, after the last token
    logits: Tensor  # [tokens, vocabulary], or only the last tokens' if no more were asked for
    states: Tensor  # [tokens, width]: the last hidden states
    results: list[LayerResult]
    guesses: Guesses | None = None  # Lookahead's account of the pass

    @property
    def index(self) -> np.ndarray:
        """[tokens]: the stream index that each token has, if it is accepted."""
        return self.plan.arrivals.index

    def logits_at(self, row: int) -> Tensor:
        return self.logits[row - len(self.tokens)].clone()

    def is_broken(self, row: int) -> bool:
        return bool(self.logits_at(row).isnan().any())

    def failed_layer(self) -> int | None:
        return self.plan.failed_layer()

    def entering(self, cache: Cache, rows: slice) -> Entering:
        columns, new = self.plan.columns, [(each.keys, each.values) for each in self.results]
        if self.parents is not None:  # the cache may have taken others of the tree since
            alone = Arrivals(int(self.index[rows.start]), 1)
            columns = {table: Columns(table, alone) for table in cache.tables}
            new = [(keys[:, rows], values[:, rows]) for keys, values in new]
        held: dict[Table, Sequence[int]] = {key: each.held_after for key, each in columns.items()}
        return held, partial(cache.store, columns, new, self.state)

    def for_prompt(self, first_voter: int) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """What `Prompt.with_chunk` takes."""
        votes = self.index[-1] >= first_voter
        for layer, result in enumerate(self.results):
            yield result.queries, self.origins(layer), self.attention(layer) if votes else None

    def origins(self, layer: int) -> Tensor:
        """[1, columns], for a layer whose heads all hold the same tokens."""
        [segment] = self.plan.cache.layers[layer].segments
        return self.plan.columns[segment.table].origins

    @torch.inference_mode()
    def attention(self, layer: int) -> Tensor:
        """[groups, heads of a group, recorded tokens, columns], for such a layer."""
        [logits] = self.results[layer].logits
        return logits.softmax(-1)[..., : self.origins(layer).shape[1]]
