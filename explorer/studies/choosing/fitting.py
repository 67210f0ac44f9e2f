"""`choose(…, fit=True)`: a budget for each head, fitted to texts on which nothing is judged."""

from concurrent.futures import Executor

from explorer.core.checked_model import Model
from explorer.policies import H2O
from explorer.studies import trials
from explorer.studies.budgets.study import budgets_on, widened
from explorer.studies.choosing.candidates import Spec
from explorer.studies.choosing.measuring import with_dense_reply
from explorer.studies.choosing.workload import Case

SHARE_OF_WORK = 0.25  # of a choice's progress
_MOST_TEXTS = 8


def split(cases: list[Case], by: str) -> tuple[list[Case], list[Case]]:
    """Return the cases to fit to, and the others. A case holds all near-copies of its text.

    They take turns by length, so that both get long texts. The first turn is for judging, and goes
    to a case on which policies can be ranked.
    """
    if len(cases) < 2:
        raise ValueError(
            "fit needs at least two texts that are not near-copies: some to fit to, and the others "
            "to judge on. Give several passages"
        )
    in_turn = sorted(cases, key=lambda case: (not case.tasks(by), -case.reading.length))
    fitted_to = in_turn[1::2][:_MOST_TEXTS]
    return fitted_to, [case for case in cases if case not in fitted_to]


def fitted(
    model: Model, cases: list[Case], executor: Executor | None, progress: trials.Progress
) -> Spec:
    """Return H2O with a budget for each head, as a kind that can be sized."""

    def allow_cancelling(_: int) -> None:
        if progress:
            progress(0.0)

    tasks = [
        with_dense_reply(model, task, allow_cancelling) if task.reply.tokens else task
        for task in (widened(case.reading, case.document) for case in cases)
    ]
    budgets = budgets_on(model, tasks, H2O, executor, progress, notes=(), skipped_rows={})
    return Spec(budgets.policy, "Fitted H2O")


def part_of(progress: trials.Progress, start: float, end: float) -> trials.Progress:
    """Return the progress of a stage, which moves `progress` from `start` to `end`."""
    return progress and (lambda share: progress(start + share * (end - start)))
