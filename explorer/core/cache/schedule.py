"""When a policy that evicts many keys at once does so."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from explorer.core.cache.cache import Cache
from explorer.core.cache.table import Table
from explorer.policies.base import Allowance


@dataclass(frozen=True)
class Schedule:
    """When each layer is cut. A pass always ends where a cut is due."""

    allowances: Sequence[Allowance]  # by row
    prompt: int = 0  # its length, once it has begun
    calibration: Sequence[Tensor] = ()  # by row: the totals of the policy's calibration text

    @property
    def first_voter(self) -> int:
        """The first token of the prompt whose attention is needed."""
        cut = (each for each in self.allowances if each.capacity < self.prompt)
        return self.prompt - max((max(1, each.protected) for each in cut), default=0)

    def room(self, cache: Cache, length: int) -> dict[int, int]:
        """By row, how many more tokens will at least be read up to a cut, if one is to come."""
        owners, period = cache.anatomy.owners, cache.rules.period
        if length < self.prompt:
            cut = (row for row in owners if self.allowances[row].capacity < self.prompt)
            return dict.fromkeys(cut, self.prompt - length)
        room = {}
        for row in owners if period else ():
            parts = ((cache.tables[at], segment) for at, segment in cache.layers[row])
            held = [
                n - table.pinned(length)
                for table, each in parts
                for n in table.held[table.rows[each]].tolist()
            ]
            allowance = self.allowances[row]
            count = max(held) if allowance.even else sum(held) // len(held)
            room[row] = allowance.capacity + (period or 0) - count
        return room

    def ends(self, cache: Cache, length: int) -> Iterator[int]:
        """Numbers of tokens beyond which the next pass must not go."""
        rules = cache.rules
        yield from self.room(cache, length).values()
        if rules.rereads:
            yield max(1, rules.rereads + 1 + cache.start - length)
        if rules.moves_keys and (rules.has_users_sees or not rules.renumbers):
            yield 1  # a user's code may change any id with any token
        for table in cache.tables:
            if table.window and table.chunked and rules.scores_each_token:  # all keys go at once
                yield table.window - length % table.window
            if (rules.renumbers or rules.merges) and table.limit is not None and not rules.period:
                own = int(table.held.max()) - (table.pinned(length) if rules.scorer else 0)
                yield max(1, table.limit + 1 - own)  # up to the next eviction
            elif rules.renumbers and table.window:
                yield max(1, table.window - int(table.held.max()))
            if table.window and rules.pins and rules.scores_each_token and not table.chunked:
                yield from _while_heads_are_level(table, length)

    def voters(self, row: int, room: int | None, tokens: int) -> int:
        """How many of a pass's last tokens may be among those that vote in the layer's next cut."""
        if room is None:
            return 0
        return max(0, min(tokens, tokens - room + max(1, self.allowances[row].protected)))


def _while_heads_are_level(table: Table, length: int) -> Iterator[int]:
    """A key that leaves the model's window is the step's one eviction, if its head is full.

    A pinned token evicts nothing, so from there on some heads may hold fewer keys than others.
    """
    if (pin := table.rules.pins.first_from(max(length, (table.window or 0) - 1))) is not None:
        yield pin + 1 - length
    if table.held.min() - table.pinned(length) < (table.limit or 0):
        yield max(1, (table.window or 0) - 1 - length)
