"""One token through the model and the cache, wholly on the device.

A token and its index are copied in, and one report is copied out. In between nothing depends on
the host, and all buffers keep their shapes and addresses, so that a GPU can replay it as one graph.
Until it is accepted, a step has written only to places that are free.
"""

import torch
from torch import Tensor

from explorer.core.cache.columns import Arrivals
from explorer.core.forward import Checkpoint, Outcome, Run, forward
from explorer.core.plan import Needs, Past, Plan


class FixedStep:
    """It serves one cache, for as long as that keeps its `layout`."""

    def __init__(self, run: Run, past: Past, logits: Tensor) -> None:
        """`logits` are any that the model has given."""
        self.run, self._past, rules = run, past, past.cache.rules
        self.layout, self.device = past.cache.layout, past.cache.anatomy.layers[0].device
        self._given = torch.zeros(2, dtype=torch.long, device=self.device)  # token and index
        self._before = torch.empty_like(logits)  # the logits that predicted the token
        # A graph repeats kernels, and would miss a counter, a global or `random` in a user's code.
        scores = rules.scores_each_token and not rules.inner.is_built_in()
        self.may_be_captured = not (scores or rules.has_users_sees)

    @staticmethod
    def suits(past: Past) -> bool:
        """Whether the next token can go into a free place, and needs nothing of the host."""
        cache, schedule, length = past.cache, past.schedule, len(past.tokens)
        rules, is_even = cache.rules, all(each.even for each in schedule.allowances)
        if rules.rereads or rules.moves_keys or rules.merges or length < schedule.prompt:
            return False
        if (rules.shifts_pins and not rules.leading) or rules.knocks_in(length, length + 1):
            return False
        if rules.pins and rules.scores_each_token and any(each.window for each in cache.tables):
            return False  # heads may hold different numbers of keys
        is_due = min(schedule.room(cache, length).values(), default=2) <= 1
        return bool(
            cache.tables[0].places and not is_due and (is_even or not rules.scores_each_token)
        )

    @property
    def is_steady(self) -> bool:
        """Whether the step has the shapes of the next. A scorer's view grows until it is full."""
        tables = self._past.cache.tables if self._past.cache.rules.scores_each_token else ()
        return all(table.held[0] == table.most() for table in tables)

    def give(self, token: int | Tensor, index: int, logits: Tensor) -> None:
        """A token that lies on the device stays there."""
        chosen_there = isinstance(token, Tensor)
        self._given.copy_(torch.tensor([0 if chosen_there else token, index]))
        if chosen_there:
            self._given[0] = token
        if self._past.recording:
            self._before.copy_(logits)

    def compute(self, index: int | None = None, checkpoint: Checkpoint = None) -> Outcome:
        """Scorers are shown `index`. Without it they get a tensor, which a graph can follow."""
        token, now = self._given.split(1)
        arrivals = Arrivals(now[0] if index is None else index, token, index=now)
        plan = Plan(self._past, arrivals, Needs(slice(0, 1), 1, recorded=self._past.recording))
        return forward(self.run, plan, self._before, checkpoint)
