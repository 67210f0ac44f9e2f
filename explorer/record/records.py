"""The store behind a trace: the core appends to it, and the page and the studies read it."""

from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from dataclasses import replace

import numpy as np
import psutil

from explorer.record.archive import Contents
from explorer.record.detail import Detail, Selection
from explorer.record.info import RunInfo
from explorer.record.step import Step
from explorer.words import size_text


def check_room(info: RunInfo, tokens: int) -> None:
    """Refuse a run whose per-token numbers would not fit in the host's memory."""
    needed = tokens * info.number_type().itemsize
    if needed > 1e7 and needed > 0.8 * (free := psutil.virtual_memory().available):
        raise ValueError(
            f"the losses, sink mass and norms of {tokens:,} tokens need {size_text(needed)} on "
            f"this model, and {size_text(free)} is free; use a shorter text"
        )


class Records:
    """One thread may append while others read, since a step counts only once it is whole."""

    def __init__(self, info: RunInfo, label: Callable[[int], str], budget: int) -> None:
        self.info, self.label = info, label
        self.texts: list[str] = []
        self.details: OrderedDict[int, Detail] = OrderedDict()  # the newest that fit in `budget`
        self.selection: Selection | None = None
        self.first_eviction: int | None = None  # the first step that misses a token
        self.baselines: dict[str, np.ndarray] = {}  # a saved run's losses under other policies
        self.turns: list[tuple[int, int]] = []  # in a chat: where each `Speaker` begins
        self.scored_after: dict[str, int] = {}  # where a saved run's perplexity starts, by event
        self.on_drop: Callable[[int, Detail], None] | None = None  # as a step leaves `details`
        self.number_type = info.number_type()
        self._budget = budget
        self._rows = np.empty(0, self.number_type)
        self._detail_bytes = 0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def numbers(self) -> np.ndarray:
        """[tokens], with the fields of `RunInfo.number_type`."""
        length = self._length  # read first: `_rows` is replaced as it grows
        return self._rows[:length]

    @property
    def nbytes(self) -> int:
        return self._detail_bytes + self._rows.nbytes

    def step(self, index: int, detail: Detail | None) -> Step:
        return Step(self.info, self.numbers[: index + 1], self.texts[index], self.label, detail)

    def reserve(self, more: int) -> None:
        end = self._length + more
        if end > len(self._rows):
            check_room(self.info, end)
            rows = np.empty(max(end, self._length * 3 // 2), self.number_type)
            rows[: self._length] = self.numbers
            self._rows = rows

    def append(self, numbers: np.ndarray, texts: list[str], details: dict[int, Detail]) -> None:
        self.reserve(len(numbers))
        end = self._length + len(numbers)
        self._rows[self._length : end] = numbers
        self.texts += texts
        if len(details) < len(numbers):  # those that are kept are the newest, with no gaps
            self.details.clear()
            self._detail_bytes = 0
        self.details.update(details)
        self._detail_bytes += sum(detail.nbytes for detail in details.values())
        if self.first_eviction is None and numbers["evicted"].any():
            self.first_eviction = self._length + int(numbers["evicted"].argmax()) + 1
        self._length = end
        while self._detail_bytes > self._budget and len(self.details) > 1:
            if self.on_drop:
                self.on_drop(*next(iter(self.details.items())))
            self._detail_bytes -= self.details.popitem(last=False)[1].nbytes

    def copy(self) -> "Records":
        """For a fork. Details never change, so both share them."""
        twin = copy(self)
        twin.info = replace(self.info, decoders=list(self.info.decoders))
        twin.texts, twin.details, twin.turns = (
            list(self.texts),
            self.details.copy(),
            list(self.turns),
        )
        twin._rows, twin.on_drop = self.numbers.copy(), None  # noqa: SLF001
        return twin

    def begin_as(self, other: "Records", length: int) -> None:
        """Take the first steps of a run that was the same so far."""
        details = {index: each for index, each in other.details.items() if index < length}
        self.append(other.numbers[:length], other.texts[:length], details)
        self.info.decoders.extend(each for each in other.info.decoders if each["start"] < length)
        if other.selection and other.selection.kept.shape[-1] <= length:
            self.selection = other.selection

    def contents(
        self, length: int | None = None, details: dict[int, Detail] | None = None
    ) -> Contents:
        """Of the whole run, or of its first `length` steps with the `details` given."""
        numbers = self.numbers[:length]
        if details is None:
            steps = range(max(0, len(numbers) - len(self.details)), len(numbers))
            details = {index: kept for index in steps if (kept := self.details.get(index))}
        ids = {*np.unique(numbers["token_id"]), *np.unique(numbers["likeliest_ids"])}
        for guesses in (detail.guesses for detail in details.values() if detail.guesses):
            ids.update(*guesses.grid, *guesses.candidates, *guesses.pool)
        labels = {token: self.label(token) for token in sorted(map(int, ids))}
        texts = self.texts[: len(numbers)]
        turns = [turn for turn in self.turns if turn[0] < len(numbers)]
        return Contents(
            self.info,
            numbers,
            texts,
            labels,
            details,
            self.selection,
            self.baselines,
            turns,
            self.scored_after,
        )
