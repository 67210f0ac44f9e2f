"""Runs several policies over one task, beside the dense run."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from explorer.core.cache.cache import SIZES
from explorer.core.checked_model import Model
from explorer.core.divergence import Predictions
from explorer.core.engine import Engine
from explorer.core.forward import Pass
from explorer.core.model.guards import on_device
from explorer.core.shared_past import SharedPast, unchanged_tokens
from explorer.policies import Dense, Policy
from explorer.studies import replies
from explorer.studies.choosing.workload import Task
from explorer.text.thoughts import Reply

Note = Callable[[int], None]  # is told of tokens as they are read


class Outcome(NamedTuple):
    """Arrays are by scored token."""

    losses: np.ndarray
    divergences: np.ndarray  # from the dense run
    guessed: np.ndarray  # whether the token was the likeliest
    reply: Reply
    cache_bytes: int  # the most that was held, once any prompt had been cut
    evicted: bool  # before the last token that counts


def measure(
    model: Model, task: Task, policies: Sequence[Policy], note: Note = lambda _: None
) -> list[Outcome]:
    """Each policy's outcome. Those of one format share the work until they first evict."""
    wanted = list(policies)
    if len(task.scored) and Dense() not in wanted:
        wanted.append(Dense())
    runs = {number: _Run(model, policy, task) for number, policy in enumerate(wanted)}
    order = sorted(runs, key=lambda at: (runs[at].format, wanted[at] != Dense(), -runs[at].fork))
    outcomes, dense, pasts = {}, None, dict[str, SharedPast]()
    for number in order:
        run = runs.pop(number)  # so that only one cache, and one past, is alive at a time
        pasts = {run.format: pasts.get(run.format) or SharedPast()}
        logits = run.read(pasts[run.format], note)
        with on_device():
            dense = dense or Predictions(logits)
            targets = torch.tensor(task.ids)[task.scored].to(logits.device)
            losses = cross_entropy(logits, targets, reduction="none")
            numbers = [losses, dense.divergence(logits), logits.argmax(-1) == targets]
            arrays = [each.numpy(force=True) for each in numbers]
        reply = (
            replies.write(model, run.engine, task.reply, note) if task.reply.tokens else Reply("")
        )
        outcomes[number] = Outcome(arrays[0], arrays[1], arrays[2], reply, *run.held())
    return [outcomes[number] for number in range(len(policies))]


def with_dense_reply(model: Model, task: Task, note: Note = lambda _: None) -> Task:
    """The task of predicting what Dense replies."""
    run = _Run(model, Dense(), task)
    run.read(SharedPast(), note)
    replies.write(model, run.engine, task.reply, note)
    return task.followed_by(run.engine.tokens[len(task.ids) :].tolist())


class _Run:
    """One policy on one task. As its engine's recorder, it notes the cache's size."""

    def __init__(self, model: Model, policy: Policy, task: Task) -> None:
        self._task, self._sizes = task, [np.zeros(0, SIZES)]
        self.engine = engine = Engine(model, policy)
        engine.pin_prompt(task.prompt)
        engine.expect(task.length)
        self.format = engine.rules.format.name if engine.rules.format else ""
        self._prompt = task.prompt * policy.rules.needs_prompt
        # The step that predicts a scored token needs the model.
        unscored = int(task.scored[0]) - 1 if len(task.scored) else len(task.ids)
        self.fork = min(unchanged_tokens(engine, task.prompt, len(task.ids)), unscored)
        if self._prompt:  # it is read as one part
            self.fork = self._prompt * (self.fork >= self._prompt)

    def read(self, past: SharedPast, note: Note) -> Tensor:
        """Return the logits that predict the scored tokens."""
        engine, ids, steps = self.engine, self._task.ids, self._task.scored - 1
        engine.recorder, parts = self, []
        first = self._prompt or self.fork
        with past.lent_to(engine, self.fork) if self.fork else nullcontext():
            for tried in engine.read(ids[:first]) if first else ():
                note(len(tried.tokens))
        wanted = len(ids) - int(steps[0]) if len(steps) else 1
        for tried in engine.read(ids[first:], logits=wanted) if first < len(ids) else ():
            with on_device():
                rows = steps[(steps >= tried.first) & (steps < len(engine))] - len(engine)
                parts.append(tried.logits[torch.from_numpy(rows)])
            note(len(tried.tokens))
        with on_device():
            return torch.cat([engine.logits[None][:0], *parts])

    def prepare(self, tried: Pass, _: object) -> Callable[[], None]:
        sizes = self.engine.cache.sizes(tried.index, tried.held)
        return lambda: self._sizes.append(sizes)

    def held(self) -> tuple[int, bool]:
        sizes, self.engine.recorder = np.concatenate(self._sizes), None
        start = self._prompt - 1 if self.engine.rules.cuts_prompt else 0
        last = self._task.scored[-1] if len(self._task.scored) else len(sizes) - 1
        return int(sizes["cache_bytes"][start:].max()), bool(sizes["evicted"][: last - 1].any())
