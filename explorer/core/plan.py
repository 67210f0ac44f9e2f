"""The plan of one stream's pass: who sees whom and at what position, before any layer runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.core import shift
from explorer.core.cache.cache import Cache
from explorer.core.cache.columns import Arrivals, Columns
from explorer.core.cache.schedule import tokens_to_cut, voters_in
from explorer.core.cache.spec import HeadRule
from explorer.core.cache.store import Store
from explorer.core.cache.user_code import check_sees
from explorer.core.model.anatomy import Layer
from explorer.core.model.rotary import Rotation
from explorer.policies.base import Knock


class Needs(NamedTuple):
    """What is wanted of a pass."""

    attended: slice  # the tokens whose attention is kept, with a start and a stop
    logits: int  # how many of the last tokens' logits
    fused: bool = False  # the attention weights of the other tokens are never worked out
    recorded: bool = False  # the report holds what a trace keeps; that needs all logits


class Past(NamedTuple):
    """What a pass is told of its stream."""

    cache: Cache
    tokens: Sequence[int]
    logits: Tensor  # those that predicted the pass's first token; empty before a stream's first


class LayerPlan(NamedTuple):
    """One layer's part of a plan."""

    index: int  # type: ignore[assignment]  # in `Anatomy.layers`
    layer: Layer
    store: Store
    place: int  # that of the store in its table
    columns: Columns
    shift: shift.Shift | None
    rules: list[HeadRule]  # by key-value head

    def own(self, by_row: Tensor) -> Tensor:
        """Return this layer's heads of a tensor by row of the table, or its one row for all."""
        return self.columns.of_layer(by_row, self.place)


class Plan:
    def __init__(self, past: Past, arrivals: Arrivals, needs: Needs) -> None:
        self.past = past
        self.arrivals = arrivals
        self.needs = needs
        self.cache = cache = past.cache
        self.spec = spec = cache.spec
        self.anatomy = spec.anatomy
        self._rotations: dict[tuple[object, ...], Rotation] = {}

        device = self.anatomy.layers[0].device
        if spec.has_users_sees:
            first = int(arrivals.first)
            for policy in spec.policy.parts:
                check_sees(policy, first, first + arrivals.span, device)
        self.columns = [Columns(table, arrivals) for table in cache.tables]
        self.shifts = [shift.shift_of(columns) for columns in self.columns]
        self.layers = [self._layer_plan(index) for index in range(len(cache.homes))]

        # A tree is only tried out, and a single token is never one after which a layer is cut.
        self.is_chain = arrivals.tree is None and not arrivals.single
        self.tokens_to_cut = tokens_to_cut(cache, arrivals.first) if self.is_chain else {}

        self.stored_at = spec.numbering.stored_at(arrivals.index_on(device)) - cache.start
        self.told_positions = self.anatomy.told_positions(self.stored_at, self._query_ids(device))

    def _layer_plan(self, index: int) -> LayerPlan:
        home = self.cache.homes[index]
        columns = self.columns[home.table]
        return LayerPlan(
            index=index,
            layer=self.anatomy.layers[index],
            store=self.cache.store_of(index),
            place=home.place,
            columns=columns,
            shift=self.shifts[home.table],
            rules=self.spec.heads[index],
        )

    def _query_ids(self, device: torch.device) -> Tensor:
        """Return [tokens]: the ids of the queries in the fullest table."""
        fullest = np.argmax([columns.table.held.max() for columns in self.columns])
        moved = self.shifts[fullest]
        return self.stored_at if moved is None else moved.query_ids[0].to(device)

    def rotation(self, layer: Layer, ids: Tensor) -> Rotation:
        """Return a layer's rotation to `ids`, a tensor of this plan. Layers that can, share it."""
        name = layer.rotary, layer.device, id(ids)
        if name not in self._rotations:
            self._rotations[name] = layer.rotary.rotation(ids.to(layer.device))
        return self._rotations[name]

    def knocks(self, layer: Layer) -> list[Knock]:
        """Return the knock-outs that may change a layer in this pass."""
        first = self.arrivals.first
        knocks = self.spec.knocks_in(first, first + self.arrivals.span)
        return [knock for knock in knocks if knock.layers is None or layer.number in knock.layers]

    def voters(self, layer: int) -> int:
        """Return how many of the pass's last tokens may have a say in the layer's next cut."""
        return voters_in(self.spec, layer, self.tokens_to_cut.get(layer), len(self.arrivals))

    def tokens_at(self, origins: Tensor) -> Tensor:
        """Return the token ids of some stream indices, up to the end of the pass."""
        past = self.past.tokens
        index = origins.numpy(force=True).clip(min=0)
        earlier = np.asarray(past)[index.clip(max=len(past) - 1)] if past else index
        new = self.arrivals.tokens.numpy(force=True)[(index - len(past)).clip(min=0)]
        return origins.new_tensor(np.where(index < len(past), earlier, new))
