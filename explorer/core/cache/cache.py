"""The key-value cache of a whole model: one table for each kind of layer."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from explorer.core.cache.edit import Edit, enter, placed
from explorer.core.cache.retention import Retention, own_window
from explorer.core.cache.spec import Spec, Timing
from explorer.core.cache.storage import storages_of
from explorer.core.cache.store import Store, Vectors
from explorer.core.cache.table import Table
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.state_cache import StateCache
from explorer.record.info import EMPTY

SIZES = np.dtype([("cache_tokens", "<i4"), ("cache_bytes", "<i8"), ("evicted", "?")])


class Home(NamedTuple):
    """Where the keys lie that a layer attends to."""

    table: int  # in `Cache.tables`
    place: int  # in that table's `stores`


class Cache:
    def __init__(self, spec: Spec, start: int, state: StateCache | None) -> None:
        """Stream index `start` has position 0. `state` is that of a hybrid's recurrent layers."""
        self.spec = spec
        self.start = start
        self.state = state
        self.recent: dict[int, Any] = {}  # by layer: what a scorer may ask of earlier queries
        # It is replaced whenever a tensor of the cache is, so a graph is right while it lasts.
        self.layout = object()

        kinds: dict[tuple[Any, ...], list[int]] = {}
        for index in spec.anatomy.owners:
            kinds.setdefault(_kind_of(spec, index), []).append(index)
        self.tables = [_empty_table(Retention(spec, layers, start)) for layers in kinds.values()]
        homes = {
            layer: Home(number, place)
            for number, table in enumerate(self.tables)
            for layer, place in table.readers
        }
        self.homes = [homes[layer] for layer in sorted(homes)]

    @property
    def anatomy(self) -> Anatomy:
        return self.spec.anatomy

    @property
    def stores(self) -> list[Store]:
        return [store for table in self.tables for store in table.stores]

    def store_of(self, layer: int) -> Store:
        """Return the store that the layer with this index attends to."""
        home = self.homes[layer]
        return self.tables[home.table].stores[home.place]

    @property
    def held(self) -> int:
        """The most tokens that any head holds."""
        return max(int(table.held.max()) for table in self.tables)

    @property
    def token_bytes(self) -> int:
        """What a token takes if every head holds it."""
        return sum(int(table.row_bytes.sum()) for table in self.tables)

    @property
    def allocated_bytes(self) -> int:
        state_bytes = 0 if self.state is None else self.state.state_bytes
        return state_bytes + sum(store.allocated_bytes for store in self.stores)

    def forecast(self, length: int, prompt: int = 0) -> int:
        """Return the most bytes that this empty cache would hold, once any `prompt` is cut."""
        is_cut = prompt and self.spec.timing is Timing.PROMPT
        heads = self.spec.for_prompt(prompt).heads if is_cut else []
        unpinned = prompt - self.spec.pins.between(0, prompt)
        total = 0
        for table in self.tables:
            held = table.retention.most_held(length)
            if is_cut:
                capacities = [x.capacity for layer in table.retention.layers for x in heads[layer]]
                lost = (unpinned - np.array(capacities)).clip(min=0)
                held = np.minimum(held, length - lost)
            total += int(table.row_bytes @ held)
        return total

    def sizes(self, index: np.ndarray, held: Sequence[np.ndarray]) -> np.ndarray:
        """Return [steps] of SIZES, if the tables hold [rows, steps] tokens after steps `index`."""
        sizes = np.zeros(len(index), SIZES)
        for table, counts in zip(self.tables, held, strict=True):
            sizes["cache_tokens"] = np.maximum(sizes["cache_tokens"], counts.max(0))
            sizes["cache_bytes"] += table.row_bytes @ counts
            sizes["evicted"] |= counts.min(0) < table.retention.dense_count(index)
        return sizes

    def apply(self, edits: Sequence[Edit], held: Sequence[np.ndarray], state: Any) -> None:
        """Make each table's edit, after which its rows hold `held` tokens.

        If memory runs out, the cache holds the tokens that it did before.
        """
        ready = []
        for table, edit, counts in zip(self.tables, edits, held, strict=True):
            old_width = table.width
            if table.lacks_room(counts):
                self.layout = object()
                table.grow(counts)
            ready.append((table, edit, counts, placed(table, edit, old_width), old_width))

        for table, edit, counts, placement, old_width in ready:
            was_replaced = enter(table, edit, placement, old_width)
            if was_replaced or (table.alike and edit.is_scored):
                self.layout = object()
            table.held = counts
            table.alike = table.alike and not edit.is_scored
        if self.state is not None and not self.state.become(state):
            self.state = state
            self.layout = object()

    def reserve(self, more: int) -> None:
        """Allocate now what the next `more` tokens are expected to need."""
        for table in self.tables:
            expected = table.held + table.growth(more)
            if table.lacks_room(expected) and not table.retention.competes:
                self.layout = object()
                table.grow(expected)

    def trim(self, fully: bool = False) -> None:
        """Give back free columns: all that can go, or else only once there are many."""
        for table in self.tables:
            if table.trim(fully):
                self.layout = object()

    def clear_free_columns(self) -> None:
        """A NaN that a failed step left in one would spoil later passes, even with no weight."""
        for table in self.tables:
            is_free = (table.origins == EMPTY)[:, :, None]
            for place, store in enumerate(table.stores):
                own = table.retention.of_layer(is_free, place)
                cleared = (each.masked_fill(own, 0) for each in store.by_column(table.width))
                store.overwrite(Vectors(*cleared))

    def copy(self, spec: Spec | None = None) -> "Cache":
        """Return an independent copy.

        Its `spec` may differ in pins and knock-outs, if those have had no effect so far.
        """
        twin = copy.copy(self)
        twin.spec = spec or self.spec
        twin.layout = object()
        twin.state = None if self.state is None else self.state.copy()
        twin.tables = []
        for table in self.tables:
            retention = table.retention
            if spec is not None:
                retention = Retention(spec, retention.layers, self.start)
            twin.tables.append(table.copy(retention))
        return twin


