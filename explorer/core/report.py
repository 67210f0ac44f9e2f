"""What the host must know of a pass, gathered on the device so that one copy brings it all."""

from collections.abc import Sequence
from math import lcm
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.columns import Columns
from explorer.core.cache.storage import Storage
from explorer.core.eviction.decide import faults_in
from explorer.core.plan import LayerResult, Plan, summary
from explorer.record.info import LIKELIEST

# A table's arrays are named (its number, name). A list is joined along its first axis.
Report = dict[Any, Tensor | list[Tensor]]


def checks(plan: Plan, logits: Tensor) -> Report:
    """What is needed to accept a pass."""
    report: Report = {"broken": logits[-1:].isnan().any(1)}
    for number, columns in enumerate(plan.columns):
        until, span = columns.until, plan.arrivals.span
        ends = until.new_zeros(len(until), span + 2).scatter_add_(1, until, torch.ones_like(until))
        report[number, "free"] = ends.cumsum(1)[:, 1:-1]  # columns, after each token
        if columns.scores is not None:
            report[number, "faults"] = faults_in(columns)
    return report


def by_table(plan: Plan, number: int, by_row: Sequence[Sequence[Any]]) -> list[Any]:
    """Of what each layer has for each of its segments, that for one table's readers."""
    layers, readers = plan.layers, plan.columns[number].table.readers
    return [by_row[row][layers[row].index((number, segment))] for row, segment in readers]


def records(
    plan: Plan,
    results: Sequence[LayerResult],
    stacks: Sequence[Tensor],
    tokens: Tensor,
    logits: Tensor,
    before: Tensor,
) -> Report:
    """What a trace keeps. `logits` follow each of `tokens`, and `before` predicted the first."""
    report, device = _predictions(tokens.to(logits.device), logits, before), logits.device
    for_keys, for_values = zip(*(layer[0][1].storages for layer in plan.layers), strict=True)
    report["key_norm"] = _norms([each.keys for each in results], for_keys, device)
    report["value_norm"] = _norms([each.values for each in results], for_values, device)
    if plan.rules.format:
        pairs = zip(results, (layer[0][1].storages for layer in plan.layers), strict=True)
        report["rounding_error"] = [_rounding_error(*pair)[None].to(device) for pair in pairs]
    for number, columns in enumerate(plan.columns):
        attention: Sequence[Any]
        if stacks:  # a single token's layers leave this to be done for all of them at once
            own, is_sink = stacks[number], columns.table.by_head(columns.is_sink)[:, None, None]
            attention = own, *summary(own, own.softmax(-1), is_sink)
        else:
            summaries = zip(*by_table(plan, number, [x.summaries for x in results]), strict=True)
            attention = by_table(plan, number, [x.logits for x in results]), *map(list, summaries)
        named = dict(zip(("logits", "top_logit", "top_share", "sink_mass"), attention, strict=True))
        report |= {(number, name): x for name, x in (named | _keys(columns, results)).items()}
    return report


def _keys(columns: Columns, results: Sequence[LayerResult]) -> Report:
    """By column. Of rows that are all alike, one is enough."""
    table, rules = columns.table, columns.table.rules
    rows = slice(1 if columns.alike and columns.scores is None else None)
    arrays: Report = {name: getattr(columns, name)[rows] for name in ("origins", "order", "until")}
    if rules.moves_keys:
        arrays["ids"] = columns.moved_ids[rows]
    if columns.scores is not None and not rules.cuts_prompt:
        arrays["scores"] = columns.scores
        if rules.pins:
            is_pinned = pad(columns.is_pinned, (0, 1))[:, None]
            arrays["scores"] = columns.scores.masked_fill(is_pinned, torch.inf)
    if table.start or rules.merges:  # then keys are no longer those that were recorded on arrival
        for part, name in enumerate(("key_norms", "value_norms")):
            arrays[name] = [
                each.storages[part].norms(columns.vectors(each, *results[row][1:3])[part])
                for row, each in table.readers
            ]
    return arrays


def _predictions(tokens: Tensor, logits: Tensor, before: Tensor) -> Report:
    # A few rows at a time, so that the working copies stay in the processor's cache.
    parts = logits.split(8 if logits.is_cpu else 1024)
    totals = torch.cat([part.logsumexp(-1, keepdim=True) for part in parts])
    others = (totals[:-1] - logits[:-1].gather(1, tokens[1:, None]))[:, 0]
    losses = pad(others, (1, 0), value=torch.nan)
    if len(before):
        losses[:1] = before.logsumexp(0) - before.gather(0, tokens[:1])
    best = logits.topk(LIKELIEST)
    chances = (best.values - totals).exp()
    return {"loss": losses, "likeliest_ids": best.indices, "likeliest_probabilities": chances}


def _rounding_error(result: LayerResult, storages: Sequence[Storage]) -> Tensor:
    """[2, tokens]: of a layer's keys and of its values, over their length."""
    errors = []
    for part, stored in enumerate((result.keys, result.values)):
        rounded = storages[part].unpack(stored).float()
        exact = result.unrounded[part].float() if result.unrounded else rounded
        errors.append((rounded - exact).norm(dim=(0, 2)) / exact.norm(dim=(0, 2)).clamp(min=1e-30))
    return torch.stack(errors)


def _norms(stored: list[Tensor], storages: Sequence[Storage], device: torch.device) -> Tensor:
    """[layers, groups, tokens]"""
    stored = [each if each.device == device else each.to(device) for each in stored]
    counts = {each.shape[0] for each in stored}
    if len(counts) == len(set(storages)) == 1:
        return storages[0].norms(torch.stack(stored))
    norms = (storage.norms(each) for storage, each in zip(storages, stored, strict=True))
    return torch.stack([each.repeat_interleave(lcm(*counts) // len(each), 0) for each in norms])
