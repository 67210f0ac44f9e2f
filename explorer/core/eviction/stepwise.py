"""Lets a policy evict by score after every token, although a whole chunk is read at once.

Within a layer a token's logits do not depend on evictions; only its softmax does. So the matrix
products are done for the chunk, and only the scoring goes token by token.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, constant_pad_nd

from explorer.core.cache.columns import Arrivals, Columns, Listing
from explorer.core.cache.layer import LayerCache
from explorer.core.eviction.ranking import lowest, survivors
from explorer.core.eviction.view import Candidates, KeyView, scores_of
from explorer.policies.base import Allowance, ScoreBasedPolicy
from explorer.record.info import EMPTY


class ScoredColumns(Columns):
    """Columns whose keys come and go by score, as a `StepwiseEviction` finds."""

    held_after: list[int]
    keep: Tensor
    scores: Tensor
    failed: Tensor  # whether a score was NaN; it is read later, for all layers at once

    def settle(self, turns: "_Turns", recorded: slice) -> Tensor:
        """[groups, tokens, columns]: false where a key had been evicted by the token's turn."""
        counts, tokens = turns.counts, len(self.arrivals)
        living, history = turns.living.transpose(0, 1), _stacked(turns.scores)
        self.failed, self.held_after = history.isnan().any(), [count - 1 for count in counts[1:]]
        stays = living != EMPTY
        last_seen = torch.where(self.filled, tokens, -1)
        if turns.evicted:
            when = [token for token, slots in turns.evicted for _ in range(slots.shape[1])]
            token, skip = living.new_tensor([when, [turns.width - counts[at] for at in when]])
            slots = torch.cat([slots for _, slots in turns.evicted], 1) + skip
            where = torch.arange(len(slots), device=slots.device)[:, None], token, slots
            stays[where] = False
            last_seen.scatter_(1, living[where], token.expand_as(slots))

        kept, most = slice(turns.width - counts[-1], -1), max(counts[recorded])
        self.keep = last_seen == tokens
        self.scores = history.new_zeros(self.origins.shape)
        self.scores.scatter_(1, living[:, -1, kept], turns.previous[-1, :, kept])
        columns, history, stays = (t[:, recorded, -most:] for t in (living, history, stays))
        if len(counts[recorded]) < tokens:  # views would keep the rest alive
            columns, history, stays = columns.clone(), history.clone(), stays.clone()
        self._listing = self._listed(columns, counts[recorded])._replace(
            scores=history, stays=stays
        )
        return last_seen[:, None] >= torch.arange(tokens, device=last_seen.device)[:, None]

    def listing(self, queries: slice) -> Listing:
        """A chain is recorded in one go, so `queries` are those that `settle` was given."""
        return self._listing


class _Turns:
    """For each token of a pass, a row of the columns that it sees: oldest first, after padding.

    The rows are laid out beforehand, since every operation in the loop over tokens counts.
    """

    def __init__(self, columns: Columns, even: bool) -> None:
        """`even`: no row passes the table's limit by more than the newest token."""
        table, held, tokens = columns.table, columns.held, len(columns.arrivals)
        self._columns, self.counts = columns, [held + 1]  # of each token's keys
        self.width = 1 + (min(held + tokens, table.limit or 0) if even else held + tokens)
        self.scores: list[Tensor] = []
        self.evicted: list[tuple[int, Tensor]] = []  # a token, and slots that go after it
        shape = (tokens + 1, len(table.origins), self.width)  # the last row is what stays
        self.living, oldest = table.origins.new_full(shape, EMPTY), columns.by_age[:, :held]
        newest = torch.arange(tokens + 1, device=oldest.device) + columns.places
        self.living[0, :, -1 - held : -1], self.living[..., -1] = oldest, newest[:, None]
        scores = table.origins.float() if table.scores is None else table.scores
        self.previous = scores.new_zeros(shape)
        self.previous[0, :, -1 - held : -1] = scores.gather(1, oldest)
        self._living, self._older = self.living.unbind(), self.living[..., :-1].unbind()
        self._cut_previous()

    def views(self, candidates: Candidates, logits: Tensor) -> Iterator[KeyView]:
        """`logits` are [groups, heads of a group, tokens, columns]. Call `advance` after each."""
        by_head = self.living[:-1, :, None].expand(-1, -1, logits.shape[1], -1)
        index = self._columns.arrivals.index.tolist()
        has_sink = logits.shape[-1] > self._columns.origins.shape[1]
        for token, (row, columns) in enumerate(
            zip(logits.unbind(2), by_head.unbind(), strict=True)
        ):
            living, previous = self._living[token], self._previous[token]
            if skip := self.width - self.counts[token]:
                living, previous, columns = (t[..., skip:] for t in (living, previous, columns))
            self._shown, attention = living, partial(_attention, row, columns, has_sink)
            yield KeyView(candidates, living, index[token], token, previous, attention)

    def origins(self) -> Tensor:
        """Of the last view's keys."""
        return self._columns.origins.gather(1, self._shown)

    def advance(self, scores: Tensor, slots: tuple[Tensor, Tensor] | None = None) -> None:
        """`slots` are those of the last view's keys that stay, and those that go, if any do."""
        if scores.dtype is not self.previous.dtype:
            self.previous = self.previous.to(scores.dtype)
            self._cut_previous()
        token = len(self.scores)
        living, carried = self._older[token + 1], self._carried[token + 1]
        kept = self.counts[token] if slots is None else slots[0].shape[1]
        if skip := self.width - 1 - kept:
            living, carried = living[:, skip:], carried[:, skip:]
        if slots is None:
            living.copy_(self._shown)
            carried.copy_(scores)
        else:
            torch.gather(self._shown, 1, slots[0], out=living)
            torch.gather(scores, 1, slots[0], out=carried)
            self.evicted.append((token, slots[1]))
        self.scores.append(scores)
        self.counts.append(kept + 1)

    def _cut_previous(self) -> None:
        self._previous, self._carried = self.previous.unbind(), self.previous[..., :-1].unbind()


