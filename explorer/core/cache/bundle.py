"""Tables of one shape, stacked, so that a lone token's bookkeeping is done for all layers at once.

The stacks keep their shapes and addresses from step to step, and nothing here waits for the device.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.layer import LayerCache, Segment
from explorer.core.eviction.ranking import lowest
from explorer.core.eviction.view import Candidates, KeyView, scores_of
from explorer.policies.base import ScoreBasedPolicy
from explorer.record.info import EMPTY


class Member(NamedTuple):
    row: int  # of the layer
    part: int  # which of the layer's segments
    layer: LayerCache
    segment: Segment
    protected: int


class Contents(NamedTuple):
    """Each is [the rows of all tables, places]."""

    origins: Tensor
    order: Tensor  # the free places, then the others from the oldest token to the newest
    scores: Tensor | None


class Bundle:
    """The tables go on being right, since their tensors become views of the stacks."""

    def __init__(self, members: list[Member]) -> None:
        """Members that borrow keys come last."""
        self.members, self.sizes = members, [len(each.segment.groups) for each in members]
        self.owners = [each for each in members if each.layer.layer.borrows_from is None]
        self.numbers = [each.layer.layer.number for each in members]
        self.groups = members[0].layer.layer.groups
        self.tables = tables = list(dict.fromkeys(each.segment.table for each in members))
        self.table = tables[0]  # the others have the same rule, limit and shape
        origins = torch.cat([table.origins for table in tables])
        scored = [table.scores for table in tables if table.scores is not None]
        scores = torch.cat(scored) if scored else None
        self.contents = Contents(origins, origins.argsort(stable=True), scores)

        starts = accumulate((len(table.origins) for table in tables), initial=0)
        self.first_rows = dict(zip(tables, starts, strict=False))
        self._lend(self.contents)
        self.heads = [each.row * self.groups + g for each in members for g in each.segment.groups]
        self.rows = [
            self.first_rows[segment.table] + at % len(segment.table.origins)
            for _, _, _, segment, _ in members
            for at in range(len(segment.groups))
        ]
        self._rows = torch.tensor(self.rows, device=origins.device)
        self.counting = [torch.arange(size, device=origins.device)[:, None] for size in self.sizes]

    @property
    def is_steady(self) -> bool:
        """Whether the next step has the shapes of this one. A scorer's view grows until then."""
        return self.table.scores is None or self.table.held == self.table.limit

    def by_head(self, by_row: Tensor) -> Tensor:
        return by_row.index_select(0, self._rows)

    def become(self, after: Contents) -> bool:
        """False if the stacks no longer serve, since scores changed their type."""
        both = zip(self.contents, after, strict=True)
        pairs = [(now, then) for now, then in both if now is not None and then is not None]
        if in_place := all(now.dtype == then.dtype for now, then in pairs):
            for now, then in pairs:
                now.copy_(then)
        else:
            self._lend(after)
        return in_place

    def _lend(self, contents: Contents) -> None:
        origins, _, scores = contents
        for table, row in self.first_rows.items():
            own = slice(row, row + len(table.origins))
            table.origins, table.scores = origins[own], None if scores is None else scores[own]


class Placement:
    """A bundle with one more token, in its first free place. The bundle is left as it is."""

    def __init__(self, bundle: Bundle, index: Tensor) -> None:
        """`index` is [1]."""
        self.bundle, self.table, self.index = bundle, bundle.table, index
        origins, order, _ = bundle.contents
        self.free, self.order = order[:, :1], order.roll(-1, 1)
        self.origins = origins.scatter(1, self.free, index.expand_as(self.free))
        self.listed = self.origins.gather(1, self.order)  # oldest first, after the padding
        self.filled = self.origins != EMPTY  # what it may not see has been evicted

    def lasting(self) -> Tensor:
        """Which of `listed` have not expired for the next token."""
        filled = self.listed != EMPTY
        if not self.table.expires:
            return filled
        return filled & self.table.sees(self.index[:, None] + 1, self.listed).bool()

    def scored(
        self,
        policy: ScoreBasedPolicy,
        index: int | Tensor,
        queries: Sequence[Tensor],
        shares: Callable[[], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """The scores of `listed`, and which of them stay.

        `queries` are by layer, and `shares` gives the attention [heads, heads of a group, places].
        """
        bundle, table, keys = self.bundle, self.table, self.table.held + 1
        living, old = self.order[:, -keys:], bundle.contents.scores
        sizes = bundle.sizes[: len(bundle.owners)]
        assert old is not None

        @cache
        def attention() -> Sequence[Tensor]:
            every = shares()
            every = every if len(every) == len(living) else every[: len(living)]
            return every.gather(2, living[:, None].expand(-1, every.shape[1], -1)).split(sizes)

        by_layer = []
        previous = pad(old.gather(1, living[:, :-1]), (0, 1))
        parts = (each.split(sizes) for each in (self.origins, living, previous))
        for at, (member, origins, columns, before) in enumerate(
            zip(bundle.owners, *parts, strict=True)
        ):
            row, _, layer, segment, _ = member
            candidates = Candidates(layer, segment, origins, queries[row], self.index)
            own = partial(lambda at: attention()[at], at)
            by_layer.append(scores_of(policy, KeyView(candidates, columns, index, 0, before, own)))
        scores, stays = torch.cat(by_layer), self.listed != EMPTY
        if keys > (table.limit or 0):
            victim = lowest(scores, bundle.members[0].protected)
            if window := table.sliding_window:  # a key that the next token cannot see goes instead
                victim *= self.listed[:, -keys, None] > self.index + 1 - window
            stays[:, -keys:].scatter_(1, victim, False)
        return pad(scores, (table.places - keys, 0)), stays

    def after(self, stays: Tensor, scores: Tensor | None) -> tuple[Contents, Tensor]:
        """What the bundle would hold, and how many tokens in each row."""
        rank = stays.cumsum(1)
        held, places = rank[:, -1:], self.table.places
        counting = torch.arange(places, device=stays.device)
        # The places that are free keep their order, and so do the others.
        moved = torch.where(stays, rank + (places - 1 - held), counting - rank)
        order = torch.empty_like(self.order).scatter_(1, moved, self.order)
        origins = self.origins.scatter(1, self.order, self.listed.where(stays, EMPTY))
        if scores is not None:
            scores = torch.empty_like(scores).scatter_(1, self.order, scores)
        return Contents(origins, order, scores), held[:, 0]


def bundles_of(layers: list[LayerCache], protected: Sequence[int]) -> list[Bundle]:
    """`protected` is by layer, under a policy that scores at every step."""
    alike: dict[object, list[Member]] = {}
    for row, layer in sorted(enumerate(layers), key=lambda x: x[1].layer.borrows_from is not None):
        for part, segment in enumerate(layer.segments):
            table, newest = segment.table, protected[row] if protected else 0
            scoring = None if table.scores is None else (table.held, newest, table.scores.dtype)
            shape = (table.places, table.limit, layer.kind)
            member = Member(row, part, layer, segment, newest)
            alike.setdefault((id(table.rule), shape, scoring), []).append(member)
    return [Bundle(members) for members in alike.values()]
