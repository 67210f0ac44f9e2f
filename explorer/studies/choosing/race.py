"""Goes text by text, and drops the candidates that are clearly behind."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import product
from math import ceil

import numpy as np

from explorer.core.checked_model import Model
from explorer.policies import Policy
from explorer.studies import trials
from explorer.studies.choosing import marking, ranking
from explorer.studies.choosing.measuring import Measurement, measure, tokens_in
from explorer.studies.choosing.ranking import Entry
from explorer.studies.choosing.sizing import Sizer
from explorer.studies.choosing.task import Task
from explorer.studies.choosing.workload import Case

FIRST_LOOK = 3  # texts
_GROWTH = 1.25  # of the number of texts, from one look to the next
_TASK = 6  # candidates in one task of an executor's
_WAVE = 16  # texts that it is given at a time
_FINALISTS = 4  # of each budget, whose recall is measured after a race


def in_racing_order(cases: Sequence[Case], by: str) -> list[Case]:
    """The longest, the shortest, the median, the quartiles and so on; last, any that do not rank.

    A cache costs nothing on a short text and much on a long one, so every look must have seen both.
    """
    ranked = [case for case in cases if case.tasks(by)]
    ranked.sort(key=lambda case: -max(task.length for task in case.tasks(by)))
    order, gaps = [0, len(ranked) - 1], [(0, len(ranked) - 1)]
    for low, high in gaps:
        if high - low > 1:
            order.append(middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]
    return [ranked[at] for at in dict.fromkeys(order)] + [x for x in cases if not x.tasks(by)]


def rounds(count: int) -> Iterator[range]:
    """The cases between one look and the next."""
    done = 0
    while done < count:
        yield range(done, done := min(count, max(done + 1, ceil(done * _GROWTH))))


def drop_those_behind(entries: Sequence[Entry], budgets: Sequence[int], by: str, look: int) -> None:
    """A candidate races in the smallest budget that it fits, against all that fit in that.

    One that never passes the budget yields only to another such, so that their best is known.
    """
    judged, behind = set[Entry](), []
    for size, peak in product(sorted(budgets), (True, False)):
        fitting = [x for x in entries if (x.peak_bytes if peak else x.cache_bytes) <= size]
        if pool := [entry for entry in fitting if not entry.dropped_at]:
            rivals = sum(entry.cache_bytes <= size for entry in entries)
            found = ranking.behind(pool, ranking.leader(pool, by), by, look, rivals)
            behind += [entry for entry in found if entry not in judged]
        judged.update(fitting)
    for entry in behind:
        entry.dropped_at = look


class Race:
    """`entries` begin with Dense, which runs to the end."""

    def __init__(
        self,
        model: Model,
        entries: list[Entry],
        cases: list[Case],
        sizer: Sizer,
        executor: Executor | None,
        progress: trials.Progress,
    ) -> None:
        self._model, self._entries, self._cases, self._sizer = model, entries, cases, sizer
        self._executor, self._meter = executor, trials.TokenMeter(progress, 1)

    def run(self, budgets: Sequence[int], by: str, drops: bool) -> Iterator[int]:
        """Yield the number of cases that are done, as it grows. They are `in_racing_order`."""
        measures, look = ["divergence", "answers"] + ["recall"] * (by == "recall"), 0
        quizzed = 0 if by == "recall" else _tokens(self._cases, ["recall"])
        for numbers in rounds(len(self._cases)):
            left, living = _tokens(self._cases[numbers.start :], measures), len(self._living())
            self._meter.expect(living * left + min(living, 1 + _FINALISTS) * quizzed)
            self._measure(self._living(), self._cases[numbers.start : numbers.stop], measures)
            is_ranked = self._cases[numbers.start].tasks(by)
            if drops and is_ranked and numbers.stop >= FIRST_LOOK:
                drop_those_behind(self._entries, budgets, by, look := look + 1)
            yield numbers.stop
        if quizzed:
            asked = self._finalists(budgets, by) if drops else self._entries
            self._meter.expect(len(asked) * quizzed)
            self._measure(asked, self._cases, ["recall"])
        self._meter.expect(0)
        self._meter.add(1)

    def _living(self) -> list[Entry]:
        return [self._entries[0], *(x for x in self._entries[1:] if not x.dropped_at)]

    def _finalists(self, budgets: Sequence[int], by: str) -> list[Entry]:
        found = self._entries[:1]
        for size in budgets:
            pool = [entry for entry in self._living()[1:] if entry.cache_bytes <= size]
            found += ranking.ranked(pool, by)[:_FINALISTS]
        return list(dict.fromkeys(found))

    def _measure(self, entries: list[Entry], cases: list[Case], measures: list[str]) -> None:
        for case, by_entry in self._outcomes(cases, measures, [x.policy for x in entries]):
            for entry, outcomes in zip(entries, by_entry, strict=True):
                self._enter(entry, case, measures, outcomes)

    def _outcomes(
        self, cases: list[Case], measures: list[str], policies: list[Policy]
    ) -> Iterator[tuple[Case, list[list[Measurement]]]]:
        """For each case, by policy, the outcomes of its tasks."""

        def job(case: Case, own: list[Policy]) -> partial[list[list[Measurement]]]:
            return partial(measure, self._model, _tasks(case, measures), own)

        if self._executor is None:
            yield from ((case, job(case, policies)(self._meter.add)) for case in cases)
            return
        shares = [policies[at : at + _TASK] for at in range(0, len(policies), _TASK)]
        for wave in (cases[at : at + _WAVE] for at in range(0, len(cases), _WAVE)):
            pairs, done = list(product(wave, shares)), {}
            for at, found in trials.as_they_finish(self._executor, [job(*x) for x in pairs]):
                done[at] = found
                self._meter.add(len(found) * _tokens([pairs[at][0]], measures))
            in_order = (done[at] for at in range(len(pairs)))
            yield from ((case, [x for _ in shares for x in next(in_order)]) for case in wave)

    def _enter(
        self, entry: Entry, case: Case, measures: list[str], outcomes: list[Measurement]
    ) -> None:
        policy = entry.policy
        of_task = dict(zip(_tasks(case, measures), outcomes, strict=True))
        if "divergence" in measures:
            readings = [of_task[task] for task in case.tasks("divergence")]
            entry.values["divergence"].append(np.concatenate([x.divergences for x in readings]))
            entry.values["perplexity"].append(np.concatenate([x.losses for x in readings]))
            entry.tested += bool(policy.rules.format or policy.rules.knocks) or any(
                each.evicted for each in outcomes
            )
            scores = []
            for question in case.answered:
                reply = of_task[question.task].reply
                answer, score = marking.marked(reply.answer, question.given)
                entry.replies.append((question.name, reply._replace(answer=answer), score))
                scores.append(score)
            entry.values["answers"].append(np.array(scores))
        if "recall" in measures:
            right = case.quiz.scored[of_task[case.quiz].guessed] if case.quiz else []
            recalled = [np.isin(probe.tokens, right).all() for probe in case.probes]
            entry.values["recall"].append(np.array(recalled, float))
        for task, outcome in of_task.items():
            if task in self._sizer.tasks:
                held = self._sizer.served(policy, outcome.cache_bytes)
                entry.cache_bytes = max(entry.cache_bytes, held)
        entry.peak_bytes = max(entry.peak_bytes, entry.cache_bytes)


def _tasks(case: Case, measures: list[str]) -> list[Task]:
    return [task for name in measures for task in case.tasks(name)]


def _tokens(cases: Sequence[Case], measures: list[str]) -> int:
    return sum(tokens_in(_tasks(case, measures)) for case in cases)