class StepwiseEviction:
    """One layer's, in one pass. It changes nothing but its `columns`."""

    def __init__(
        self,
        policy: ScoreBasedPolicy,
        allowance: Allowance,
        cache: LayerCache,
        arrivals: Arrivals,
        recorded: slice,
    ) -> None:
        self._policy, self._allowance, self._recorded = policy, allowance, recorded
        self._cache, self._index = cache, arrivals.index.tolist()
        tables = (segment.table for segment in cache.segments)
        self._seen: list[Tensor] = []
        self.number = cache.layer.number
        self.columns = [ScoredColumns(table, arrivals) for table in tables]

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, logits: list[Tensor]
    ) -> list[Tensor]:
        """Each segment's logits [groups, heads of a group, tokens, columns] → who sees whom."""
        turns, views = [_Turns(own, self._allowance.even) for own in self.columns], []
        for at, (own, segment) in enumerate(zip(self.columns, self._cache.segments, strict=True)):
            inputs = own.origins, queries, own.index, (keys, values)
            candidates = Candidates(self._cache, segment, *inputs)
            views.append(turns[at].views(candidates, logits[at]))
        if self._allowance.even:
            self._evict_by_head(turns[0], views[0])
        else:
            for index, shown in zip(self._index, zip(*views, strict=True), strict=True):
                self._evict_by_layer(
                    turns, [scores_of(self._policy, view) for view in shown], index
                )
        pairs = zip(self.columns, turns, strict=True)
        self._seen = [own.settle(each, self._recorded) for own, each in pairs]
        return self._seen

    def as_decided(self, *_: object) -> list[Tensor]:
        """For a later layer that borrows these keys."""
        return self._seen

    def _evict_by_head(self, turns: _Turns, views: Iterator[KeyView]) -> None:
        table, policy, protected = self.columns[0].table, self._policy, self._allowance.protected
        limit, window = table.limit or 0, table.sliding_window
        slots = torch.arange(turns.width - 1, device=table.origins.device)
        later = slots + 1
        for view in views:
            scores = scores_of(policy, view)
            if turns.counts[-1] <= limit:
                turns.advance(scores)
                continue
            victim = lowest(scores, protected)
            if window:  # a key that the next token cannot see goes instead, and it is the oldest
                victim *= turns.origins()[:, :1] > view.index + 1 - window
            turns.advance(scores, (torch.where(slots < victim, slots, later), victim))

    def _evict_by_layer(self, turns: list[_Turns], scores: list[Tensor], index: int) -> None:
        """Here each segment is one head."""
        window = self.columns[0].table.sliding_window
        origins = [each.origins()[0] for each in turns]
        first = [int(each[0] <= index + 1 - window) if window else 0 for each in origins]
        stays = survivors(
            [each[0, skip:] for each, skip in zip(scores, first, strict=True)],
            [each[skip:] for each, skip in zip(origins, first, strict=True)],
            index,
            self._allowance,
            older_wins=False,
        )
        for own, each, marks, skip in zip(turns, scores, stays, first, strict=True):
            marks = constant_pad_nd(marks, (skip, 0))
            own.advance(each, (marks.nonzero().T, (~marks).nonzero().T))


def _attention(logits: Tensor, columns: Tensor, has_sink: bool) -> Tensor:
    """A model's learned sink is one more logit, which takes its share but is no key."""
    own = logits.gather(2, columns)
    if has_sink:
        return torch.cat([own, logits[..., -1:]], -1).softmax(-1)[..., :-1]
    return own.softmax(-1)


def _stacked(steps: list[Tensor]) -> Tensor:
    """[groups, keys] for each step → [groups, steps, keys], padded at the start."""
    widths = [each.shape[1] for each in steps]
    most = max(widths)
    pairs = zip(steps, widths, strict=True)
    return torch.stack([constant_pad_nd(t, (most - n, 0)) if n < most else t for t, n in pairs], 1)
