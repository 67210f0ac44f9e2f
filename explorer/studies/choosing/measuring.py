"""Runs several policies over one task, beside the dense run."""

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
from explorer.core.model.guards import on_device
from explorer.core.shared_past import SharedPast, unchanged_tokens
from explorer.core.tried import Pass
from explorer.policies import Dense, Policy
from explorer.studies import replies
from explorer.studies.choosing.workload import Task
from explorer.text.thoughts import Reply

Note = Callable[[int], None]  # is told of tokens as they are read


class Measurement(NamedTuple):
    """How one policy did on a task. Arrays are by scored token."""

    losses: np.ndarray
    divergences: np.ndarray  # from the dense run
    guessed: np.ndarray  # whether the token was the likeliest
    reply: Reply
    cache_bytes: int  # the most that was held, once any prompt had been cut
    evicted: bool  # before the last token that counts


def measure(
    model: Model, task: Task, policies: Sequence[Policy], note: Note = lambda _: None
) -> list[Measurement]:
    """Return each policy's outcome. Those of one format share the work until they first evict."""
    wanted = list(policies)
    if len(task.scored) and Dense() not in wanted:
        wanted.append(Dense())
    runs = {number: _Run(model, policy, task, note) for number, policy in enumerate(wanted)}
    order = sorted(runs, key=lambda at: (runs[at].format, wanted[at] != Dense(), -runs[at].fork))
    pasts: dict[str, SharedPast] = {}
    dense: list[Predictions] = []

    def jobs(numbers: list[int]) -> Iterator[Job[Measurement]]:
        for number in numbers:
            run = runs.pop(number)  # so that its cache goes when it ends
            if run.format not in pasts:
                pasts.clear()  # only one is alive at a time
                pasts[run.format] = SharedPast()
            run.read_common_tokens(pasts[run.format])
            yield run.finish(dense)

    # The dense run comes first and alone, since the others are measured against it as they go.
    alone = order[:1] if len(task.scored) else []
    found = [*batching.run(jobs(alone)), *batching.run(jobs(order[len(alone) :]))]
    outcomes = dict(zip(order, found, strict=True))
    return [outcomes[number] for number in range(len(policies))]


def with_dense_reply(model: Model, task: Task, note: Note = lambda _: None) -> Task:
    """Return the task of predicting what Dense replies."""
    run = _Run(model, Dense(), task, note)
    run.read_common_tokens(None)
    batching.run_one(run.finish([]))
    return task.followed_by(run.engine.tokens[len(task.ids) :].tolist())


class _Run:
    """One policy on one task. As its engine's recorder, it notes the cache's size."""

    def __init__(self, model: Model, policy: Policy, task: Task, note: Note) -> None:
        self._model = model
        self._task = task
        self._note = note
        self._sizes = [np.zeros(0, SIZES)]
        self.engine = engine = Engine(model, policy)
        engine.pin_prompt(task.prompt)
        engine.expect(task.length)
        self.format = engine.spec.format.name if engine.spec.format else ""
        self._prompt = task.prompt if policy.rules.needs_prompt else 0

        # The step that predicts a scored token needs the model.
        unscored = int(task.scored[0]) - 1 if len(task.scored) else len(task.ids)
        self.fork = min(unchanged_tokens(engine, task.prompt, len(task.ids)), unscored)
        if self._prompt:  # it is read as one part
            self.fork = self._prompt if self.fork >= self._prompt else 0

    def read_common_tokens(self, past: SharedPast | None) -> None:
        if not self.fork:
            return
        network = past.network_for(self.engine, self.fork) if past else None
        for tried in self.engine.read(self._task.ids[: self.fork], recorder=self, network=network):
            self._note(len(tried.tokens))

    def finish(self, dense: list[Predictions]) -> Job[Measurement]:
        """`dense` holds the dense run's predictions. If it is empty, this run's are put there."""
        task = self._task
        if len(self.engine) < self._prompt:
            yield from self._read(task.ids[: self._prompt], 1)
        rest = task.ids[len(self.engine) :]
        wanted = len(task.ids) + 1 - int(task.scored[0]) if len(task.scored) else 1
        parts = (yield from self._read(rest, wanted)) if rest else []

        with on_device():
            logits = torch.cat([self.engine.logits[None][:0], *parts])
            parts.clear()
            if not dense:
                dense.append(Predictions(logits))
            divergences = dense[0].divergence(logits).numpy(force=True)
        losses, guessed = scored(logits, np.array(task.ids)[task.scored].tolist())
        del logits

        reply = Reply("")
        if task.reply.tokens:
            reply = yield from replies.write(
                self._model, self.engine, task.reply, self._note, recorder=self
            )
        return Measurement(losses, divergences, guessed, reply, *self._held())

    def _read(self, ids: list[int], logits: int) -> Job[list[Tensor]]:
        """Return chunk by chunk the logits that predict scored tokens."""
        engine = self.engine
        steps = self._task.scored - 1
        parts = []
        for request in engine.chunks(ids, logits=logits):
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

    def _held(self) -> tuple[int, bool]:
        """Return the outcome's `cache_bytes` and `evicted`."""
        sizes = np.concatenate(self._sizes)
        start = self._prompt - 1 if self.engine.policy.rules.cuts_prompt else 0
        last = self._task.scored[-1] if len(self._task.scored) else len(sizes) - 1
        return int(sizes["cache_bytes"][start:].max()), bool(sizes["evicted"][: last - 1].any())
