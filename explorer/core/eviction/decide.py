"""Turns a pass into one decision for each table, whenever and however the policy evicts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.core.cache.columns import Columns
from explorer.core.cache.edit import Edit
from explorer.core.cache.spec import Timing
from explorer.core.cache.store import Vectors
from explorer.core.eviction import stepwise
from explorer.core.eviction.cuts import cuts
from explorer.core.eviction.view import Candidates
from explorer.core.plan import LayerPlan, Plan
from explorer.core.results import LayerResult, Verdict
from explorer.record.info import EMPTY


class Decision(NamedTuple):
    """The fate of one table's keys in one pass. `Columns` explains `until`."""

    columns: Columns
    until: Tensor  # [rows, columns]
    scores: Tensor | None = None  # [rows, the last few tokens, columns], as in `Verdict`
    is_scored: np.ndarray | None = None  # [rows]: whether those scores are of this pass
    merged: dict[int, Vectors] | None = None  # as in `Edit`

    def edit(self, results: Sequence[LayerResult]) -> Edit:
        columns = self.columns
        stays = self.until > columns.arrivals.span
        scores = columns.previous
        if scores is not None:
            scores = (scores if self.scores is None else self.scores[:, -1]).where(stays, 0)
        stores = () if columns.arrivals.single else columns.table.stores
        return Edit(
            origins=columns.origins.where(stays, EMPTY),
            scores=scores,
            new=[results[store.owner].stored for store in stores],
            merged=self.merged or {},
            is_scored=self.scores is not None,
        )

    def faults(self) -> Tensor:
        """Return [2, rows]: whether a score was NaN, and whether a key that scored inf has gone."""
        assert self.scores is not None
        has_nan = self.scores.isnan().flatten(1).any(1)
        lost = (self.scores[:, -1] == torch.inf) & (self.until < self.columns.expiry)
        return torch.stack([has_nan, lost.any(1)])


def decide(
    plan: Plan, results: Sequence[LayerResult], stacks: Sequence[Tensor | None]
) -> list[Decision]:
    """Return for each table which keys outlast a pass, and when the others go.

    `stacks` are by table a single token's logits in all the layers that read it.
    """
    cut = cuts(plan, results)
    pairs = zip(plan.columns, stacks, strict=True)
    return [_decision(plan, columns, results, stack, cut) for columns, stack in pairs]


def _decision(
    plan: Plan,
    columns: Columns,
    results: Sequence[LayerResult],
    stacked: Tensor | None,
    cut: dict[int, Verdict],
) -> Decision:
    rows = len(columns.origins)
    scores_now = plan.arrivals.single and plan.spec.timing is Timing.EACH_TOKEN
    if scores_now and stepwise.is_scanned(columns.retention, columns.table_width):
        assert stacked is not None
        verdict = stepwise.scanned(plan, columns, stacked[:rows])
        return Decision(columns, verdict.until, verdict.scores, is_scored=np.ones(rows, bool))

    if not (plan.spec.timing is Timing.EACH_TOKEN or cut):
        return Decision(columns, columns.expiry)
    layers = [plan.layers[index] for index in columns.retention.layers]
    if plan.spec.timing is Timing.EACH_TOKEN:
        verdicts = [_stepwise_verdict(plan, layer, results[layer.index]) for layer in layers]
    else:
        verdicts = [cut.get(layer.index) for layer in layers]
    if not any(verdicts):
        return Decision(columns, columns.expiry)
    filled = [x or _unchanged(layer) for x, layer in zip(verdicts, layers, strict=True)]
    return Decision(
        columns=columns,
        until=torch.cat([verdict.until for verdict in filled]),
        scores=torch.cat([verdict.scores for verdict in filled]),
        is_scored=np.repeat([x is not None for x in verdicts], rows // len(layers)),
        merged={place: x.merged for place, x in enumerate(filled) if x.merged},
    )


def _stepwise_verdict(plan: Plan, layer: LayerPlan, result: LayerResult) -> Verdict | None:
    if not plan.arrivals.single:
        return result.verdict  # a chunk is scored as its layers attend
    candidates = Candidates(plan, layer, result.queries, result.stored)
    return stepwise.layer_verdict(candidates, result.logits[:, :, None])


def _unchanged(layer: LayerPlan) -> Verdict:
    expiry = layer.own(layer.columns.expiry)
    if layer.columns.previous is None:
        return Verdict(expiry, torch.zeros_like(expiry, dtype=torch.float32)[:, None])
    return Verdict(expiry, layer.own(layer.columns.previous)[:, None])
