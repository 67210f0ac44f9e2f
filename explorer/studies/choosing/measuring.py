"""Runs several policies over some tasks, beside the dense run."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.core import batching
from explorer.core.batching import Job
from explorer.core.cache.cache import SIZES
from explorer.core.checked_model import Model
from explorer.core.divergence import Predictions, scored
from explorer.core.engine import Engine
from explorer.core.forward import Run
from explorer.core.model.guards import on_device
from explorer.core.shared_past import SharedPast, unchanged_tokens
from explorer.core.tried import Pass
from explorer.policies import Dense, Policy
from explorer.studies import replies
from explorer.studies.choosing.task import Task
from explorer.text.thoughts import Reply

Note = Callable[[int], None]  # is told of tokens as they are read


class Measurement(NamedTuple):
    """How one policy did on a task. Arrays are by scored token."""

    losses: np.ndarray
    divergences: np.ndarray  # from the dense run
    guessed: np.ndarray  # whether the token was the likeliest
    reply: Reply
    written: list[int]  # the reply's tokens, with any that ended it
    cache_bytes: int  # the most that was held, once any prompt had been cut
    evicted: bool  # before the last token that counts


def measure(
    model: Model, tasks: Sequence[Task], policies: Sequence[Policy], note: Note = lambda _: None
) -> list[list[Measurement]]:
    """Return by policy the outcome of each task."""
    found: dict[Task, list[Measurement]] = {}
    for sharing in by_prompt(tasks):
        by_policy = _measure_sharing(model, sharing, policies, note)
        found |= zip(sharing, map(list, zip(*by_policy, strict=True)), strict=True)
    return [[found[task][number] for task in tasks] for number in range(len(policies))]


def by_prompt(tasks: Sequence[Task]) -> list[list[Task]]:
    """Group the tasks that have the same prompt."""
    groups: dict[tuple[int, ...], list[Task]] = {}
    for task in tasks:
        groups.setdefault(tuple(task.ids[: task.prompt]), []).append(task)
    return list(groups.values())


def tokens_in(tasks: Sequence[Task]) -> int:
    """Return at most how many tokens one policy reads and writes for these tasks."""
    shared = sum(sharing[0].prompt * (len(sharing) - 1) for sharing in by_prompt(tasks))
    return sum(task.length for task in tasks) - shared


def with_dense_reply(model: Model, task: Task, note: Note = lambda _: None) -> Task:
    """Return the task in which any reply of Dense's has been written."""
    if not task.dense_writes:
        return task
    [[outcome]] = measure(model, [task.dense_writes], [Dense()], note)
    return task.followed_by(outcome.written)


def _measure_sharing(
    model: Model, tasks: list[Task], policies: Sequence[Policy], note: Note
) -> list[list[Measurement]]:
    """Each policy reads the tasks' prompt once. Those of one format share that until they evict."""
    wanted = list(policies)
    needs_dense = any(len(task.scored) or task.dense_writes for task in tasks)
    if needs_dense and Dense() not in wanted:
        wanted.append(Dense())
    runs = {number: _Run(model, policy, tasks, note) for number, policy in enumerate(wanted)}
    order = sorted(runs, key=lambda at: (runs[at].format, wanted[at] != Dense(), -runs[at].common))
    pasts: dict[str, SharedPast] = {}
    dense: dict[Task, Predictions] = {}

    def begun(number: int) -> _Run:
        run = runs.pop(number)  # so that its cache goes when it ends
        if run.format not in pasts:
            pasts.clear()  # only one is alive at a time
            pasts[run.format] = SharedPast()
        run.begin(pasts[run.format])
        return run

    # The dense run comes first and alone, since the others are measured against it as they go.
    found: list[Measurement] = []
    if needs_dense:
        tasks, found = _measure_dense(begun(order[0]), tasks, dense)
    later = order[1:] if needs_dense else order
    found += batching.run(job for number in later for job in begun(number).jobs(tasks, dense))
    starts = dict(zip(order, range(0, len(found), len(tasks)), strict=True))
    return [found[starts[number] :][: len(tasks)] for number in range(len(policies))]


def _measure_dense(
    run: "_Run", tasks: list[Task], dense: dict[Task, Predictions]
) -> tuple[list[Task], list[Measurement]]:
    """Return the tasks with Dense's replies written into them, and Dense's outcomes."""
    writing = [task.dense_writes for task in tasks if task.dense_writes]
    written = batching.run(run.fork().finish(task, dense) for task in writing)
    outcomes = dict(zip(writing, written, strict=True))
    tasks = [
        x.followed_by(outcomes[x.dense_writes].written) if x.dense_writes else x for x in tasks
    ]
    rest = [task for task in tasks if task not in outcomes]
    outcomes |= zip(rest, batching.run(run.jobs(rest, dense)), strict=True)
    return tasks, [outcomes[task] for task in tasks]


