"""Lets a policy evict by score after every token, although a whole chunk is read at once.

Within a layer a token's logits do not depend on evictions; only its softmax does. So the matrix
products are done for the chunk, and only the scoring goes token by token.
"""

from functools import cached_property, partial

import torch
from torch import Tensor, constant_pad_nd

from explorer.core.cache.columns import Arrivals, Columns, Listing
from explorer.core.cache.layer import LayerCache
from explorer.core.cache.ranking import lowest, survivors
from explorer.core.cache.table import Table
from explorer.core.cache.view import Candidates, KeyView, scores_of
from explorer.core.policies import ScoringPolicy
from explorer.core.policies.base import Allowance
from explorer.record.info import EMPTY


class ScoredColumns(Columns):
    """Columns whose keys come and go by score, as a `StepwiseEviction` finds."""

    failed: Tensor  # whether a score was NaN; it is read later, for all layers at once

    def __init__(self, table: Table, arrivals: Arrivals, protected: int) -> None:
        super().__init__(table, arrivals)
        self._protected = protected
        self._living = self.by_age[:, : self.held]  # [groups, keys]: columns, oldest first
        self._scores = (table.origins if table.scores is None else table.scores).gather(
            1, self._living
        )
        self._steps: list[tuple[Tensor, Tensor]] = []  # each token's living columns and scores

    def view(self, candidates: Candidates, logits: Tensor) -> KeyView:
        """Of the next token, whose logits are [groups, heads of a group, columns]."""
        token = len(self._steps)
        self._living = living = constant_pad_nd(self._living, (0, 1), self.places + token)
        attention = partial(_attention, logits, living, self.origins.shape[1])
        previous, index = constant_pad_nd(self._scores, (0, 1)), int(self.arrivals.index[token])
        return KeyView(candidates, living, index, token, previous, attention)

    def note(self, scores: Tensor) -> None:
        self._scores = scores
        self._steps.append((self._living, scores))

    def living_origins(self) -> Tensor:
        return self.origins.gather(1, self._living)

    def keep_slots(self, slots: Tensor) -> None:
        self._living, self._scores = self._living.gather(1, slots), self._scores.gather(1, slots)

    def finish(self, recorded: slice) -> Tensor | None:
        """[groups, tokens, columns]: which each token saw. None if a lone token saw them all."""
        livings, scores = (list(each) for each in zip(*self._steps, strict=True))
        self._steps, self._counts = [], [each.shape[1] for each in livings]
        self._keep = torch.zeros_like(self.filled).scatter_(1, self._living, True)
        counts = self._counts[recorded]
        if len(livings) == 1:
            seen, after = None, self._keep[:, None]
            columns, history = livings[0][:, None], scores[0][:, None]
            self.failed = history.isnan().any()
        else:
            columns, history = _stacked(livings, EMPTY), _stacked(scores, 0)
            self.failed = history.isnan().any()
            width = self.origins.shape[1] + 1  # padding goes to one more column
            seen = self._keep.new_zeros(*columns.shape[:2], width)
            seen = seen.scatter_(2, columns % width, True)[..., :-1]
            after = torch.cat([seen[:, 1:], self._keep[:, None]], 1)[:, recorded]
            columns, history = (t[:, recorded, -max(counts) :].clone() for t in (columns, history))
        listing = self._listed(columns, counts)
        self._listing = listing._replace(scores=history, stays=after.gather(2, listing.columns))
        return seen

    def listing(self, queries: slice) -> Listing:
        """A chain is recorded in one go, so `queries` are those that `finish` was given."""
        return self._listing

    @property
    def keep(self) -> Tensor:
        return self._keep

    @cached_property
    def held_after(self) -> list[int]:
        return [*(count - 1 for count in self._counts[1:]), self._living.shape[1]]

    @property
    def scores(self) -> Tensor:
        return self._scores.new_zeros(self.origins.shape).scatter_(1, self._living, self._scores)

    @property
    def _newest_stays(self) -> bool:
        return self._protected > 0


class StepwiseEviction:
    """One layer's, in one pass. It changes nothing but its `columns`."""

    def __init__(
        self,
        policy: ScoringPolicy,
        allowance: Allowance,
        number: int,
        cache: LayerCache,
        arrivals: Arrivals,
        recorded: slice,
    ) -> None:
        self._policy, self._allowance, self._recorded = policy, allowance, recorded
        self._number, self._cache, self._index = number, cache, arrivals.index.tolist()
        tables = (segment.table for segment in cache.segments)
        self.columns = [ScoredColumns(table, arrivals, allowance.protected) for table in tables]

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, logits: list[Tensor]
    ) -> list[Tensor | None]:
        """Each segment's logits [groups, heads of a group, tokens, columns] → who sees whom."""
        parts = [
            (
                own,
                Candidates(
                    self._number, self._cache, segment, own.origins, queries, (keys, values)
                ),
            )
            for own, segment in zip(self.columns, self._cache.segments, strict=True)
        ]
        by_token = zip(*(each.unbind(2) for each in logits), strict=True)
        for index, rows in zip(self._index, by_token, strict=True):
            scores = []
            for (own, candidates), row in zip(parts, rows, strict=True):
                scores.append(scores_of(self._policy, own.view(candidates, row)))
                own.note(scores[-1])
            if self._allowance.even:
                self._evict_one(scores[0], index)
            else:
                self._evict_by_layer(scores, index)
        return [own.finish(self._recorded) for own in self.columns]

    def _evict_one(self, scores: Tensor, index: int) -> None:
        [own] = self.columns
        limit, window = own.table.limit or 0, own.table.native_window
        if scores.shape[1] > limit:
            victim = lowest(scores, self._allowance.protected)
            if window:  # a key that the next token cannot see goes instead, and it is the oldest
                victim *= own.living_origins()[:, :1] > index + 1 - window
            slots = torch.arange(limit, device=scores.device)
            own.keep_slots(slots + (slots >= victim))

    def _evict_by_layer(self, scores: list[Tensor], index: int) -> None:
        """Here each segment is one head."""
        window = self._cache.layer.native_window
        origins = [own.living_origins()[0] for own in self.columns]
        first = [int(each[0] <= index + 1 - window) if window else 0 for each in origins]
        stays = survivors(
            [each[0, skip:] for each, skip in zip(scores, first, strict=True)],
            [each[skip:] for each, skip in zip(origins, first, strict=True)],
            index,
            self._allowance,
            older_wins=False,
        )
        for own, marks, skip in zip(self.columns, stays, first, strict=True):
            own.keep_slots(marks.nonzero().T + skip)


def _attention(logits: Tensor, living: Tensor, columns: int) -> Tensor:
    """A model's learned sink is one more logit, which takes its share but is no key."""
    own = logits.gather(2, living[:, None].expand(-1, logits.shape[1], -1))
    if logits.shape[2] == columns:
        return own.softmax(-1)
    return torch.cat([own, logits[..., -1:]], -1).softmax(-1)[..., :-1]


def _stacked(steps: list[Tensor], blank: int) -> Tensor:
    """[groups, keys] for each step → [groups, steps, keys], padded at the start."""
    most = max(each.shape[1] for each in steps)
    padded = [
        constant_pad_nd(each, (most - each.shape[1], 0), blank) if each.shape[1] < most else each
        for each in steps
    ]
    return torch.stack(padded, 1)
