"""The key-value cache of a whole model: a cache per layer, and the tables that they share."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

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
from explorer.core.model.carrier import Carrier
from explorer.policies import Dense, Policy
from explorer.policies.base import Allowance, Head
from explorer.record.info import EMPTY

SIZES = np.dtype([("cache_tokens", "<i4"), ("cache_bytes", "<i8"), ("evicted", "?")])
_DENSE = Dense()


def allowances(policy: Policy, anatomy: Anatomy, prompt: int | None = None) -> list[Allowance]:
    """By row, under a scoring policy. Its budget is shared out between the layers that own keys."""
    own = policy.allowances(len(anatomy.owners), prompt)
    return [own[owner] for owner in anatomy.owner_of] if own else []


def stepwise_allowances(policy: Policy, anatomy: Anatomy) -> list[Allowance]:
    """None unless the policy evicts by score at every step."""
    return [] if policy.cuts_prompt else allowances(policy, anatomy)


class Cache:
    @torch.inference_mode()
    def __init__(
        self,
        anatomy: Anatomy,
        policy: Policy,
        full_heads: Iterable[Head],
        start: int,
        state: Carrier | None,
    ) -> None:
        self.start = start  # the stream index that has position 0
        self.state = state  # a hybrid's
        self.layers: list[LayerCache] = []  # one that borrows keys has its lender's segments
        rule, bits, exempt = policy.unwrapped, policy.storage_bits, set(full_heads)
        stepwise = stepwise_allowances(policy, anatomy)
        self._protected = [allowance.protected for allowance in stepwise]
        self._bundles: list[Bundle] | None = None
        shared: dict[object, Table] = {}
        for row, layer in enumerate(anatomy.layers):
            if layer.borrows_from is not None:
                self.layers.append(replace(self.layers[layer.borrows_from], layer=layer))
                continue
            key_storage, value_storage = (
                PackedStorage(width, anatomy.dtype, bits) if bits else Storage(width, anatomy.dtype)
                for width in (layer.key_channels, layer.value_channels)
            )
            kv, everyone = LayerCache(layer, key_storage, value_storage, []), range(layer.groups)
            self.layers.append(kv)
            if stepwise:  # each head chooses for itself
                allowance = stepwise[row]
                for groups in [tuple(everyone)] if allowance.even else zip(everyone):
                    table = Table.empty(rule, layer, start, allowance.capacity, len(groups))
                    table.scores = table.origins.float()
                    kv.add_segment(groups, table)
                continue
            for full, own in ((False, rule), (True, _DENSE)):
                if groups := tuple(g for g in everyone if ((layer.number, g) in exempt) == full):
                    limit = own.size if exempt and not full else own.budget
                    table = Table.empty(own, layer, start, limit)
                    kv.add_segment(groups, shared.setdefault((full, kv.kind), table))

    @property
    def owners(self) -> list[LayerCache]:
        """The layers that make keys of their own."""
        return [each for each in self.layers if each.layer.borrows_from is None]

    @property
    def segments(self) -> list[Segment]:
        return [segment for layer in self.owners for segment in layer.segments]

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
        state = 0 if self.state is None else self.state.state_bytes
        return state + sum(each.keys.nbytes + each.values.nbytes for each in self.segments)

    def forecast(self, policy: Policy, length: int, prompt: int = 0) -> int:
        """The most bytes that this empty cache would hold of a stream, after a `prompt` is cut."""
        cuts = policy.allowances(len(self.owners), prompt) if prompt and policy.cuts_prompt else []
        most_held, total = cache(lambda table: table.most_held(length)), 0
        for row, kv in enumerate(self.owners):
            lost = max(0, prompt - cuts[row].capacity) if cuts else 0
            total += sum(
                min(most_held(x.table), length - lost) * x.token_bytes for x in kv.segments
            )
        return total

    def state_to_try(self) -> Carrier | None:
        return None if self.state is None else self.state.copy()

    def longest_pass(self, length: int) -> int | None:
        """How many tokens one pass may add to `length`, before a table has to be emptied."""
        periods = filter(None, (table.emptied_every for table in self.tables))
        return min((period - length % period for period in periods), default=None)

    def sizes(self, index: np.ndarray, held: Mapping[Table, Sequence[int]]) -> np.ndarray:
        """[steps] of SIZES, if each table holds so many tokens after the steps `index`."""
        token_bytes = dict.fromkeys(held, 0)
        for segment in self.segments:
            token_bytes[segment.table] += segment.token_bytes
        counts = np.array(list(held.values()))  # [tables, steps]
        dense = np.array([table.dense_count(index) for table in held])
        emptied = np.array([[bool(table.emptied_every)] for table in held])
        counts = np.where(emptied & (dense == 0), 0, counts)
        sizes = np.empty(len(index), SIZES)
        sizes["cache_tokens"] = counts.max(0)
        sizes["cache_bytes"] = list(token_bytes.values()) @ counts
        sizes["evicted"] = (counts < dense).any(0)
        return sizes

    def free_a_place(self) -> None:
        """In every table, for a lone token."""
        self._make_room({table: table.held + 1 for table in self.tables})

    def clear_free_places(self) -> None:
        """A NaN that a failed step left in one would spoil later passes, even with no weight."""
        for segment in self.segments:
            for stored in segment.stored():
                stored.masked_fill_(segment.table.origins[..., None] == EMPTY, 0)

    def take_step(
        self, after: Sequence[Contents], held: Mapping[Table, Sequence[int]], state: Carrier | None
    ) -> None:
        """Keep the lone token that lies in the free places, and evict. `after` is by bundle."""
        for bundle, contents in zip(self.bundles, after, strict=True):
            if not bundle.become(contents):
                self._bundles = None
        for table, [count] in held.items():
            table.held = count
        if self.state is not None and state is not None:
            self.state.become(state)

    @torch.inference_mode()
    def store(
        self,
        columns: Mapping[Table, Columns],
        new: Iterable[tuple[Tensor, Tensor]],
        state: Carrier | None,
    ) -> None:
        """Add each layer's new keys and values [groups, tokens, width], and evict.

        If memory runs out, the cache holds what it did before.
        """
        self._bundles = None
        self._make_room({table: each.held_after[-1] for table, each in columns.items()})
        changes = {table: each.changes() for table, each in columns.items()}
        writes = []
        for layer, (keys, values) in zip(self.layers, new, strict=True):
            for segment in layer.segments if layer.layer.borrows_from is None else ():
                move = changes[segment.table][0]
                writes.append(move.write(segment.keys, segment.own(keys)))
                writes.append(move.write(segment.values, segment.own(values)))
        for stored, places, vectors in writes:
            stored.scatter_(1, places, vectors)
        for table, (_, origins, scores) in changes.items():
            table.origins, table.scores, table.held = origins, scores, columns[table].held_after[-1]
        self.state = state

    @torch.inference_mode()
    def trim(self, length: int) -> None:
        """End any chunk that `length` tokens fill, and give back whole blocks of free places."""
        for table in self.tables:
            if table.emptied_every and length % table.emptied_every == 0:
                self._bundles = None
                table.origins, table.held = torch.full_like(table.origins, EMPTY), 0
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
        layers: list[LayerCache] = []
        for kv, marks in zip(self.layers, kept, strict=True):
            if (lender := kv.layer.borrows_from) is None:
                own = marks[:: len(marks) // kv.layer.groups]
                layers.append(kv.cut(torch.tensor(own, device=kv.layer.device)))
            else:
                layers.append(replace(layers[lender], layer=kv.layer))
        self.layers = layers

    @torch.inference_mode()
    def copy(self) -> "Cache":
        tables = {table: table.copy() for table in self.tables}

        @cache
        def copied(old: Segment) -> Segment:
            keys, values = old.keys.clone(), old.values.clone()
            return replace(old, table=tables[old.table], keys=keys, values=values)

        twin = copy.copy(self)
        twin.layers = [replace(x, segments=list(map(copied, x.segments))) for x in self.layers]
        twin.state, twin._bundles = self.state_to_try(), None  # noqa: SLF001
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