class _Run:
    """One policy on tasks with one prompt. As its engine's recorder, it notes the cache's size."""

    def __init__(self, model: Model, policy: Policy, tasks: list[Task], note: Note) -> None:
        self._model = model
        self._note = note
        self._sizes = [np.zeros(0, SIZES)]
        task = tasks[0]
        self.engine = engine = Engine(model, policy)
        engine.pin_prompt(task.prompt)
        engine.expect(max(each.length for each in tasks))
        self.format = engine.spec.format.name if engine.spec.format else ""
        self._prompt = task.prompt if policy.rules.needs_prompt else 0
        self._ids = task.ids
        self._shared = task.prompt if len(tasks) > 1 else 0  # tokens, after which it is forked

        # Other policies can read so many tokens for it. A step whose logits count needs the model.
        unscored = int(task.scored[0]) - 1 if len(task.scored) else len(task.ids)
        if self._shared or task.dense_writes:
            unscored = task.prompt
        self.common = min(unchanged_tokens(engine, task.prompt, len(task.ids)), unscored)
        if self._prompt:  # it is read as one part
            self.common = self._prompt if self.common >= self._prompt else 0

    def begin(self, past: SharedPast) -> None:
        """Read what other policies have read too, and then the rest of a prompt that is shared."""
        if self.common:
            self._read_alone(self._ids[: self.common], past.network_for(self.engine, self.common))
        if len(self.engine) < self._shared:
            self._read_alone(self._ids[len(self.engine) : self._shared], None)

    def fork(self) -> "_Run":
        twin = copy.copy(self)
        vars(twin).update(engine=self.engine.copy(), _sizes=list(self._sizes))
        return twin

    def jobs(self, tasks: list[Task], dense: dict[Task, Predictions]) -> Iterator[Job[Measurement]]:
        """Yield a job for each task. The last needs no copy of the cache."""
        for task in tasks:
            yield (self if task is tasks[-1] else self.fork()).finish(task, dense)

    def finish(self, task: Task, dense: dict[Task, Predictions]) -> Job[Measurement]:
        """If `dense` lacks the task's predictions, this is the dense run, and puts them there."""
        if len(self.engine) < self._prompt:
            yield from self._read(task.ids[: self._prompt], 1, task.scored[:0])
        rest = task.ids[len(self.engine) :]
        wanted = len(task.ids) + 1 - int(task.scored[0]) if len(task.scored) else 1
        parts = yield from self._read(rest, wanted, task.scored - 1)

        with on_device():
            logits = torch.cat([self.engine.logits[None][:0], *parts])
            parts.clear()
            if task not in dense:
                dense[task] = Predictions(logits)
            divergences = dense[task].divergence(logits).numpy(force=True)
        losses, guessed = scored(logits, np.array(task.ids)[task.scored].tolist())
        del logits

        reply = Reply("")
        if task.reply.tokens:
            reply = yield from replies.write(
                self._model, self.engine, task.reply, self._note, recorder=self
            )
        written = self.engine.tokens[len(task.ids) :].tolist()
        return Measurement(losses, divergences, guessed, reply, written, *self._held(task))

    def _read_alone(self, ids: list[int], network: Run | None) -> None:
        for tried in self.engine.read(ids, recorder=self, network=network):
            self._note(len(tried.tokens))

    def _read(self, ids: list[int], logits: int, steps: np.ndarray) -> Job[list[Tensor]]:
        """Return chunk by chunk the logits of some `steps`, which are among the last `logits`."""
        engine = self.engine
        parts = []
        for request in engine.chunks(ids, logits=logits) if ids else ():
            tried = yield request
            engine.accept(tried, recorder=self)
            from_end = steps[(steps >= tried.first) & (steps < len(engine))] - len(engine)
            with on_device():
                parts.append(tried.logits[torch.from_numpy(from_end)])
            self._note(len(tried.tokens))
            del tried  # or two chunks' tensors would be alive at once
        return parts

    def prepare(self, tried: Pass, _: object) -> Callable[[], None]:
        sizes = tried.sizes
        return lambda: self._sizes.append(sizes)

    def _held(self, task: Task) -> tuple[int, bool]:
        """Return the outcome's `cache_bytes` and `evicted`."""
        sizes = np.concatenate(self._sizes)
        start = self._prompt - 1 if self.engine.policy.rules.cuts_prompt else 0
        last = task.scored[-1] if len(task.scored) else len(sizes) - 1
        return int(sizes["cache_bytes"][start:].max()), bool(sizes["evicted"][: last - 1].any())
