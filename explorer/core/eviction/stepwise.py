"""Lets a policy evict by score after every token, although a whole chunk is read at once.

Within a layer a token's logits do not depend on evictions; only its softmax does. So the matrix
products are done for the chunk, and only the scoring goes token by token.
"""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, constant_pad_nd

from explorer.core.cache.columns import Columns
from explorer.core.eviction.ranking import lowest, survivors
from explorer.core.eviction.view import Candidates, KeyView, scores_of
from explorer.policies.base import Allowance, ScoreBasedPolicy


class Contest:
    """Neighbouring rows of a table that hold equally many keys, followed from token to token."""

    def __init__(self, heads: Sequence[Candidates], logits: Tensor) -> None:
        """`logits` are [rows, heads of a group, tokens, columns], and then any learned sink's."""
        self._heads, self.columns = heads, heads[0].columns
        self.rows, count = slice(heads[0].rows.start, heads[-1].rows.stop), logits.shape[2]
        self._sizes = [each.rows.stop - each.rows.start for each in heads]
        table, length = self.columns.table, len(heads[0].plan.past.tokens)
        held, width = int(table.held[self.rows.start]), self.columns.origins.shape[1]
        listed = self.columns.order[self.rows, -held - count :]
        self.living, self._arriving = listed[:, :held], listed[:, held:].split(1, 1)
        # What takes a share of the attention, but is no key of a view.
        beside = logits[..., width:] if logits.shape[-1] > width else None
        if pins := table.rules.pins:
            self._leave_out_pins(table.pinned(length), pins.has(length + np.arange(count)))
            beside = _with_pins(self.columns, self.rows, logits)
        assert self.columns.previous is not None
        self.scores = self.columns.previous[self.rows].gather(1, self.living)
        self._logits, self._views = logits.unbind(2), list[KeyView]()
        self._beside = [None] * count if beside is None else beside.unbind(2)
        self._slots = torch.arange(held + count, device=logits.device)
        self._history: list[tuple[Tensor, Tensor]] = []

    def _leave_out_pins(self, held: int, arriving: np.ndarray) -> None:
        is_pinned = self.columns.is_pinned[self.rows].gather(1, self.living)
        others = is_pinned.byte().argsort(stable=True)[:, : self.living.shape[1] - held]
        self.living = self.living.gather(1, others)
        pairs = zip(self._arriving, arriving.tolist(), strict=True)
        self._arriving = tuple(each[:, :0] if pinned else each for each, pinned in pairs)

    def score(self, policy: ScoreBasedPolicy, token: int) -> None:
        """Let the next token join the living keys, and score them all."""
        self.living = living = torch.cat([self.living, self._arriving[token]], 1)
        if living.shape[1]:
            previous = constant_pad_nd(self.scores, (0, self._arriving[token].shape[1]))
            shares = _Shares(self._logits[token], living, self._beside[token], self._sizes)
            parts = zip(self._heads, *(shares.split(x) for x in (living, previous)), strict=True)
            self._views = [
                KeyView(heads, own, token, before, partial(shares.of, at))
                for at, (heads, own, before) in enumerate(parts)
            ]
            scores = [scores_of(policy, view) for view in self._views]
            self.scores = scores[0] if len(scores) == 1 else torch.cat(scores)
        self._history.append((living, self.scores))

    def keep(self, slots: Tensor) -> None:
        self.living, self.scores = self.living.gather(1, slots), self.scores.gather(1, slots)

    def drop(self, slot: Tensor) -> None:
        slots = self._slots[: self.living.shape[1] - 1]
        self.keep(slots + (slots >= slot))

    def expired(self, token: int) -> Tensor:
        """[rows, 1]: whether the next token cannot see the oldest key, whatever its score."""
        return self.columns.expiry[self.rows].gather(1, self.living[:, :1]) <= token + 1

    def settle(self) -> None:
        """Write into the columns how long each key lasted, and what it scored."""
        columns, tokens, width = self.columns, len(self._history), self.columns.origins.shape[1]
        livings, scores = zip(*self._history, strict=True)
        living = _stacked([*livings, self.living], width)  # a spare column takes the padding
        turns = torch.arange(1, tokens + 2, device=living.device)[:, None].expand_as(living)
        until = living.new_zeros(len(living), width + 1)
        until.scatter_reduce_(1, living.flatten(1), turns.flatten(1), "amax")
        columns.note_scores(self.rows, living[:, :-1], _stacked(scores, 0))
        until = until[:, :width]
        if columns.table.rules.pins:
            until = until.masked_fill(columns.is_pinned[self.rows], tokens + 1)
        columns.until[self.rows] = until.minimum(columns.expiry[self.rows])
        columns.views += self._views if columns.table.rules.merges else []


def score_each_token(policy: ScoreBasedPolicy, contests: list[Contest]) -> None:
    """One contest is a table's or a layer's. If a layer's heads compete, each has its own."""
    table, tokens = contests[0].columns.table, len(contests[0].columns.arrivals)
    allowance = table.allowance
    assert allowance and table.limit is not None
    for token in range(tokens):
        for contest in contests:
            contest.score(policy, token)
        if not allowance.even:
            _compete(contests, token, allowance)
            continue
        for contest in (each for each in contests if each.living.shape[1] > table.limit):
            victim = lowest(contest.scores, allowance.protected)
            contest.drop(victim * ~contest.expired(token) if table.window else victim)
    for contest in contests:
        contest.settle()


def _compete(heads: list[Contest], token: int, allowance: Allowance) -> None:
    for head in heads:
        if head.columns.table.window and head.living.shape[1] and head.expired(token):
            head.drop(head.living.new_zeros(1, 1))
    origins = [head.columns.origins[head.rows.start, head.living[0]] for head in heads]
    fates = survivors([head.scores[0] for head in heads], origins, allowance, False)
    for head, stays in zip(heads, fates, strict=True):
        head.keep(stays.nonzero().T)


def _with_pins(columns: Columns, rows: slice, logits: Tensor) -> Tensor:
    """[rows, heads of a group, tokens, 1]: one logit for all pinned keys and any learned sink."""
    counted = columns.visible(rows, slice(None)) & columns.is_pinned[rows, None]
    counted = constant_pad_nd(counted, (0, logits.shape[-1] - counted.shape[-1]), True)
    return logits.masked_fill(~counted[:, None], -torch.inf).logsumexp(-1, keepdim=True)


class _Shares:
    """One token's attention, worked out for all rows once any view asks for it."""

    def __init__(
        self, logits: Tensor, living: Tensor, beside: Tensor | None, sizes: list[int]
    ) -> None:
        self._logits, self._living, self._beside, self._sizes = logits, living, beside, sizes

    def split(self, by_row: Tensor) -> Sequence[Tensor]:
        return (by_row,) if len(self._sizes) == 1 else by_row.split(self._sizes)

    def of(self, view: int) -> Tensor:
        return self._all[view]

    @cached_property
    def _all(self) -> Sequence[Tensor]:
        logits = self._logits
        own = logits.gather(2, self._living[:, None].expand(-1, logits.shape[1], -1))
        if self._beside is not None:
            return self.split(torch.cat([own, self._beside], -1).softmax(-1)[..., :-1])
        return self.split(own.softmax(-1))


def _stacked(steps: Sequence[Tensor], blank: int) -> Tensor:
    """[rows, keys] for each step → [rows, steps, keys], padded at the start."""
    most = max(each.shape[1] for each in steps)
    pads = ((each, most - each.shape[1]) for each in steps)
    return torch.stack([constant_pad_nd(x, (n, 0), blank) if n else x for x, n in pads], 1)
