"""One forward pass, from its plan to the edits that it would make. It changes no table."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.core.attention.fused import Fused
from explorer.core.attention.single import single_layers
from explorer.core.attention.weights import Weights
from explorer.core.cache.columns import Arrivals, Columns
from explorer.core.cache.edit import Edit
from explorer.core.eviction.decide import decide
from explorer.core.eviction.view import where
from explorer.core.model.guards import TRY_FLOAT32
from explorer.core.model.state_cache import StateCache
from explorer.core.plan import LayerResult, Needs, Past, Plan
from explorer.core.report import by_table, checks, records
from explorer.core.transfer import Transfer
from explorer.record.detail import Guesses

Checkpoint = Callable[[], None] | None  # called in every layer; it may raise, to abandon a pass
Run = Callable[..., tuple[Tensor, Tensor, list[LayerResult]]]  # as `Network.run`


class Outcome(NamedTuple):
    """On the device. A graph's next replay overwrites it."""

    plan: Plan
    logits: Tensor  # [tokens, vocabulary], or only the last tokens' if no more were asked for
    states: Tensor  # [tokens, width]: the last hidden states
    results: list[LayerResult]
    state: StateCache | None  # a hybrid's, after the last token
    edits: Sequence[Edit] = ()  # by table. A tree has none, and no report
    report: Transfer | None = None
    shown: Sequence[Columns] = ()  # those of the report's attention


def forward(run: Run, plan: Plan, before: Tensor, checkpoint: Checkpoint) -> Outcome:
    """Attend, decide and report. `before` are the logits that predicted the first token."""
    arrivals, rows = plan.arrivals, range(len(plan.anatomy.layers))
    chunked = ((Fused if plan.fuses(row) else Weights)(plan, row) for row in rows)
    layers: Any = single_layers(plan) if arrivals.single else list(chunked)
    tokens = arrivals.tokens.clamp(min=0).to(plan.told_positions.device)
    state = None if plan.cache.state is None else plan.cache.state.copy()
    given = torch.stack([tokens, plan.told_positions])
    outcome = Outcome(plan, *run(given, layers, checkpoint, plan.needs.logits, state), state)
    return outcome if arrivals.tree is not None else _decided(outcome, plan, before)


def _decided(outcome: Outcome, shown: Plan, before: Tensor) -> Outcome:
    """`shown` has the columns of the results' logits."""
    plan, logits, _, results, *_ = outcome
    stacks, tokens = [], plan.arrivals.tokens
    if plan.arrivals.single and (plan.needs.recorded or plan.rules.scores_each_token):
        by_row = [result.logits for result in results]
        stacks = [
            torch.cat(by_table(plan, at, by_row))[:, :, None] for at in range(len(plan.columns))
        ]
    edits = decide(plan, results, stacks)
    report = {"tokens": tokens, **checks(plan, logits)}
    if plan.needs.recorded:
        report |= records(shown, results, stacks, tokens.clamp(min=0), logits, before)
    transfer = Transfer.of(report, logits.device)
    return outcome._replace(edits=edits, report=transfer, shown=shown.columns)


@dataclass
class Pass:
    """Tokens that have been tried. Accept a single one before any other is tried, or not at all."""

    first: int  # stream index
    outcome: Outcome
    parents: list[int] | None = None  # of a tree's tokens
    guesses: Guesses | None = None  # Lookahead's account of the pass
    branch_of: "tuple[Pass, int] | None" = None  # the tree and the row that this token is from
    is_compiled: bool = False

    @cached_property
    def report(self) -> dict[Any, np.ndarray]:
        assert self.outcome.report
        return self.outcome.report.fetch()

    @cached_property
    def tokens(self) -> list[int]:
        """-1 says that a decoder found none to choose."""
        given = self.outcome.plan.arrivals.tokens if self.parents else self.report["tokens"]
        return given.tolist()

    @property
    def index(self) -> np.ndarray:
        """[tokens]: the stream index that each token has, if it is accepted."""
        return self.first + self.outcome.plan.arrivals.depths

    @cached_property
    def logits(self) -> Tensor:
        logits = self.outcome.logits
        return logits.clone() if self.outcome.plan.arrivals.single else logits

    @property
    def states(self) -> Tensor:
        return self.outcome.states

    @cached_property
    def held(self) -> list[np.ndarray]:
        """By table, [rows, tokens]: how many tokens a row holds after each step."""
        to_come, columns = np.arange(len(self.tokens))[::-1], self.outcome.plan.columns
        free = (self.report[number, "free"] for number in range(len(columns)))
        return [x.origins.shape[1] - n - to_come for x, n in zip(columns, free, strict=True)]

    def logits_at(self, row: int) -> Tensor:
        return self.logits[row - len(self.tokens)].clone()

    def attention(self, layer: int) -> tuple[Tensor, Tensor]:
        """Stream indices [columns], and the attention [heads, tokens, columns] of a dense chunk."""
        [(columns, _)], [logits] = (
            self.outcome.plan.parts(layer),
            self.outcome.results[layer].logits,
        )
        return columns.origins[0], logits.softmax(-1)[..., : columns.origins.shape[1]].flatten(0, 1)

    def branch(self, row: int, past: Past, before: Tensor) -> "Pass":
        """One token of a tree, as a pass of its own. Those that it follows have been accepted."""
        tree, one, first = self.outcome, slice(row, row + 1), int(self.index[row])
        needs = Needs(slice(0, 1), 1, recorded=tree.plan.needs.recorded)
        plan = Plan(past, Arrivals(first, tree.plan.arrivals.tokens[one]), needs)
        shown = copy(tree.plan)
        shown.columns = [copy(each) for each in shown.columns]
        for columns in shown.columns:
            columns.until = columns.visible(slice(None), one)[:, 0].long()
        results = [result.of_token(row) for result in tree.results]
        outcome = Outcome(plan, tree.logits[one], tree.states[one], results, tree.state)
        guesses = None if row else self.guesses
        return Pass(first, _decided(outcome, shown, before), None, guesses, (self, row))

    def check(self) -> None:
        """Refuse a pass whose numbers are of no use."""
        plan = self.outcome.plan
        if min(self.tokens) < 0:
            raise ValueError("no token can be drawn: the scores are all -inf, or hold inf or NaN")
        if self.report["broken"].any():
            plan.cache.clear_free_places()
            dtype = str(plan.anatomy.dtype).removeprefix("torch.")
            raise ValueError(f"the model's output is not a number in {dtype}{TRY_FLOAT32}")
        faults = [
            (kind, segment.layer.number)
            for number, columns in enumerate(plan.columns)
            if (flags := self.report.get((number, "faults"))) is not None and flags.any()
            for segment, rows in columns.table.rows.items()
            for kind in np.flatnonzero(flags[:, rows].any(1))
        ]
        if faults and plan.rules.scorer:
            kind, layer = min(faults)
            raise ValueError(f"{where(plan.rules.scorer, layer)} {_FAULTS[kind]}")


_FAULTS = (
    "returned NaN, by which no key can be ranked",
    "is inf for more keys than a head can hold, and inf means that a key stays. Give fewer keys "
    "that score, raise the capacity, or keep them on top of it with Pinned",
)
