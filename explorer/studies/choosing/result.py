"""What `choose` returns."""

from dataclasses import dataclass, replace

import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.plots.choice import choice_figure
from explorer.policies import Policy
from explorer.serving.base import Serving
from explorer.studies import base
from explorer.studies.choosing import tables
from explorer.studies.choosing.ranking import Entry
from explorer.words import counted


@dataclass(repr=False, eq=False)
class Choice(base.Result):
    summary: str
    best: Policy  # within the largest budget; until the study has finished, just the leader
    best_by_budget: dict[float, Policy]  # by megabytes
    serving: dict[float, Serving]  # likewise: the engine's flags for each winner that is advised
    left_out: dict[str, str]  # why a kind was not measured
    skipped_rows: dict[str, str]  # why a row of the texts was not, by the row's name
    facts: pd.DataFrame  # policy, document, depth, distance, recalled
    replies: pd.DataFrame  # policy, document, reply, score, cut_off
    _table: pd.DataFrame
    _entries: list[Entry]  # in the table's order
    _documents: list[str]  # their names, in racing order
    _done: int | None  # how many of those have been run, or None at the end

    @property
    def policies(self) -> dict[str, Policy]:
        """All that were measured, by their label in the table."""
        return {entry.label: entry.policy for entry in self._entries}

    @property
    def by_text(self) -> pd.DataFrame:
        """Each policy's figures on each text that it has run."""
        return tables.by_text(self._entries, self._documents)

    def between(self, first: str, second: str) -> pd.DataFrame:
        """Compare two policies, given by their labels, with paired 95% intervals.

        A gap is `first` less `second`, and a ratio is `first` divided by `second`.
        """
        entries = {entry.label: entry for entry in self._entries}
        checks.one_of("first", first, entries)
        checks.one_of("second", second, entries)
        return tables.between(entries[first], entries[second])

    def stopped(self) -> "Choice":
        """Return a result so far as it stands once its study is stopped. A final one stays."""
        if self._done is None:
            return self
        summary = (
            f"The study was stopped after {self._done:,} of "
            f"{counted(len(self._documents), 'text')}, so there is no winner."
        )
        standings = self._table["standing"].replace(tables.UNFINISHED, "stopped")
        return replace(self, summary=summary, _table=self._table.assign(standing=standings))

    def to_frame(self) -> pd.DataFrame:
        """One row per policy: Dense first, then by budget, the best first."""
        return self._table.copy()

    def in_words(self) -> pd.DataFrame:
        """A score that rests on fewer texts than its row says on how many."""
        words, table = super().in_words(), self._table
        for measure in filter(table.__contains__, ("recall", "answers")):
            counts = table[f"{measure}_texts"]
            is_fewer = table[measure].notna() & (counts < table["texts"])
            notes = counts.map(lambda count: f" in {counted(count, 'text')}")
            words[measure] += notes.where(is_fewer, "")
            del words[f"{measure} texts"]
        return words

    def figure(self) -> Figure:
        stored = (entry.policy.rules.format for entry in self._entries)
        table = self._table.assign(
            kind=[entry.kind for entry in self._entries],
            format=[each.name if each else "" for each in stored],
        )
        return choice_figure(table, self.facts, several=len(self.best_by_budget) > 1)
