"""Everything recorded in one run."""

import operator
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, overload

import numpy as np

from explorer.record import archive
from explorer.record.parts import Detail, RunInfo, Selection
from explorer.record.step import Step
from explorer.record.table import write_csv

if TYPE_CHECKING:
    import pandas as pd


class Trace:
    """A sequence of steps: `trace[i]` is the Step of token i.

    One thread may append while others read, since a step counts only once it is whole.
    """

    def __init__(self, info: RunInfo, label: Callable[[int], str], budget: int) -> None:
        self.info = info
        self.selection: Selection | None = None
        self._label = label
        self._budget = budget
        self._rows = np.empty(0, info.figure_type())
        self._texts: list[str] = []
        self._details: OrderedDict[int, Detail] = OrderedDict()
        self._detail_bytes = 0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> list[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | list[Step]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        length, index = self._length, operator.index(index)
        if not -length <= index < length:
            raise IndexError(f"the trace has {length} steps, so there is no step {index}")
        index %= length
        figures = self._figures[: index + 1]
        return Step(self.info, figures, self._texts[index], self._label, self._details.get(index))

    def __iter__(self) -> Iterator[Step]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self._contents().equals(other._contents())

    def __repr__(self) -> str:
        return f"Trace({self.info.model}, {self.info.policy}, {len(self)} steps)"

    @property
    def token_ids(self) -> np.ndarray:
        return self._figures["token_id"].copy()

    @property
    def text(self) -> str:
        return "".join(self._texts[: self._length])

    @property
    def nll(self) -> np.ndarray:
        """[tokens - 1]: `nll[i]` is the loss of token i + 1, in nats."""
        return self._figures["loss"][1:].copy()

    @property
    def sink_mass(self) -> np.ndarray:
        """[tokens, layers, heads]"""
        return self._figures["sink_mass"].copy()

    @property
    def step_compression(self) -> float:
        """Generated tokens per forward pass that made them; NaN before any is generated."""
        figures = self._figures
        starts = figures["starts_pass"][figures["generated"]]
        return float(len(starts) / starts.sum()) if len(starts) else float("nan")

    def to_frame(self) -> "pd.DataFrame":
        """One row per token."""
        import pandas as pd

        figures = self._figures
        columns = ("token_id", "generated", "loss", "cache_tokens", "cache_bytes", "seconds")
        return pd.DataFrame(
            {
                "index": np.arange(len(figures)),
                "text": self._texts[: len(figures)],
                **{name: figures[name] for name in columns},
                "sink_mass": figures["sink_mass"].mean((1, 2)),
            }
        )

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        write_csv(self.to_frame(), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run to one file, for `open_trace`. A failed write leaves an old file whole."""
        archive.save(self._contents(), path)

    # The rest serves the package: the core appends, and the page and the studies read.

    @property
    def _figures(self) -> np.ndarray:
        length = self._length  # read first: `_rows` is replaced as it grows
        return self._rows[:length]

    def _reserve(self, more: int) -> None:
        end = self._length + more
        if end > len(self._rows):
            rows = np.empty(end + end // 2, self._rows.dtype)
            rows[: self._length] = self._figures
            self._rows = rows

    def _select(self, selection: Selection, token_bytes: int) -> None:
        """The prompt was shrunk after its last step."""
        last, held = selection.kept.shape[-1] - 1, int(selection.kept.sum(-1).max())
        self._rows["cache_tokens"][last], self._rows["cache_bytes"][last] = held, held * token_bytes
        self.selection = selection

    def _append(self, figures: np.ndarray, texts: list[str], details: dict[int, Detail]) -> None:
        self._reserve(len(figures))
        end = self._length + len(figures)
        self._rows[self._length : end] = figures
        self._texts += texts
        self._details.update(details)
        self._detail_bytes += sum(detail.nbytes for detail in details.values())
        self._length = end
        while self._detail_bytes > self._budget and len(self._details) > 1:
            self._detail_bytes -= self._details.popitem(last=False)[1].nbytes

    def _contents(self) -> archive.Contents:
        figures = self._figures
        steps = range(max(0, len(figures) - len(self._details)), len(figures))
        details = {index: kept for index in steps if (kept := self._details.get(index))}
        ids = {*np.unique(figures["token_id"]), *np.unique(figures["likeliest_ids"])}
        for guesses in (detail.guesses for detail in details.values() if detail.guesses):
            ids.update(*guesses.grid, *guesses.candidates, *guesses.pool)
        labels = {token: self._label(token) for token in sorted(map(int, ids))}
        texts = self._texts[: len(figures)]
        return archive.Contents(self.info, figures, texts, labels, details, self.selection)


def open_trace(path: str | os.PathLike[str] | IO[bytes]) -> Trace:
    """Read a run that `Trace.save` wrote. It needs no model, and runs no code from the file."""
    contents = archive.load(path)
    budget = sum(detail.nbytes for detail in contents.details.values())
    trace = Trace(contents.info, contents.labels.__getitem__, budget)
    trace._append(contents.figures, contents.texts, contents.details)
    trace.selection = contents.selection
    return trace
