"""The key-value cache of a whole model."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from explorer.core.cache.edit import Edit, placed, write
from explorer.core.cache.storage import HalvedStorage, PackedStorage, Storage
from explorer.core.cache.table import Segment, Table, block, in_order, repacked
from explorer.core.model.anatomy import Anatomy, Layer
from explorer.core.model.state_cache import StateCache
from explorer.policies import Dense
from explorer.policies.base import Allowance, Head, Rules
from explorer.policies.formats import Format
from explorer.record.info import EMPTY

SIZES = np.dtype([("cache_tokens", "<i4"), ("cache_bytes", "<i8"), ("evicted", "?")])


def allowances(rules: Rules, anatomy: Anatomy, prompt: int | None = None) -> list[Allowance]:
    """By row, under a scoring policy. Its budget is shared out between the layers that own keys."""
    own = rules.allowances(len(anatomy.owners), prompt and prompt - rules.pins.between(0, prompt))
    return [own[owner] for owner in anatomy.owner_of] if own else []


class Cache:
    def __init__(
        self, anatomy: Anatomy, rules: Rules, exempt: Iterable[Head], start: int, state: Any
    ) -> None:
        """The `exempt` heads keep everything, and stream index `start` has position 0."""
        self.anatomy, self.rules, self.start = anatomy, rules, start
        self.state: StateCache | None = state  # a hybrid's
        self.recent: dict[int, Any] = {}  # by row: what a scorer may ask of earlier queries
        shares, exempt = [] if rules.cuts_prompt else allowances(rules, anatomy), set(exempt)
        kinds: dict[tuple[Any, ...], list[Segment]] = {}
        for row in anatomy.owners:
            layer, whole = anatomy.layers[row], self._empty_segment(row)
            kind = (
                layer.device,
                layer.native_window,
                layer.chunked,
                layer.groups,
                layer.learned_sink,
            )
            for full in (False, True):
                if heads := [g for g in whole.groups if ((layer.number, g) in exempt) == full]:
                    name = full, shares[row] if shares else None, kind
                    kinds.setdefault(name, []).append(whole.part(heads))
        self._arrange([self._empty_table(own, *name[:2]) for name, own in kinds.items()])

    @property
    def segments(self) -> list[Segment]:
        return [segment for table in self.tables for segment in table.segments]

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
        state = 0 if self.state is None else self.state.state_bytes
        return state + sum(each.keys.nbytes + each.values.nbytes for each in self.segments)

    def forecast(self, length: int, prompt: int = 0) -> int:
        """The most bytes that this empty cache would hold of a stream, after a `prompt` is cut."""
        cuts = allowances(self.rules, self.anatomy, prompt) if self.rules.cuts_prompt else []
        total, loose = 0, prompt - self.rules.pins.between(0, prompt)
        for table in self.tables:
            most = table.most_held(length)
            for each in table.segments:
                lost = max(0, loose - cuts[each.readers[0]].capacity) if cuts else 0
                total += min(most, length - lost) * len(each.groups) * each.head_bytes
        return total

    def sizes(self, index: np.ndarray, held: Sequence[np.ndarray]) -> np.ndarray:
        """[steps] of SIZES, if the tables hold [rows, steps] tokens after the steps `index`."""
        sizes = np.zeros(len(index), SIZES)
        for table, counts in zip(self.tables, held, strict=True):
            sizes["cache_tokens"] = np.maximum(sizes["cache_tokens"], counts.max(0))
            sizes["cache_bytes"] += table.row_bytes @ counts
            sizes["evicted"] |= counts.min(0) < table.dense_count(index)
        return sizes

    def apply(self, edits: Sequence[Edit], held: Sequence[np.ndarray], state: Any) -> None:
        """Make each table's edit, after which its rows hold `held` tokens.

        If memory runs out, the cache holds what it did before.
        """
        ready = []
        for table, edit, counts in zip(self.tables, edits, held, strict=True):
            places = max(table.places, table.places_for(int(counts.max())))
            if places > table.places:
                self.layout = object()
                for segment in table.segments:  # one at a time, so that it is never there twice
                    segment.grow(places)
            ready.append((table, edit, counts, *placed(table, edit, places)))
        for table, edit, counts, contents, writes in ready:
            for each in writes:
                write(*each)
            if not table.become(contents) or (table.alike and edit.is_scored):
                self.layout = object()
            table.held, table.alike = counts, table.alike and not edit.is_scored
        if self.state is not None and not self.state.become(state):
            self.state, self.layout = state, object()

    def trim(self, fully: bool = False) -> None:
        """Give back free places: all whole blocks, or else only once there are several."""

        def is_loose(table: Table) -> bool:
            competes = table.allowance is not None and not table.allowance.even
            if not (fully or competes) and table.places <= (table.most() or 0) + 1:
                return False  # it will fill up again
            blocks = 1 if fully or competes else 2
            return table.places - table.held.min() > blocks * block(table.places)

        if any(map(is_loose, self.tables)):
            self._arrange([x for t in self.tables for x in (repacked(t) if is_loose(t) else [t])])

    def clear_free_places(self) -> None:
        """A NaN that a failed step left in one would spoil later passes, even with no weight."""
        for table in self.tables:
            for segment, rows in table.rows.items():
                for stored in segment.stored(table.places):
                    stored.masked_fill_(table.contents.origins[rows, :, None] == EMPTY, 0)

    def copy(self, rules: Rules | None = None) -> "Cache":
        """`rules` may differ in pins and knock-outs, if those have had no effect so far."""
        twin = copy.copy(self)
        twin.rules = rules = rules or self.rules
        twin.state = None if self.state is None else self.state.copy()
        tables = [x.copy(_rules_of(rules, type(x.rules.inner) is Dense)) for x in self.tables]
        twin._arrange(tables)  # noqa: SLF001
        return twin

    def _arrange(self, tables: list[Table]) -> None:
        self.tables, self.layout = tables, object()  # which lasts as long as a graph stays right
        # By row: each segment that the layer attends to, with the number of its table.
        self.layers: list[list[tuple[int, Segment]]] = [[] for _ in self.anatomy.layers]
        for number, table in enumerate(tables):
            for row, segment in table.readers:
                self.layers[row].append((number, segment))

    def _empty_segment(self, row: int) -> Segment:
        anatomy = self.anatomy
        layer, slopes = anatomy.layers[row], None
        for_keys, for_values = _storages(anatomy, layer, self.rules.format)
        keys, values = (each.empty(layer.groups, layer.device) for each in (for_keys, for_values))
        if anatomy.slopes:
            slopes = torch.tensor(anatomy.slopes, device=layer.device).view(layer.groups, -1, 1, 1)
        readers = row, *(at for at, x in enumerate(anatomy.layers) if x.borrows_from == row)
        groups = tuple(range(layer.groups))
        return Segment(layer, readers, groups, (for_keys, for_values), keys, values, None, slopes)

    def _empty_table(self, segments: list[Segment], full: bool, share: Allowance | None) -> Table:
        rules = _rules_of(self.rules, full)
        layer, limit = (
            segments[0].layer,
            rules.inner.size if rules.full_heads else rules.inner.budget,
        )
        if share:
            limit = share.capacity + (rules.period or 1) - 1
        if window := _window(layer, rules, limit, share):
            limit = window - 1 if limit is None else min(limit, window - 1)
        rows = sum(len(each.groups) for each in segments) if rules.scorer else 1
        origins = torch.full((rows, 0), EMPTY, device=layer.device)
        contents, held = in_order(origins, origins.float() if share else None), np.zeros(rows, int)
        alike = not rules.scores_each_token
        return Table(rules, window, self.start, share, limit, segments, contents, held, alike)


def _storages(anatomy: Anatomy, layer: Layer, stored: Format | None) -> list[Storage]:
    widths, dtype = (layer.key_channels, layer.value_channels), anatomy.dtype
    if stored is None:
        return [Storage(width, dtype) for width in widths]
    count = len(anatomy.layers)
    depth = min(layer.number, count - 1 - layer.number)
    if stored.spares_ends and not anatomy.state_bytes and depth < min(2, count // 2):
        return [(HalvedStorage if dtype.itemsize > 2 else Storage)(x, dtype) for x in widths]
    codes = stored.keys, stored.values
    return [PackedStorage(x, dtype, code) for x, code in zip(widths, codes, strict=True)]


def _rules_of(rules: Rules, keeps_all: bool) -> Rules:
    return replace(rules, inner=Dense()) if keeps_all else rules


def _window(layer: Layer, rules: Rules, limit: int | None, share: Allowance | None) -> int | None:
    """The model's own window, in stream indices. Under `Shifted` the model counts keys instead."""
    window = layer.native_window
    if not (window and rules.renumbers):
        return window
    widest = None if limit is None else limit * (1 if not share or share.even else layer.groups)
    if widest is not None and widest + rules.extra_pins() < window:
        return None  # no id gets that far
    if share and share.capacity >= window - 1 and not layer.chunked:
        return window  # no key is ever evicted by its score
    raise ValueError(
        f"Shifted cannot number the keys of {rules.inner.label} in layer {layer.number}, where the "
        f"model has a window of its own of {window} tokens; use a cache that fits in that"
    )
