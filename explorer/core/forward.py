"""One forward pass of one or more streams, from their plans to the edits that they would make.

It changes no table. A single token's key and value are written, but only to a free column.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explorer.core import report
from explorer.core.attention.cohorts import Cohort
from explorer.core.attention.fused import Fused
from explorer.core.attention.joint import joint_layers
from explorer.core.attention.packed import Packed
from explorer.core.attention.single import single_layers
from explorer.core.attention.weights import Weights
from explorer.core.cache.edit import Edit
from explorer.core.cache.spec import Timing
from explorer.core.eviction.decide import Decision, decide
from explorer.core.model.network import LayerAttention
from explorer.core.model.state_cache import StateCache
from explorer.core.plan import Plan
from explorer.core.results import LayerResult
from explorer.core.transfer import Transfer

Checkpoint = Callable[[], None] | None  # called in every layer; it may raise, to abandon a pass
Run = Callable[..., tuple[Tensor, Tensor, list[Any]]]  # as `Network.run`


class Output(NamedTuple):
    """What the model has made of one stream's tokens."""

    logits: Tensor  # [tokens, vocabulary], or only the last tokens' if no more were asked for
    states: Tensor  # [tokens, width]: the last hidden states
    results: list[LayerResult]
    state: StateCache | None = None  # a hybrid's, after the last token


class Outcome(NamedTuple):
    """One stream's part of a pass, on the device. A graph's next replay overwrites it."""

    plan: Plan
    output: Output
    # A tree has none of these. Each of its tokens gets them if it is taken.
    decisions: Sequence[Decision] = ()  # by table
    edits: Sequence[Edit] = ()
    report: Transfer | None = None
    shown: Sequence[Decision] = ()  # those whose columns the report's attention has


def forward(
    run: Run, plans: Sequence[Plan], checkpoint: Checkpoint, cohorts: Sequence[Cohort] = ()
) -> list[Outcome]:
    """Attend, decide and report. By default each stream attends alone, and else in its cohort."""
    if len(plans) == 1:
        outputs = [_run_alone(run, plans[0], checkpoint)]
    else:
        cohorts = cohorts or [Cohort([number], []) for number in range(len(plans))]
        outputs = _run_packed(run, plans, checkpoint, cohorts)
    return [
        decided(plan, output) if plan.arrivals.tree is None else Outcome(plan, output)
        for plan, output in zip(plans, outputs, strict=True)
    ]


def decided(plan: Plan, output: Output, shown: Sequence[Decision] = ()) -> Outcome:
    """Decide which keys stay, and gather the report.

    `shown` is given for a token from a tree, whose logits have the columns of that tree.
    """
    results = output.results
    stacks = _stacked_logits(plan, results)
    decisions = decide(plan, results, stacks)
    shown = shown or decisions

    found = report.checks(plan, decisions, output.logits)
    if plan.needs.recorded:
        found |= report.predictions(plan.arrivals.tokens, output.logits, plan.past.logits)
        found |= report.vectors(plan, results, output.logits.device)
        for number, (decision, stack) in enumerate(zip(shown, stacks, strict=True)):
            arrays = report.attention(decision.columns, results, stack)
            arrays |= report.keys(plan, number, decision, results)
            found |= {(number, name): array for name, array in arrays.items()}
    edits = [decision.edit(results) for decision in decisions]
    return Outcome(plan, output, decisions, edits, Transfer.of(found, output.logits.device), shown)


def _run_alone(run: Run, plan: Plan, checkpoint: Checkpoint) -> Output:
    state = None if plan.cache.state is None else plan.cache.state.copy()
    given = _tokens_and_positions(plan)
    logits, states, results = run(given, _attention(plan), checkpoint, plan.needs.logits, state)
    return Output(logits, states, results, state)


def _run_packed(
    run: Run, plans: Sequence[Plan], checkpoint: Checkpoint, cohorts: Sequence[Cohort]
) -> list[Output]:
    """The streams' tokens lie one after another, and share every product with the weights."""
    order = [number for cohort in cohorts for number in cohort.members]
    sizes = [len(plans[number].arrivals) for number in order]
    given = torch.cat([_tokens_and_positions(plans[number]) for number in order], 1)

    by_cohort = []
    cohort_sizes = []
    for cohort in cohorts:
        own = [plans[number] for number in cohort.members]
        by_cohort.append(
            joint_layers(own, cohort.vectors) if cohort.vectors else _attention(own[0])
        )
        cohort_sizes.append(sum(len(plan.arrivals) for plan in own))
    layers = [Packed(parts, cohort_sizes) for parts in zip(*by_cohort, strict=True)]

    wanted = [plans[number].needs.logits for number in order]
    with_logits = None
    if wanted != sizes:
        spans = zip(accumulate(sizes), wanted, strict=True)
        with_logits = torch.cat([torch.arange(end - count, end) for end, count in spans])
    logits, states, results = run(given, layers, checkpoint, with_logits, None)

    by_stream = map(list, zip(*results, strict=True))
    outputs = map(Output, logits.split(wanted), states.split(sizes), by_stream)
    by_number = dict(zip(order, outputs, strict=True))
    return [by_number[number] for number in range(len(plans))]


def _tokens_and_positions(plan: Plan) -> Tensor:
    tokens = plan.arrivals.tokens.clamp(min=0).to(plan.told_positions.device)
    return torch.stack([tokens, plan.told_positions])


def _attention(plan: Plan) -> Sequence[LayerAttention]:
    if plan.arrivals.single:
        return single_layers(plan)
    layers: list[Any] = []
    for layer in plan.layers:
        if plan.needs.fused and not plan.knocks(layer.layer):
            layers.append(Fused(plan, layer))
        else:
            lent_by = layer.layer.borrows_from
            follows_lender = lent_by is not None and plan.spec.timing is Timing.EACH_TOKEN
            layers.append(
                Weights(plan, layer, layers[layer.store.owner] if follows_lender else None)
            )
    return layers


def _stacked_logits(plan: Plan, results: Sequence[LayerResult]) -> Sequence[Tensor | None]:
    """Return by table a single token's logits in all layers, if they are scored or recorded."""
    is_wanted = plan.needs.recorded or plan.spec.timing is Timing.EACH_TOKEN
    if not (plan.arrivals.single and is_wanted):
        return [None] * len(plan.columns)
    return [
        torch.cat([results[layer].logits for layer, _ in columns.table.readers])[:, :, None]
        for columns in plan.columns
    ]
