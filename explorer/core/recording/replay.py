"""Recomputes the attention of steps that have left the memory budget.

The same passes run again, cut as they were the first time. Passes of other shapes would round
differently, and a near tie between scores could then fall the other way.
"""

from array import array
from bisect import bisect_left
from copy import copy
from math import inf, isclose

import numpy as np

from explorer.core import chunks
from explorer.core.engine import Engine, Snapshot
from explorer.core.forward import Checkpoint
from explorer.core.model.guards import on_device
from explorer.core.plan import Needs
from explorer.core.recording.recorder import record
from explorer.core.recording.trees import LoggedTree, TreeLog
from explorer.core.tried import Pass
from explorer.record.detail import Detail
from explorer.record.info import EMPTY
from explorer.record.records import Records

_MOST_SNAPSHOTS = 16
_FIRST_SPACING = 256  # tokens; it doubles whenever the snapshots are too many or too large
_MOST_RECENT = 6
_RECENT_SPACING = 32
_CHECKED = ("sink_mass", "key_norm", "value_norm", "likeliest_probabilities")
_ROUNDING = 1e-3  # what a compiled step, or another number of threads, may change
_AFTER_A_CHANGE = 1e-5  # the model has changed, so a small difference need not be rounding


class Replayer:
    """Keeps copies of one stream's cache, and runs its passes again from the nearest."""

    def __init__(self, engine: Engine, records: Records, budget: int) -> None:
        """Copies of the cache may take `budget` bytes."""
        self._engine = engine
        self._records = records
        self._budget = budget
        self.snapshots: dict[int, Snapshot] = {}  # by the tokens that had been read
        self.keeps_recent = False  # a few more, close together, for `Stream.resume`
        self._recent: list[Snapshot] = []
        self._spacing = _FIRST_SPACING
        self._trees = TreeLog()
        self._fused = array("q")  # where the passes with fused attention began
        self._compiled_from = inf  # the first step that ran compiled code
        self._cursor: Engine | None = None  # where the last replay stopped
        self._details: dict[int, Detail] = {}  # what it found
        self._revision = engine.model.revision()
        # A user's policy can choose other keys with no effect on the numbers that a trace keeps.
        self._sums = array("d") if engine.spec.has_users_code else None  # two a step

    @property
    def snapshot_bytes(self) -> int:
        return sum(each.cache.allocated_bytes for each in self._all())

    def take_snapshot(self) -> None:
        """Copy the cache if that is due. Call this before a pass's first token is accepted."""
        length = len(self._engine)
        size = self._engine.cache.allocated_bytes
        newest = max((each.length for each in self._all()), default=0)
        if self.keeps_recent and length - newest >= _RECENT_SPACING and 16 * size <= self._budget:
            self._recent = [*self._recent[1 - _MOST_RECENT :], self._engine.snapshot()]
        if length - max(self.snapshots, default=0) < self._spacing or size > self._budget:
            return
        if len(self.snapshots) >= _MOST_SNAPSHOTS or self.snapshot_bytes + size > self._budget:
            self.snapshots = dict(list(self.snapshots.items())[1::2])
            self._spacing *= 2
        else:
            self.snapshots[length] = self._engine.snapshot()

    def latest(self, length: int) -> Snapshot | None:
        """Return the last snapshot that was taken after no more than `length` tokens."""
        earlier = (each for each in self._all() if each.length <= length)
        return max(earlier, key=lambda each: each.length, default=None)

    def _all(self) -> list[Snapshot]:
        return [*self.snapshots.values(), *self._recent]

    def note(self, tried: Pass, details: dict[int, Detail]) -> None:
        """Keep enough of a pass to run it again, and to tell if it then holds the same keys."""
        if tried.outcome.plan.needs.fused:
            self._fused.append(tried.first)
        if tried.is_compiled:
            self._compiled_from = min(self._compiled_from, tried.first)
        if tried.branch_of:
            self._trees.note(*tried.branch_of)
        if self._sums is not None:
            for index in tried.index.tolist():
                self._sums.extend(_sums_of(details[index]) if index in details else (np.nan,) * 2)

    def copy(self, engine: Engine, records: Records) -> "Replayer":
        """Return a replayer for an engine with this one's first tokens. They share snapshots."""
        twin = copy(self)
        length = len(engine)
        vars(twin).update(
            _engine=engine,
            _records=records,
            snapshots={at: each for at, each in self.snapshots.items() if at <= length},
            _recent=[each for each in self._recent if each.length <= length],
            _trees=self._trees.before(length),
            _fused=self._fused[: bisect_left(self._fused, length)],
            _compiled_from=self._compiled_from if self._compiled_from < length else inf,
            _cursor=None,
            _details={},
            _sums=None if self._sums is None else self._sums[: 2 * length],
        )
        return twin

    def details(self, index: int, checkpoint: Checkpoint = None) -> dict[int, Detail]:
        """Return the details of step `index`, and of the neighbours that come with it."""
        if index not in self._details:
            engine = self._nearest(index)
            self._cursor = None
            self._details = {}
            engine.checkpoint = checkpoint
            while not self._details:
                self._run_pass(engine, index)
            self._cursor = engine
        return self._details

    def _nearest(self, index: int) -> Engine:
        snapshot = self.latest(index)
        start = snapshot.length if snapshot else 0
        if self._cursor is not None and start <= len(self._cursor) <= index:
            return self._cursor
        return self._engine.rewound(start, snapshot and snapshot.cache.copy(self._engine.spec))

    def _run_pass(self, engine: Engine, wanted: int) -> None:
        """Run the next pass, and record it if it holds step `wanted`."""
        first = len(engine)
        numbers = self._records.numbers
        if (tree := self._trees.at(first)) is not None:
            self._run_tree(engine, tree, wanted)
            return
        end = first + 1
        while end < len(numbers) and not numbers["starts_pass"][end]:
            end += 1
        tried = self._chain(engine, numbers["token_id"][first:end].tolist(), wanted - first)
        if wanted < end:  # it is not accepted, since its other tokens may be asked for next
            self._record(engine, tried)
        else:
            engine.accept(tried)

    def _run_tree(self, engine: Engine, tree: LoggedTree, wanted: int) -> None:
        tried = engine.attempt(tree.tokens, tree.parents)
        is_wanted = wanted < len(engine) + len(tree.taken)
        if is_wanted:  # the stream may yet take more of the tree, so the cursor stays before it
            engine = engine.copy()
        for node in tree.taken:
            with on_device():
                branch = tried.branch(node, engine.past)
            if is_wanted:
                self._record(engine, branch)
            engine.accept(branch)

    def _chain(self, engine: Engine, tokens: list[int], wanted: int) -> Pass:
        """Try `tokens` as they ran before. `wanted` counts from the first, and may lie beyond."""
        if len(tokens) == 1:
            return engine.step(tokens[0], plainly=len(engine) < self._compiled_from)
        at = bisect_left(self._fused, len(engine))
        fused = len(engine) in self._fused[at : at + 1]
        if wanted >= len(tokens):
            return engine.attempt(tokens, needs=Needs(slice(0, 1), 1, fused))
        # As many neighbours as fit are recorded too, since they are often asked for next.
        size = chunks.longest(engine.cache, fused=False, attended=True)
        start = wanted - wanted % size
        attended = slice(start, min(start + size, len(tokens)))
        return engine.attempt(tokens, needs=Needs(attended, len(tokens), fused, recorded=True))

    def _record(self, engine: Engine, tried: Pass) -> None:
        records = self._records
        steps = tried.index
        again, details = record(records.info, tried)
        before = records.numbers[steps]
        changed = engine.model.revision() != self._revision
        limit = _AFTER_A_CHANGE if changed else _ROUNDING
        same = all(np.allclose(again[name], before[name], limit, limit) for name in _CHECKED)
        if not (same and all(map(self._chose_alike, details, details.values()))):
            cause = "the model has changed since they ran"
            if not changed and self._sums is not None:
                cause = f"{engine.policy.label} depends on more than it is shown, or {cause}"
            raise ValueError(
                f"the attention of steps {steps[0]} to {steps[-1]} was not kept, and cannot be "
                f"recomputed: {cause}. A larger memory_mb keeps more steps"
            )
        self._details |= details

    def _chose_alike(self, index: int, detail: Detail) -> bool:
        """Whether a replayed step holds the keys and the scores that it held at first."""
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
