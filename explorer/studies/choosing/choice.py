"""`choose`: every kind of policy, sized to a budget and scored on the user's own texts."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks, serving
from explorer.core import limits
from explorer.core.checked_model import Model, require_model
from explorer.plots.choice import choice_figure
from explorer.policies import Dense, Policy
from explorer.studies import base, trials
from explorer.studies.choosing import ranking, tables, verdict
from explorer.studies.choosing.candidates import (
    Candidate,
    Finder,
    PolicySpec,
    formats_from,
    specs_from,
)
from explorer.studies.choosing.race import Race, in_racing_order
from explorer.studies.choosing.ranking import Entry
from explorer.studies.choosing.sizing import Sizer
from explorer.studies.choosing.workload import Case, Workload
from explorer.studies.given import Texts, given_texts
from explorer.studies.replies import Asking
from explorer.studies.texts import Corpus, tokenized
from explorer.words import listed, size_text

_SHORTEST = 16  # tokens of a text
_MOST_NAMED = 8  # of those left out


@dataclass(repr=False, eq=False)
class Choice(base.Result):
    summary: str
    best: Policy  # within the largest budget
    best_by_budget: dict[float, Policy]  # by megabytes
    policies: dict[str, Policy]  # all that were measured, by their label in the table
    left_out: dict[str, str]  # why a kind was not
    skipped_rows: dict[str, str]  # why a row of the texts was not, by the row's name
    facts: pd.DataFrame  # policy, document, depth, distance, recalled
    replies: pd.DataFrame  # policy, document, reply, score, cut_off
    _table: pd.DataFrame
    _kinds: list[str]

    def to_frame(self) -> pd.DataFrame:
        """One row per policy: Dense first, then by budget, the best first."""
        return self._table.copy()

    def figure(self) -> Figure:
        stored = (policy.rules.format for policy in self.policies.values())
        table = self._table.assign(kind=self._kinds, format=[x.name if x else "" for x in stored])
        return choice_figure(table, self.facts, several=len(self.best_by_budget) > 1)


@checks.known_keywords
def choose(
    model: Model,
    texts: Texts,
    budget_mb: float | Sequence[float],
    *,
    policies: Sequence[PolicySpec] | None = None,
    formats: Sequence[str] | None = None,
    bits: Sequence[int] | None = None,
    kv_dtype: str | None = None,
    engine: str | None = None,
    by: str | None = None,
    race: bool = True,
    max_tokens: int | None = None,
    new_tokens: int | None = None,
    reply_tokens: int | None = None,
    template_options: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    progress: trials.Progress = None,
    on_result: Callable[[Choice], object] | None = None,
) -> Choice:
    """Find the policy to run on texts like these, with `budget_mb` for the cache.

    texts: a list, or the path of a folder, a text, or a file of rows: texts, questions or chats.
    policies: classes, or functions of a size in tokens, are sized to the budget, and tried in each
        of `formats` too. A policy object runs as it is. By default all classes, your own included.
    bits: 8 and 4 name formats too: plain ones, or the engine's nearest.
    kv_dtype: the precision in which an unrounded cache's bytes are counted.
    engine: try only what this serving engine runs, and count bytes as it does.
    by: "divergence", "perplexity", "recall" or "answers". By default answers, if there are any.
    race: drop a candidate as soon as it is clearly behind.
    max_tokens: each text is cut to so many; by default to the model's trained length.
    new_tokens: how many are scored: by default a text's last 128, and all of a chat's replies.
    reply_tokens: the most that the model may write in one reply, with its thinking.
    template_options: for the chat template, such as {"enable_thinking": False}.
    on_result: called with the result so far, as the race goes.
    """
    budgets, specs = _budgets(budget_mb), specs_from(policies)
    server = None if engine is None else serving.engine_named(engine)
    stored = formats_from(require_model(model), formats, bits, server)
    if (formats or bits) and all(isinstance(spec, Policy) for spec in specs):
        raise ValueError(
            "formats and bits apply only to policies that are sized, such as Sink. One that is "
            "given with its size runs as it is: wrap it in Quantized"
        )
    checks.callback("on_result", on_result)
    checks.one_of("race", race, (True, False))
    if new_tokens is not None:
        checks.whole("new_tokens", new_tokens, 1)
    if by is not None:
        checks.one_of("by", by, ranking.MEASURES)
    asking = Asking.of(model, reply_tokens, template_options)
    documents = _documents(model, texts, max_tokens, asking)
    workload = Workload(model, documents, new_tokens, asking)
    by = by or ("answers" if "answers" in workload.measures else "divergence")
    if by not in workload.measures:
        lack = "no text has a question" if by == "answers" else "the texts have no room for facts"
        raise ValueError(f"policies cannot be ranked by {by}: {lack}")

    sizer = Sizer(model, workload, kv_dtype, server)
    finder = Finder(model, sizer, workload.system)
    sized = [x for size in budgets.values() for x in finder.within(size, specs, stored)]
    if not sized:
        raise _nothing_fits(finder.left_out)
    entries = _entries(model, sized, sizer)
    cases = in_racing_order(_evidence(workload.cases, entries, sizer, by), by)
    contest = _Contest(model, budgets, by, entries, cases, workload, sizer, finder.left_out)
    for done in Race(model, entries, cases, sizer, executor, progress).run(
        [*budgets.values()], by, race
    ):
        if on_result and contest.has_winner:
            on_result(contest.result(done))
    return contest.result()


@dataclass
class _Contest:
    model: Model
    budgets: dict[float, int]
    by: str
    entries: list[Entry]
    cases: list[Case]
    workload: Workload
    sizer: Sizer
    left_out: dict[str, str]

    @property
    def has_winner(self) -> bool:
        return any(entry.cache_bytes <= max(self.budgets.values()) for entry in self.entries)

    def result(self, done: int | None = None) -> Choice:
        """`done` is the number of cases so far, or None at the end."""
        dense, left_out, budgets = self.entries[0], dict(self.left_out), self.budgets
        for entry in self.entries[1:]:
            if entry.cache_bytes > max(budgets.values()):
                left_out[entry.label] = f"it grew to {size_text(entry.cache_bytes)} as it ran"
        if not self.has_winner:
            raise _nothing_fits(left_out)
        fitting = {mb: [x for x in self.entries if x.cache_bytes <= budgets[mb]] for mb in budgets}
        best = {mb: ranking.leader(pool, self.by) for mb, pool in fitting.items() if pool}
        if done is None:
            summary = "\n".join(filter(None, self._paragraphs(fitting, left_out)))
        else:
            leading = ", ".join(dict.fromkeys(entry.label for entry in best.values()))
            summary = (
                f"So far, after {done:,} of {len(self.cases):,} texts, the lead is with {leading}."
            )
        rows = tables.policy_rows(dense, fitting, self.by)
        return Choice(
            summary=summary,
            best=best[max(best)].policy,
            best_by_budget={mb: entry.policy for mb, entry in best.items()},
            policies={entry.label: entry.policy for entry in rows},
            left_out=left_out,
            skipped_rows=self.workload.skipped_rows,
            facts=tables.facts(list(rows), self.cases),
            replies=tables.replies(list(rows)),
            _table=pd.DataFrame(rows.values()),
            _kinds=[entry.kind for entry in rows],
        )

    def _paragraphs(self, fitting: dict[float, list[Entry]], left_out: dict[str, str]) -> list[str]:
        model, entries, by, sizer, found = self.model, self.entries, self.by, self.sizer, []
        for mb, pool in fitting.items():
            finding = verdict.at_budget(self.budgets[mb], pool, entries[0], by, sizer)
            served = verdict.serving(ranking.leader(pool, by).policy, model, sizer) if pool else ""
            found += [finding, served] if sizer.engine else [base.paragraph(finding, served)]
        idle = len(self.workload.cases) - len(self.cases)
        method = [*verdict.method(entries, by, self.cases), *self.workload.notes]
        if sizer.kv_dtype != model.dtype:
            counted = f"Bytes are counted in {sizer.kv_dtype}"
            method.append(f"{counted}, but the scores are from runs in {model.dtype}.")
        if missing := [f"“{name}”" for name in left_out if name != entries[0].label]:
            method.append(
                f"Left out, as too large or unable to run: {listed(missing, _MOST_NAMED)}."
            )
        stale = base.stale_note(model, (entry.policy for entry in entries))
        return [
            *found,
            base.paragraph(*verdict.doubts(entries, by, self.cases, idle)),
            base.paragraph(*method, stale, *limits.describe(model.anatomy)),
        ]


def _budgets(given: Any) -> dict[float, int]:
    """Megabytes to bytes, smallest first."""
    sizes = [given] if isinstance(given, Real) or np.ndim(given) != 1 or not len(given) else given
    return {
        mb: round(mb * 1e6) for mb in sorted({checks.number("budget_mb", x, 1e-6) for x in sizes})
    }


def _documents(model: Model, texts: Texts, max_tokens: int | None, asking: Asking) -> Corpus:
    trained = model.trained_length
    most = trained if max_tokens is None else max_tokens
    found = tokenized(model, given_texts(texts), most, _SHORTEST, asking.template_options)
    if trained and max(len(each.ids) for each in found) > trained:
        raise ValueError(
            f"max_tokens may be at most the model's trained length of {trained:,}: past that the "
            "dense cache itself fails, and is no yardstick"
        )
    if asking.template_options and not any(x.given.messages or x.given.answers for x in found):
        raise ValueError("template_options apply only to chats, and to rows with a question")
    return found


def _nothing_fits(left_out: dict[str, str]) -> ValueError:
    telling = sorted(dict.fromkeys(left_out.values()), key=lambda why: "it can only" in why)
    reasons = "; ".join(telling[:4])
    return ValueError(f"no policy can run within budget_mb: {reasons}")


def _entries(model: Model, sized: list[Candidate], sizer: Sizer) -> list[Entry]:
    """Dense, and then each policy once."""
    candidates = [Candidate(Dense(), "Dense"), *sized]
    distinct, entries = base.require_policies(model, [x.policy for x in candidates]), []
    for policy, label in zip(distinct, base.labels_of(distinct), strict=True):
        kind = next(each.kind for each in candidates if each.policy == policy)
        held = sizer.bytes(policy)
        entries.append(Entry(label, policy, kind, held, max(held, sizer.peak(policy))))
    return entries


def _evidence(cases: list[Case], entries: list[Entry], sizer: Sizer, by: str) -> list[Case]:
    """Without the cases from which none evicts, which would only dilute the others."""
    ranked, telling = [case for case in cases if case.tasks(by)], set[Case]()
    for entry in entries:
        pairs = [(case, task) for case in cases if case not in telling for task in case.all_tasks]
        evicts = sizer.evicts(entry.policy, [task for _, task in pairs])
        telling.update(case for (case, _), each in zip(pairs, evicts, strict=True) if each)
    return [case for case in cases if case in telling] if telling.intersection(ranked) else cases
