"""One token of each of some streams through the model and the caches, wholly on the device.

The tokens and their indices are copied in, and a report for each stream is copied out. In between
nothing depends on the host, and all buffers keep their shapes and addresses, so that a GPU can
replay the step as one graph. Until it is accepted, it has written only to columns that are free.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from explorer.core import shift
from explorer.core.attention.cohorts import cohorts_of
from explorer.core.cache.cache import Cache
from explorer.core.cache.columns import Arrivals
from explorer.core.cache.schedule import tokens_to_cut
from explorer.core.cache.spec import Timing
from explorer.core.eviction.stepwise import is_scanned
from explorer.core.forward import Checkpoint, Outcome, Run, forward
from explorer.core.plan import Needs, Past, Plan


def suits(cache: Cache, length: int) -> bool:
    """Whether the token after `length` can go into a free column, and needs nothing of the host."""
    spec = cache.spec
    if spec.rereads or spec.merges or shift.offsets_keys(spec.numbering):
        return False
    if length < spec.prompt or spec.knocks_in(length, length + 1):
        return False
    is_cut_due = any(tokens <= 1 for tokens in tokens_to_cut(cache, length).values())
    return not is_cut_due and all(table.is_ready for table in cache.tables)


class FixedStep:
    """A step of some streams, which can run again for as long as each cache keeps its `layout`."""

    def __init__(self, run: Run, pasts: Sequence[Past], recorded: Sequence[bool]) -> None:
        self.run = run
        self._cohorts = cohorts_of([past.cache for past in pasts])
        self.layouts = [past.cache.layout for past in pasts]
        self.device = pasts[0].cache.anatomy.layers[0].device
        self._needs = [Needs(slice(0, 1), 1, recorded=each) for each in recorded]
        # The tokens and their indices, and the logits that predicted them, are at fixed addresses.
        self._given = torch.zeros(2, len(pasts), dtype=torch.long, device=self.device)
        self._pasts = [past._replace(logits=torch.empty_like(past.logits)) for past in pasts]
        # A graph repeats kernels, and would miss a counter, a global or `random` in a user's code.
        self.may_be_captured = not any(_runs_users_code(past.cache) for past in pasts)

    @property
    def is_outdated(self) -> bool:
        """Whether any of its caches has moved, so that it can never run again."""
        return self.layouts != [past.cache.layout for past in self._pasts]

    @property
    def is_steady(self) -> bool:
        """Whether the step has the shapes of the next."""
        return all(_is_steady(past.cache) for past in self._pasts)

    def give(self, tokens: Sequence[int | Tensor], pasts: Sequence[Past]) -> None:
        """Set each stream's next token. One that lies on the device stays there."""
        known = [0 if isinstance(token, Tensor) else token for token in tokens]
        self._given.copy_(torch.tensor([known, [len(past.tokens) for past in pasts]]))
        for number, (token, past) in enumerate(zip(tokens, pasts, strict=True)):
            if isinstance(token, Tensor):
                self._given[0, number] = token
            if self._needs[number].recorded:
                self._pasts[number].logits.copy_(past.logits)

    def compute(self, for_graph: bool = False, checkpoint: Checkpoint = None) -> list[Outcome]:
        """Run the step. `for_graph` shows scorers the stream index as a tensor, for a graph."""
        plans = []
        for number, past in enumerate(self._pasts):
            token, index = self._given[:, number].split(1)
            first = index[0] if for_graph else len(past.tokens)
            plans.append(Plan(past, Arrivals(first, token, index=index), self._needs[number]))
        return forward(self.run, plans, checkpoint, self._cohorts)


def _runs_users_code(cache: Cache) -> bool:
    spec = cache.spec
    return spec.has_users_sees or (spec.timing is Timing.EACH_TOKEN and spec.has_users_code)


def _is_steady(cache: Cache) -> bool:
    """Outside the compiled scan, a scorer's view has as many keys as its heads hold."""
    if cache.spec.timing is not Timing.EACH_TOKEN:
        return True
    for table in cache.tables:
        retention = table.retention
        is_full = not retention.competes and (table.held == retention.most()).all()
        may_shrink = retention.window is not None and bool(cache.spec.pins)
        if not (is_scanned(retention, table.width) or (is_full and not may_shrink)):
            return False
    return True