def _kind_of(spec: Spec, index: int) -> tuple[Any, ...]:
    """Return what the layers of one table have in common."""
    layer = spec.anatomy.layers[index]
    windows = layer.native_window, layer.chunked, own_window(spec, index)
    return layer.device, layer.groups, layer.learned_sink, windows, spec.heads[index][0].competes


def _empty_table(retention: Retention) -> Table:
    spec = retention.spec
    rows = len(retention.rules)
    origins = torch.full((rows, 0), EMPTY, device=retention.layer.device)
    scores_again = spec.timing in (Timing.EACH_TOKEN, Timing.PERIOD)
    ages_alike = retention.follows_one_policy or not spec.expires
    return Table(
        retention=retention,
        stores=[_empty_store(spec, index) for index in retention.layers],
        origins=origins,
        scores=origins.float() if scores_again else None,
        held=np.zeros(rows, int),
        allocated=np.zeros(rows, int),
        alike=ages_alike and spec.timing is not Timing.EACH_TOKEN,
    )


def _empty_store(spec: Spec, index: int) -> Store:
    anatomy = spec.anatomy
    layer = anatomy.layers[index]
    key_storage, value_storage = storages_of(anatomy, layer, spec.format)
    slopes = None
    if anatomy.slopes:
        slopes = torch.tensor(anatomy.slopes, device=layer.device).view(layer.groups, -1, 1, 1)
    borrowers = (at for at, other in enumerate(anatomy.layers) if other.borrows_from == index)
    vectors = Vectors(
        key_storage.empty(layer.groups, layer.device),
        value_storage.empty(layer.groups, layer.device),
    )
    return Store(layer, (index, *borrowers), key_storage, value_storage, slopes, vectors)
