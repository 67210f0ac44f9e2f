"""The key-value cache of a whole model: a cache per layer, and the tables that they share."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.bundle import Bundle, Contents, bundles_of
from explorer.core.cache.columns import Columns
from explorer.core.cache.layer import LayerCache, Segment, compacted
from explorer.core.cache.storage import PackedStorage, Storage
from explorer.core.cache.table import Table, block
from explorer.core.model.anatomy import Anatomy
from explorer.core.policies import Dense, Policy
from explorer.core.policies.base import Head
from explorer.record.info import EMPTY

SIZES = np.dtype([("cache_tokens", "<i4"), ("cache_bytes", "<i8"), ("evicted", "?")])
_DENSE = Dense()


class Cache:
    @torch.inference_mode()
    def __init__(
        self, anatomy: Anatomy, policy: Policy, full_heads: Iterable[Head] = (), start: int = 0
    ) -> None:
        self.start = start  # the stream index that has position 0
        self.layers: list[LayerCache] = []
        rule, bits, exempt = policy.unwrapped, policy.storage_bits, set(full_heads)
        stepwise = [] if policy.cuts_prompt else policy.allowances(len(anatomy.layers), None)
        self._protected = [allowance.protected for allowance in stepwise]
        self._bundles: list[Bundle] | None = None
        shared: dict[object, Table] = {}
        for number, layer in enumerate(anatomy.layers):
            key_storage, value_storage = (
                PackedStorage(width, anatomy.dtype, bits) if bits else Storage(width, anatomy.dtype)
                for width in (layer.key_channels, layer.value_channels)
            )
            cache = LayerCache(layer, key_storage, value_storage, [])
            self.layers.append(cache)
            everyone, window, device = range(layer.groups), layer.native_window, layer.device
            if stepwise:  # each head chooses for itself
                allowance = stepwise[number]
                for groups in [tuple(everyone)] if allowance.even else zip(everyone):
                    table = Table.empty(rule, window, allowance.capacity, device, len(groups))
                    table.scores = table.origins.float()
                    cache.add_segment(groups, table)
                continue
            for full, own in ((False, rule), (True, _DENSE)):
                if groups := tuple(g for g in everyone if ((number, g) in exempt) == full):
                    limit = own.size if exempt and not full else own.budget
                    table = Table.empty(own, window, limit, device)
                    cache.add_segment(groups, shared.setdefault((full, window, device), table))

    @property
    def segments(self) -> list[Segment]:
        return [segment for layer in self.layers for segment in layer.segments]

    @property
    def tables(self) -> list[Table]:
        return list(dict.fromkeys(segment.table for segment in self.segments))

    @property
    def bundles(self) -> list[Bundle]:
        """Its tables, stacked. The list stays the same for as long as all buffers do."""
        self._bundles = self._bundles or bundles_of(self.layers, self._protected)
        return self._bundles

    @property
    def held(self) -> int:
        """The most tokens that any head holds."""
        return max(table.held for table in self.tables)

    @property
    def token_bytes(self) -> int:
        """What a token takes if every head holds it."""
        return sum(segment.token_bytes for segment in self.segments)

    @property
    def allocated_bytes(self) -> int:
        return sum(segment.keys.nbytes + segment.values.nbytes for segment in self.segments)

    def sizes(self, index: np.ndarray, held: Mapping[Table, Sequence[int]]) -> np.ndarray:
        """[steps] of SIZES, if each table holds so many tokens after the steps `index`."""
        token_bytes = dict.fromkeys(held, 0)
        for segment in self.segments:
            token_bytes[segment.table] += segment.token_bytes
        counts = np.array(list(held.values()))  # [tables, steps]
        sizes = np.empty(len(index), SIZES)
        sizes["cache_tokens"] = counts.max(0)
        sizes["cache_bytes"] = list(token_bytes.values()) @ counts
        sizes["evicted"] = (counts < [table.dense_count(index) for table in held]).any(0)
        return sizes

    def free_a_place(self) -> None:
        """In every table, for a lone token."""
        self._make_room({table: table.held + 1 for table in self.tables})

    def clear_free_places(self) -> None:
        """A NaN that a failed step left in one would spoil later passes, even with no weight."""
        for segment in self.segments:
            for stored in segment.stored():
                stored.masked_fill_(segment.table.origins[..., None] == EMPTY, 0)

    def take_step(self, after: Sequence[Contents], held: Mapping[Table, Sequence[int]]) -> None:
        """Keep the lone token that lies in the free places, and evict. `after` is by bundle."""
        for bundle, contents in zip(self.bundles, after, strict=True):
            if not bundle.become(contents):
                self._bundles = None
        for table, [count] in held.items():
            table.held = count

    @torch.inference_mode()
    def store(self, columns: Mapping[Table, Columns], new: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Add each layer's new keys and values [groups, tokens, width], and evict.

        If memory runs out, the cache holds what it did before.
        """
        self._bundles = None
        self._make_room({table: each.held_after[-1] for table, each in columns.items()})
        changes = {table: each.changes() for table, each in columns.items()}
        writes = []
        for layer, (keys, values) in zip(self.layers, new, strict=True):
            for segment in layer.segments:
                move = changes[segment.table][0]
                writes.append(move.write(segment.keys, segment.own(keys)))
                writes.append(move.write(segment.values, segment.own(values)))
        for stored, places, vectors in writes:
            stored.scatter_(1, places, vectors)
        for table, (_, origins, scores) in changes.items():
            table.origins, table.scores, table.held = origins, scores, columns[table].held_after[-1]

    @torch.inference_mode()
    def trim(self) -> None:
        """Give back the places of tables that have emptied by more than a block."""
        for table in self.tables:
            if table.places - table.held > block(table.places):
                self._bundles = None
                small, places = compacted(table, table.origins != EMPTY)
                users = [segment for segment in self.segments if segment.table is table]
                moved = [[t.take_along_dim(places, 1) for t in user.stored()] for user in users]
                for user, (keys, values) in zip(users, moved, strict=True):
                    user.table, user.keys, user.values = small, keys, values

    @torch.inference_mode()
    def cut(self, kept: np.ndarray) -> None:
        """Keep only the stream indices marked in [layers, groups, tokens], and free the rest."""
        self._bundles = None
        pairs = zip(self.layers, kept, strict=True)
        self.layers = [kv.cut(torch.tensor(marks, device=kv.layer.device)) for kv, marks in pairs]

    @torch.inference_mode()
    def copy(self) -> "Cache":
        tables = {table: table.copy() for table in self.tables}

        def copied(old: Segment) -> Segment:
            keys, values = old.keys.clone(), old.values.clone()
            return replace(old, table=tables[old.table], keys=keys, values=values)

        twin = copy.copy(self)
        twin.layers = [replace(x, segments=list(map(copied, x.segments))) for x in self.layers]
        twin._bundles = None  # noqa: SLF001
        return twin

    def _make_room(self, tokens: dict[Table, int]) -> None:
        """One layer at a time, so that the cache is never in memory twice."""
        wanted = {table: table.places_for(n) for table, n in tokens.items() if n > table.places}
        if wanted:
            self._bundles = None
            for segment in self.segments:
                segment.grow(wanted.get(segment.table, 0))
        for table, places in wanted.items():
            more = (0, places - table.places)
            scores = None if table.scores is None else pad(table.scores, more)
            table.origins, table.scores = pad(table.origins, more, value=EMPTY), scores
