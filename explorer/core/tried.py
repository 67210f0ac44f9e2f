"""A pass that has been tried, as its stream sees it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from explorer.core.cache.columns import Arrivals
from explorer.core.eviction.decide import Decision
from explorer.core.eviction.view import where
from explorer.core.forward import Outcome, Output, decided
from explorer.core.model.guards import TRY_FLOAT32
from explorer.core.plan import Needs, Past, Plan
from explorer.record.detail import Guesses

_FAULTS = (  # in the order of `Decision.faults`
    "returned NaN, by which no key can be ranked",
    "is inf for more keys than a head can hold, and inf means that a key stays. Give fewer keys "
    "that score, raise the capacity, or keep them on top of it with Pinned",
)


@dataclass
class Pass:
    """A pass that has run. Accept a single token before its stream tries another, or not at all."""

    first: int  # stream index
    outcome: Outcome
    parents: list[int] | None = None  # of a tree's tokens
    guesses: Guesses | None = None  # Lookahead's account of the pass
    branch_of: "tuple[Pass, int] | None" = None  # the tree that this token is from, and its node
    is_compiled: bool = False
    seconds: float = 0  # this stream's share of the time that the pass took

    @cached_property
    def report(self) -> dict[Any, np.ndarray]:
        assert self.outcome.report
        return self.outcome.report.fetch()

    @cached_property
    def tokens(self) -> list[int]:
        """The token ids. -1 says that a decoder found none to choose."""
        given = self.outcome.plan.arrivals.tokens if self.parents else self.report["tokens"]
        return given.tolist()

    @property
    def index(self) -> np.ndarray:
        """[tokens]: the stream index that each token has, if it is accepted."""
        return self.first + self.outcome.plan.arrivals.depths

    @cached_property
    def logits(self) -> Tensor:
        logits = self.outcome.output.logits
        return logits.clone() if self.outcome.plan.arrivals.single else logits

    @property
    def states(self) -> Tensor:
        return self.outcome.output.states

    @cached_property
    def held(self) -> list[np.ndarray]:
        """By table, [rows, tokens]: how many tokens a row holds after each step."""
        yet_to_come = np.arange(len(self.tokens))[::-1]
        return [
            columns.origins.shape[1] - self.report[number, "free"] - yet_to_come
            for number, columns in enumerate(self.outcome.plan.columns)
        ]

    @property
    def sizes(self) -> np.ndarray:
        """[tokens] of `SIZES`: what the cache holds after each step."""
        return self.outcome.plan.cache.sizes(self.index, self.held)

    def attention(self, layer: int) -> tuple[Tensor, Tensor]:
        """Return a dense chunk's origins [columns] and attention [heads, tokens, columns]."""
        origins = self.outcome.plan.layers[layer].columns.origins[0]
        shares = self.outcome.output.results[layer].logits.softmax(-1)
        return origins, shares[..., : len(origins)].flatten(0, 1)

    def branch(self, node: int, past: Past) -> "Pass":
        """Return one node of a tree as a pass of its own. Those before it have been accepted."""
        tree = self.outcome.plan
        output = self.outcome.output
        one = slice(node, node + 1)
        first = int(self.index[node])
        needs = Needs(slice(0, 1), 1, recorded=tree.needs.recorded)
        plan = Plan(past, Arrivals(first, tree.arrivals.tokens[one]), needs)

        shown = []
        for columns in tree.columns:
            is_seen = columns.visible(columns.origins, columns.expiry, one)[:, 0]
            shown.append(Decision(columns, until=is_seen.long()))
        results = [result.of_node(node) for result in output.results]
        own = Output(output.logits[one], output.states[one], results, output.state)
        guesses = self.guesses if node == 0 else None
        return Pass(first, decided(plan, own, shown), guesses=guesses, branch_of=(self, node))

    def check(self) -> None:
        """Refuse a pass whose numbers are of no use."""
        plan = self.outcome.plan
        if min(self.tokens) < 0:
            raise ValueError("no token can be drawn: the scores are all -inf, or hold inf or NaN")
        if self.report["broken"].any():
            plan.cache.clear_free_columns()
            dtype = str(plan.anatomy.dtype).removeprefix("torch.")
            raise ValueError(f"the model's output is not a number in {dtype}{TRY_FLOAT32}")
        faults = []
        for number, columns in enumerate(plan.columns):
            kinds, rows = np.nonzero(self.report.get((number, "faults"), [[]]))
            for kind, row in zip(kinds, rows, strict=True):
                store = columns.table.stores[row // columns.retention.layer.groups]
                faults.append((kind, store.layer.number, columns.retention.rules[row].policy))
        if faults:
            kind, layer, policy = min(faults, key=lambda fault: fault[:2])
            raise ValueError(f"{where(policy, layer)} {_FAULTS[kind]}")
