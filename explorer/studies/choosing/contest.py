"""Runs the entries of a choice, and makes the result of their scores."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import pandas as pd

from explorer.core import limits
from explorer.serving.base import Serving
from explorer.studies import base, trials
from explorer.studies.choosing import harm, ranking, tables, verdict
from explorer.studies.choosing.field import Field
from explorer.studies.choosing.race import Race, in_racing_order
from explorer.studies.choosing.ranking import Entry
from explorer.studies.choosing.result import Choice
from explorer.studies.choosing.sizing import Sizer
from explorer.studies.choosing.workload import Case
from explorer.words import counted, listed, size_text

_MOST_NAMED = 5  # of those left out
_SEARCHED = 8  # texts on which larger budgets are tried

Pools = dict[float, list[Entry]]  # by megabytes, the entries that fit


@dataclass
class Remarks:
    """What a result must say of its texts."""

    unread: str  # the paragraph with which it opens, if any text was left out, cut or shortened
    fit: str  # the paragraph on a fitted policy, if there is one
    method: list[str]
    skipped_rows: dict[str, str]


class Contest:
    def __init__(
        self, field: Field, budgets: dict[float, int], by: str, cases: list[Case], remarks: Remarks
    ) -> None:
        """`budgets` has the bytes of each number of megabytes, smallest first."""
        self._field = field
        self._budgets = budgets
        self._by = by
        self._remarks = remarks
        self._entries = field.entries([*budgets.values()])
        self._left_out = field.finder.left_out
        self._cases = in_racing_order(_evidence(cases, self._entries, field.sizer, by), by)
        self._idle = len(cases) - len(self._cases)
        self._harmless: Entry | None = None

    def run(
        self,
        drops: bool,
        executor: Executor | None,
        progress: trials.Progress,
        on_result: Callable[[Choice], object] | None,
    ) -> Choice:
        model, sizer = self._field.model, self._field.sizer
        race = Race(model, self._entries, self._cases, sizer, executor, progress)
        for done in race.run([*self._budgets.values()], self._by, drops):
            if on_result and any(self._pools().values()):
                on_result(self._result(done))
        if not any(self._pools().values()):
            smallest = min(self._entries[1:] or self._entries, key=lambda x: x.cache_bytes)
            least = verdict.least_budget(smallest.policy, smallest.cache_bytes)
            raise ValueError(f"{least}. Every policy outgrew budget_mb as it ran")
        # The search reports no further progress, but can still be cancelled.
        self._harmless = self._least_harmless(executor, progress and (lambda _: progress(1.0)))
        return self._result(None)

    def _pools(self) -> Pools:
        return {
            mb: [entry for entry in self._entries if entry.cache_bytes <= most]
            for mb, most in self._budgets.items()
        }

    def _harms(self, entry: Entry) -> bool:
        return harm.is_serious(entry, self._entries[0], self._by)

    def _least_harmless(self, executor: Executor | None, progress: trials.Progress) -> Entry | None:
        """If all in some budget do serious harm, return the smallest found that does not."""
        pools = self._pools()
        ruinous = [mb for mb, pool in pools.items() if pool and all(map(self._harms, pool))]
        if not ruinous:
            return None
        ranked = ranking.ranked(pools[ruinous[-1]], self._by)
        cases = self._cases[:_SEARCHED]
        if self._by != "recall":
            cases = [replace(case, quiz=None, probes=[]) for case in cases]
        tried = [entry.policy for entry in self._entries]

        def harmless_within(most: int) -> list[Entry]:
            dense, *others = self._field.larger(most, ranked)
            if not (new := [entry for entry in others if entry.policy not in tried]):
                return []
            tried.extend(entry.policy for entry in new)
            model, sizer = self._field.model, self._field.sizer
            race = Race(model, [dense, *new], cases, sizer, executor, progress)
            list(race.run([most], self._by, drops=False))
            fitting = [entry for entry in new if entry.cache_bytes <= most]
            return [entry for entry in fitting if not harm.is_serious(entry, dense, self._by)]

        harmless = [entry for entry in self._entries if not self._harms(entry)]
        smallest = min(harmless, key=lambda entry: entry.cache_bytes)
        return harm.least_harmless(self._budgets[ruinous[-1]], smallest, harmless_within)

    def _result(self, done: int | None) -> Choice:
        """`done` is the number of cases so far, or None at the end."""
        pools = self._pools()
        left_out = dict(self._left_out)
        for entry in self._entries[1:]:
            if entry.cache_bytes > max(self._budgets.values()):
                left_out[entry.label] = f"it grew to {size_text(entry.cache_bytes)} as it ran"
        best = {mb: ranking.leader(pool, self._by) for mb, pool in pools.items() if pool}
        if done is None:
            summary = "\n".join(filter(None, self._paragraphs(pools, left_out)))
        else:
            leading = ", ".join(dict.fromkeys(entry.label for entry in best.values()))
            summary = (
                f"So far, after {done:,} of {counted(len(self._cases), 'text')}, there is no "
                f"winner. The lead is with {leading}."
            )
        rows = tables.policy_rows(self._entries[0], pools, self._by, is_final=done is None)
        return Choice(
            summary=summary,
            best=best[max(best)].policy,
            best_by_budget={mb: entry.policy for mb, entry in best.items()},
            serving=self._serving(best) if done is None else {},
            left_out=left_out,
            skipped_rows=self._remarks.skipped_rows,
            facts=tables.facts(list(rows), self._cases),
            replies=tables.replies(list(rows)),
            _table=pd.DataFrame(rows.values()),
            _entries=[entry.snapshot() for entry in rows],
            _documents=[case.document.name for case in self._cases],
            _done=done,
        )

    def _serving(self, best: dict[float, Entry]) -> dict[float, Serving]:
        model, sizer = self._field.model, self._field.sizer
        is_partial = bool(self._remarks.unread)
        advised = {mb: entry.policy for mb, entry in best.items() if not self._harms(entry)}
        found = {
            mb: verdict.engine_options(x, model, sizer, is_partial) for mb, x in advised.items()
        }
        return {mb: options for mb, options in found.items() if options}

    def _paragraphs(self, pools: Pools, left_out: dict[str, str]) -> Iterator[str]:
        yield self._remarks.unread
        for mb, pool in pools.items():
            yield from self._finding(self._budgets[mb], pool)
        yield verdict.where_cut(self._cases)
        yield self._remarks.fit
        yield base.paragraph(*verdict.doubts(self._entries, self._by, self._cases, self._idle))
        yield base.paragraph(*self._method(left_out))

    def _finding(self, most: int, pool: list[Entry]) -> Iterator[str]:
        """Yield what was found for one budget. An engine's flags are a paragraph of their own."""
        dense, by, sizer = self._entries[0], self._by, self._field.sizer
        if not pool:
            yield f"No policy runs within {size_text(most)}: {self._field.least_budget()}."
            return
        best = ranking.leader(pool, by)
        growth = list(verdict.growth(most, pool, by, sizer))
        if self._harms(best):
            sound = [entry for entry in pool if not self._harms(entry)]
            harmless = ranking.leader(sound, by) if sound else self._harmless or dense
            yield base.paragraph(verdict.warning(most, pool, dense, by, harmless), *growth)
            return
        is_partial = bool(self._remarks.unread)
        advice = base.paragraph(verdict.advice(most, pool, dense, by, is_partial), *growth)
        served = verdict.serving(best.policy, self._field.model, sizer, is_partial)
        yield from [advice, served] if sizer.engine else [base.paragraph(advice, served)]

    def _method(self, left_out: dict[str, str]) -> Iterator[str]:
        model, sizer = self._field.model, self._field.sizer
        yield from verdict.method(self._entries, self._by, self._cases)
        yield verdict.overreach(self._entries, model, sizer)
        yield from self._remarks.method
        if sizer.kv_dtype != model.dtype:
            yield (
                f"Bytes are counted in {sizer.kv_dtype}, but the scores are from runs in "
                f"{model.dtype}."
            )
        elif sizer.kv_dtype == "float32":
            yield (
                "Bytes are counted in float32, in which the model runs. For a cache in half "
                "precision, set kv_dtype."
            )
        other_kinds = self._field.finder.other_kinds
        if sizer.engine and other_kinds:
            yield f"No other kind is tried, as {sizer.engine.name} can only {sizer.engine.can}."
        explained = {self._entries[0].kind, *other_kinds}
        if missing := [f"“{name}”" for name in left_out if name not in explained]:
            yield f"Left out, as too large or unable to run: {listed(missing, _MOST_NAMED)}."
        yield base.stale_note(model, (entry.policy for entry in self._entries))
        yield from limits.describe(model.anatomy)


def _evidence(cases: list[Case], entries: list[Entry], sizer: Sizer, by: str) -> list[Case]:
    """Without the cases from which none evicts, which would only dilute the others."""
    ranked, telling = [case for case in cases if case.tasks(by)], set[Case]()
    for entry in entries:
        pairs = [(case, task) for case in cases if case not in telling for task in case.all_tasks]
        evicts = sizer.evicts(entry.policy, [task for _, task in pairs])
        telling.update(case for (case, _), each in zip(pairs, evicts, strict=True) if each)
    return [case for case in cases if case in telling] if telling.intersection(ranked) else cases
