"""Everything recorded in one run."""

import operator
import os
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, overload

import numpy as np

from explorer import checks
from explorer.record import archive
from explorer.record.csv_files import write_csv
from explorer.record.detail import Selection, of_group
from explorer.record.info import EMPTY, RunInfo
from explorer.record.records import Records
from explorer.record.step import Step
from explorer.words import size_text

if TYPE_CHECKING:
    import pandas as pd

_LARGEST_MAP = 2e9  # bytes


class Trace:
    """A sequence of steps: `trace[i]` is the Step of token i."""

    def __init__(self, records: Records) -> None:
        self.records = records

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> list[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | list[Step]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        length, index = len(self), operator.index(index)
        if not -length <= index < length:
            raise IndexError(f"the trace has {length} steps, so there is no step {index}")
        index %= length
        return self.records.step(index, self.records.details.get(index))

    def __iter__(self) -> Iterator[Step]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self.records.contents().equals(other.records.contents())

    def __repr__(self) -> str:
        return f"Trace({self.info.model}, {self.info.policy}, {len(self)} steps)"

    @property
    def info(self) -> RunInfo:
        return self.records.info

    @property
    def selection(self) -> Selection | None:
        """What was kept of the prompt and why, if it has been cut."""
        return self.records.selection

    @property
    def token_ids(self) -> np.ndarray:
        return self.records.numbers["token_id"].copy()

    @property
    def text(self) -> str:
        return "".join(self.records.texts[: len(self)])

    @property
    def nll(self) -> np.ndarray:
        """[tokens - 1]: `nll[i]` is the loss of token i + 1, in nats."""
        return self.records.numbers["loss"][1:].copy()

    @property
    def sink_mass(self) -> np.ndarray:
        """[tokens, layers, heads]"""
        return self.records.numbers["sink_mass"].copy()

    @property
    def step_compression(self) -> float:
        """Generated tokens per forward pass that made them; NaN before any is generated."""
        numbers = self.records.numbers
        starts = numbers["starts_pass"][numbers["generated"]]
        return float(len(starts) / starts.sum()) if len(starts) else float("nan")

    @checks.known_keywords
    def attention_map(self, layer: int, head: int, *, queries: slice = slice(None)) -> np.ndarray:
        """[queries, tokens]: one head's attention, by stream index; 0 on evicted and later keys.

        A query whose attention has left the memory budget has a row of NaN.
        """
        layer = self.info.row_of(layer)
        checks.whole("head", head, 0, self.info.heads - 1)
        if not isinstance(queries, slice):
            raise ValueError(f"queries must be a slice, such as slice(-128, None), not {queries!r}")
        tokens = len(self)
        steps = range(tokens)[queries]
        if (size := 4 * len(steps) * tokens) > _LARGEST_MAP:
            raise ValueError(
                f"a map of {len(steps):,} × {tokens:,} takes {size_text(size)}; "
                "ask for fewer rows, such as queries=slice(-128, None)"
            )
        rows = np.zeros((len(steps), tokens), np.float32)
        for row, index in zip(rows, steps, strict=True):
            if (detail := self.records.details.get(index)) is None:
                row[:] = np.nan
                continue
            origins = of_group(detail.origins, layer, self.info.group_of(head))
            real = origins != EMPTY
            row[origins[real]] = np.exp(detail.log_attention(layer, head)[real])
        return rows

    def to_frame(self) -> "pd.DataFrame":
        """One row per token."""
        import pandas as pd

        numbers = self.records.numbers
        columns = ("token_id", "generated", "loss", "cache_tokens", "cache_bytes", "seconds")
        return pd.DataFrame(
            {
                "index": np.arange(len(numbers)),
                "text": self.records.texts[: len(numbers)],
                **{name: numbers[name] for name in columns},
                "sink_mass": numbers["sink_mass"].mean((1, 2)),
            }
        )

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        write_csv(self.to_frame(), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run to one file, for `open_trace`. A failed write leaves an old file whole."""
        archive.save(self.records.contents(), path)


def open_trace(path: str | os.PathLike[str] | IO[bytes]) -> Trace:
    """Read a run that `Trace.save` wrote. It needs no model, and runs no code from the file."""
    contents = archive.load(path)
    budget = sum(detail.nbytes for detail in contents.details.values())
    records = Records(contents.info, contents.labels.__getitem__, budget)
    records.append(contents.numbers, contents.texts, contents.details)
    records.selection, records.baselines = contents.selection, contents.baselines
    records.turns = contents.turns
    records.scored_after = contents.scored_after
    return Trace(records)
