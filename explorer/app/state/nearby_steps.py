"""What is kept for the screen of the steps that have left a run's memory budget.

Near the playhead that is the chosen head's rows, which are small, and a few whole steps.
"""

from explorer.app.state.head_step import Head, HeadStep
from explorer.record.detail import Detail, Guesses
from explorer.record.info import RunInfo

MAP_ROWS = 128
RECENT_STEPS = 32  # from which all heads are drawn at once
RECOVERED = 64  # steps are recomputed so many at a time


class NearbySteps:
    """The worker changes it while frames are made, so its tables are replaced, never pruned."""

    def __init__(self, info: RunInfo, budget: float, rows_back: int) -> None:
        """Whole steps may take `budget` bytes, but the playhead's own is always kept.

        The screen needs the chosen head's rows of the last `rows_back` steps.
        """
        self._reach = rows_back + 2 * MAP_ROWS  # on each side of the playhead
        self._info, self._budget = info, budget
        self.index, self.head = 0, Head(0, 0)
        self.rows: dict[tuple[int, Head], HeadStep] = {}
        self.whole: dict[int, Detail] = {}
        self.guesses: dict[int, Guesses] = {}  # Lookahead's, which no replay brings back
        self.too_many: set[int] = set()  # whole steps that did not fit, with the playhead here

    @property
    def nbytes(self) -> int:
        return sum(detail.nbytes for detail in self.whole.values())

    def focus(self, index: int, head: Head) -> None:
        if (index, head) != (self.index, self.head):
            self.index, self.head, self.too_many = index, head, set()
            self.rows = {key: row for key, row in self.rows.items() if self.is_near(key[0])}
            self.whole = {at: each for at, each in self.whole.items() if self.is_near(at)}

    def is_near(self, index: int) -> bool:
        return abs(index - self.index) <= self._reach

    def keep_row(self, index: int, detail: Detail) -> None:
        if detail.guesses:
            self.guesses[index] = detail.guesses
        if self.is_near(index):
            self.rows[index, self.head] = HeadStep.of(detail, self._info, self.head)

    def keep(self, details: dict[int, Detail]) -> None:
        for index, detail in details.items():
            self.keep_row(index, detail)
        known, room = self.whole | details, self._budget
        kept: dict[int, Detail] = {}
        for index in sorted(known, key=self._rank):
            room -= known[index].nbytes
            if room < 0 and kept:
                break
            kept[index] = known[index]
        self.whole = kept
        self.too_many |= known.keys() - kept.keys()

    def _rank(self, index: int) -> int:
        """The playhead's step, then those just before it, then those to come, then older ones."""
        back = self.index - index
        return (
            back if 0 <= back < RECENT_STEPS else RECENT_STEPS + (-back if back < 0 else 8 * back)
        )
