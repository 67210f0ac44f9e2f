"""When a policy that evicts many keys at once does so."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from explorer.core.cache.cache import Cache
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
            held = [n for table, each in parts for n in table.held[table.rows[each]].tolist()]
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
                yield max(1, table.limit + 1 - int(table.held.max()))  # up to the next eviction
            elif rules.renumbers and table.window:
                yield max(1, table.window - int(table.held.max()))

    def voters(self, row: int, room: int | None, tokens: int) -> int:
        """How many of a pass's last tokens may be among those that vote in the layer's next cut."""
        if room is None:
            return 0
        return max(0, min(tokens, tokens - room + max(1, self.allowances[row].protected)))
