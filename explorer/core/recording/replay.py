"""Recomputes the attention of steps that have left the memory budget.

The same passes run again, cut as they were the first time. Passes of other shapes would round
differently, and a near tie between scores could then fall the other way.
"""

from array import array
from bisect import bisect_left
from math import isclose

import numpy as np

from explorer.core.attention.forward import Needs
from explorer.core.cache import chunks
from explorer.core.cache.cache import Cache
from explorer.core.engine import Engine, Tried
from explorer.core.recording.recorder import record
from explorer.core.recording.trees import TreeLog
from explorer.core.speed.step import Checkpoint
from explorer.record.detail import Detail
from explorer.record.info import EMPTY
from explorer.record.records import Records

_MOST_SNAPSHOTS = 16
_FIRST_SPACING = 256  # tokens; it doubles whenever the snapshots are too many or too large
_CHECKED = ("sink_mass", "key_norm", "value_norm", "likeliest_probabilities")
_ROUNDING = 1e-3  # what a compiled step, or another number of threads, may change
_AFTER_A_CHANGE = 1e-5  # the model has changed, so a small difference need not be rounding


class Replayer:
    def __init__(self, engine: Engine, records: Records, budget: int) -> None:
        """Copies of the cache may take `budget` bytes."""
        self._engine, self._records, self._budget = engine, records, budget
        self.snapshots: dict[int, Cache] = {}  # by the tokens that had been read
        self._spacing = _FIRST_SPACING
        self.trees = TreeLog()
        self.fused = array("q")  # where the passes with fused attention began
        self._cursor: Engine | None = None  # where the last replay stopped
        self._details: dict[int, Detail] = {}  # what it found
        self._revision = engine.model.revision()
        # A user's policy can choose other keys with no effect on the numbers that a trace keeps.
        self._sums = None if engine.policy.unwrapped.is_built_in() else array("d")  # two a step

    @property
    def snapshot_bytes(self) -> int:
        return sum(cache.allocated_bytes for cache in self.snapshots.values())

    def take_snapshot(self) -> None:
        """If one is due. Call it before the first token of a pass is accepted."""
        length, size = len(self._engine), self._engine.cache.allocated_bytes
        if length - max(self.snapshots, default=0) < self._spacing or size > self._budget:
            return
        if len(self.snapshots) >= _MOST_SNAPSHOTS or self.snapshot_bytes + size > self._budget:
            self.snapshots = dict(list(self.snapshots.items())[1::2])
            self._spacing *= 2
        else:
            self.snapshots[length] = self._engine.cache.copy()

    def note_choices(self, steps: np.ndarray, details: dict[int, Detail]) -> None:
        """Keep enough of the accepted `steps` to tell whether a replay holds the same keys."""
        if self._sums is not None:
            for index in steps.tolist():
                self._sums.extend(_sums_of(details[index]) if index in details else (np.nan,) * 2)

    def details(self, index: int, checkpoint: Checkpoint = None) -> dict[int, Detail]:
        """Of step `index`, and of the neighbours that come with it."""
        if index not in self._details:
            engine, self._cursor, self._details = self._nearest(index), None, {}
            engine.checkpoint = checkpoint
            while not self._details:
                self._run_pass(engine, index)
            self._cursor = engine
        return self._details

    def _nearest(self, index: int) -> Engine:
        start = max((length for length in self.snapshots if length <= index), default=0)
        if self._cursor is not None and start <= len(self._cursor) <= index:
            return self._cursor
        return self._engine.rewound(start, self.snapshots[start].copy() if start else None)

    def _run_pass(self, engine: Engine, wanted: int) -> None:
        """Run the next pass. If it holds step `wanted`, record that and do not accept the pass."""
        first, numbers = len(engine), self._records.numbers
        if (tree := self.trees.at(first)) is not None:
            tried: Tried = engine.attempt(tree[0].tolist(), tree[1].tolist())
            parts = [slice(row, row + 1) for row in np.flatnonzero(tree[2]).tolist()]
            end = first + len(parts)
        else:
            end = first + 1
            while end < len(numbers) and not numbers["starts_pass"][end]:
                end += 1
            tried = self._chain(engine, numbers["token_id"][first:end].tolist(), wanted - first)
            parts = [slice(0, end - first)]
        for rows in parts:
            if wanted < end:
                self._record(engine, tried, rows)
            else:
                engine.accept(tried, rows)
        selection = self._records.selection
        if selection and first < len(engine) == selection.kept.shape[-1]:
            engine.cache.cut(selection.kept)

    def _chain(self, engine: Engine, tokens: list[int], row: int) -> Tried:
        if len(tokens) == 1:
            return engine.step(tokens[0])
        at = bisect_left(self.fused, len(engine))
        fused = len(engine) in self.fused[at : at + 1]
        if row >= len(tokens):
            return engine.attempt(tokens, needs=Needs(slice(0, 1), 1, fused))
        # As many neighbours as fit are recorded too, since they are often asked for next.
        size = chunks.longest(engine.anatomy, engine.cache, fused=False, recorded=True)
        recorded = slice(row - row % size, min(row - row % size + size, len(tokens)))
        return engine.attempt(tokens, needs=Needs(recorded, len(tokens), fused))

    def _record(self, engine: Engine, tried: Tried, rows: slice) -> None:
        records, steps = self._records, tried.index[rows]
        again, details = record(records, engine, tried, rows)
        before, changed = records.numbers[steps], engine.model.revision() != self._revision
        limit = _AFTER_A_CHANGE if changed else _ROUNDING
        same = all(np.allclose(again[name], before[name], limit, limit) for name in _CHECKED)
        if not (same and all(map(self._chose_alike, details.items()))):
            cause = "the model has changed since they ran"
            if not changed and self._sums is not None:
                cause = f"{engine.policy.label} depends on more than it is shown, or {cause}"
            raise ValueError(
                f"the attention of steps {steps[0]} to {steps[-1]} was not kept, and cannot be "
                f"recomputed: {cause}. A larger memory_mb keeps more steps"
            )
        self._details |= details

    def _chose_alike(self, step: tuple[int, Detail]) -> bool:
        index, detail = step
        if self._sums is None or np.isnan(self._sums[2 * index]):
            return True
        origins, scores = _sums_of(detail)
        first_origins, first_scores = self._sums[2 * index : 2 * index + 2]
        return origins == first_origins and isclose(scores, first_scores, rel_tol=1e-4)


def _sums_of(detail: Detail) -> tuple[float, float]:
    """Return sums of a step's stream indices and of its scores. Padding adds nothing."""
    held = detail.origins != EMPTY
    scores = np.zeros(1) if detail.scores is None else detail.scores
    counted = np.isfinite(scores) & held
    sizes = np.abs(np.where(counted, scores, 0), dtype=np.float64)
    return float(np.square(detail.origins[held], dtype=np.float64).sum()), float(sizes.sum())
