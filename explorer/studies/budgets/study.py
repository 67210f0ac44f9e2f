"""How much cache each key-value head needs."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from explorer import checks
from explorer.core.checked_model import Model, require_model
from explorer.core.model.supported import without_wrapper
from explorer.core.probes.gradients import Gradients
from explorer.core.probes.head_harm import head_harm
from explorer.policies import H2O, Policy
from explorer.policies.per_head import Maker, maker_of
from explorer.studies import base, copies, trials
from explorer.studies.budgets.result import HeadBudgets
from explorer.studies.choosing.task import Task
from explorer.studies.choosing.workload import reading_of
from explorer.studies.given import Text, Texts, one_or_more
from explorer.studies.texts import Tokenized, for_dense
from explorer.words import counted

_LEAST_SIZE = 8
_SIZES = 11
_GRADIENT_WORK = 5  # the dense and the backward pass take about as long as so many replays


@checks.known_keywords
def head_budgets(
    model: Model,
    texts: Text | Texts,
    policy: Any = H2O,
    *,
    max_tokens: int | None = 1024,
    executor: Executor | None = None,
    progress: trials.Progress = None,
) -> HeadBudgets:
    """Measure what each key-value head would lose under `policy`, at several sizes.

    policy: a class, or a function from a size in tokens to a policy, as in `PerHead`.
    max_tokens: of each text. Fit on texts about as long as those that the cache will serve.

    With an `executor`, each text is one task.
    """
    require_model(model)
    checks.callback("progress", progress)
    maker_of(policy)  # refuses what is no policy, before any text is read
    given, cut = for_dense(model, one_or_more(texts), max_tokens)
    unscored = [text.name for text in given if not len(text.scored(2))]
    usable = given.without({x: f"{x} has no reply to score within max_tokens" for x in unscored})
    if not usable:
        raise ValueError(
            "no token can be scored: of a chat only the replies are, and none begins within "
            "max_tokens"
        )
    distinct = [same[0] for same in copies.grouped(model, usable)]
    tasks = [widened(reading_of(text), text) for text in distinct]
    notes = [cut, *copies.notes(usable, distinct)]
    return budgets_on(model, tasks, policy, executor, progress, notes, usable.skipped_rows)


def widened(reading: Task, text: Tokenized) -> Task:
    """Return a reading in which at least the last two thirds of prose are scored.

    More scored tokens cost little, and a fit to them does better on other texts.
    """
    if text.replies is not None:
        return reading
    first = min(max(1, len(reading.ids) // 3), reading.scored[0])
    return replace(reading, scored=np.arange(first, len(reading.ids)))


def budgets_on(
    model: Model,
    tasks: list[Task],
    policy: Any,
    executor: Executor | None,
    progress: trials.Progress,
    notes: Sequence[str],
    skipped_rows: dict[str, str],
) -> HeadBudgets:
    """Run the study on tasks that all have scored tokens. `notes` end its summary."""
    # The longest comes first, so that a lack of memory shows at once.
    tasks = sorted(tasks, key=lambda task: -len(task.ids))
    policies = _sized_policies(maker_of(policy), tasks)
    largest = list(policies.values())[-1]
    if largest.rules.cuts_prompt:  # no token before the cut can feel it
        tasks = [replace(task, scored=task.scored[task.scored > task.prompt]) for task in tasks]
    trials.check_fit(model, largest, len(tasks[0].ids))
    total = sum(_harms(model, list(policies.values()), tasks, executor, progress))
    scored = sum(len(task.scored) for task in tasks)

    method = base.paragraph(
        f"This is an estimate for {type(largest).__name__}, from {counted(scored, 'token')} of "
        f"{counted(len(tasks), 'text')}; judge it on other texts, with choose.",
        f"The fit helps only for a mean below {max(policies):,} tokens: it takes longer texts to "
        "tell the heads apart beyond that.",
        *notes,
    )
    return HeadBudgets(
        harm=np.asarray(total) / scored,
        sizes=np.array(list(policies)),
        even=policy,
        head_grid=model.head_grid,
        layer_numbers=[layer.number for layer in model.anatomy.layers],
        method=method,
        skipped_rows=skipped_rows,
    )


def _sized_policies(make: Maker, tasks: list[Task]) -> dict[int, Policy]:
    """Return the policy at each size that is to be measured, up to one that keeps everything."""
    largest = max(len(task.ids) for task in tasks)
    if make(largest).rules.cuts_prompt:
        largest = max(task.prompt for task in tasks)
    least = next((size for size in range(_LEAST_SIZE, largest) if _can_make(make, size)), None)
    if least is None:
        raise ValueError(
            f"the texts are too short to tell: the policy would have only {largest} tokens to "
            "choose from, and its smallest cache holds them all"
        )
    sizes = np.unique(np.geomspace(least, largest, _SIZES).round().astype(int))
    return {size: make(size) for size in sizes.tolist()}


def _can_make(make: Maker, size: int) -> bool:
    try:
        make(size)
    except ValueError:
        return False
    return True


def _harms(
    model: Model,
    policies: list[Policy],
    tasks: list[Task],
    executor: Executor | None,
    progress: trials.Progress,
) -> Iterator[np.ndarray]:
    """Yield each task's harm, in the tasks' order, so that their sum is always the same."""
    work = [(_GRADIENT_WORK + len(policies)) * len(task.ids) for task in tasks]
    meter = trials.TokenMeter(progress, sum(work))
    jobs = [partial(_harm, model, policies, task, task is tasks[0]) for task in tasks]
    if executor is None:
        yield from (job(meter.add) for job in jobs)
        return
    waiting: dict[int, np.ndarray] = {}
    turn = 0
    for number, harm in trials.as_they_finish(executor, jobs):
        meter.add(work[number])
        waiting[number] = harm
        while turn in waiting:
            yield waiting.pop(turn)
            turn += 1


def _harm(
    model: Model,
    policies: list[Policy],
    task: Task,
    is_checked: bool,
    note: Callable[[int], None] = lambda _: None,
) -> np.ndarray:
    """Return [layers, groups, sizes], summed over the task's scored tokens."""
    ids = task.ids
    gradients = Gradients(model, without_wrapper(model.hf_model))
    if is_checked:
        gradients.require_backward(ids)
    layers = gradients.of(ids, (task.scored - 1).tolist(), partial(note, 0), is_checked)
    note(_GRADIENT_WORK * len(ids))

    harm = np.zeros((len(layers), model.anatomy.groups, len(policies)))
    for at, policy in enumerate(policies):
        if _keeps_all(policy, task):
            note(len(ids))
        else:
            harm[..., at] = head_harm(model, policy, ids, task.prompt, layers, note)
    return harm


def _keeps_all(policy: Policy, task: Task) -> bool:
    if policy.has_users_sees:
        return False
    offered = task.prompt if policy.rules.cuts_prompt else len(task.ids)
    return offered <= (policy.size or 0)
