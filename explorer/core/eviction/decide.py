"""Turns a pass into an edit for each table, whenever and however the policy evicts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from explorer.core.cache.columns import Columns
from explorer.core.cache.edit import Edit, Vectors, edit_of
from explorer.core.eviction.cuts import cut
from explorer.core.eviction.stepwise import Contest, score_each_token
from explorer.core.eviction.view import Candidates, merged
from explorer.core.plan import LayerResult, Plan


def decide(plan: Plan, results: Sequence[LayerResult], stacks: Sequence[Tensor]) -> list[Edit]:
    """`stacks` are a single token's logits by table. A chunk's tokens were scored in its layers."""
    if scorer := plan.rules.scorer:
        for at, logits in enumerate(stacks if plan.rules.scores_each_token else ()):
            columns = plan.columns[at]
            segments = columns.table.segments
            heads = [Candidates(plan, columns, each, results[each.readers[0]]) for each in segments]
            score_each_token(scorer, [Contest(heads, logits[: len(columns.origins)])])
        for row in (row for row, room in plan.room.items() if room <= len(plan.arrivals)):
            cut(plan, scorer, row, results[row])
    return [edit_of(each, _vectors(each, results)) for each in plan.columns]


def _vectors(columns: Columns, results: Sequence[LayerResult]) -> Vectors:
    vectors: Vectors = {}
    for segment in () if columns.arrivals.single else columns.table.segments:
        result = results[segment.readers[0]]
        vectors[segment] = segment.own(result.keys), segment.own(result.values)
    copies: Vectors = {}  # of all columns, for the segments in which keys are merged
    for view in columns.views:
        heads = view.candidates
        kept = columns.until[heads.rows].gather(1, view.living) > columns.arrivals.span
        if len(losers := (~kept).any(1).nonzero()):  # the other heads stay as they are
            if heads.segment not in copies:
                copies[heads.segment] = heads.stored[0].clone(), heads.stored[1].clone()
            given = merged(columns.table.rules.scorer, view, kept)
            for stored, new in zip(copies[heads.segment], given, strict=True):
                stored[heads.heads][losers, view.living[losers[:, 0]]] = new[losers[:, 0]]
    columns.views.clear()  # they refer to the plan, and a cycle would keep its tensors alive
    return vectors | copies


def faults_in(columns: Columns) -> Tensor:
    """[2, rows]: whether a score was NaN, and whether a key that scored inf had to go."""
    assert columns.scores is not None
    tokens, ended = columns.scores.shape[1], columns.until - 1 - columns.arrivals.span
    last = columns.scores.gather(1, (ended + tokens).clamp(0, tokens - 1)[:, None])[:, 0]
    lost = (last == torch.inf) & (columns.until < columns.expiry)
    return torch.stack([columns.scores.isnan().flatten(1).any(1), lost.any(1)])
