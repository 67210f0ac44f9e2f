"""What the host must know of a pass, gathered on the device so that one copy brings it all."""

from collections.abc import Sequence
from math import lcm
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.columns import Columns
from explorer.core.cache.spec import Timing
from explorer.core.cache.storage import Storage
from explorer.core.cache.store import Store
from explorer.core.eviction.decide import Decision
from explorer.core.plan import Plan
from explorer.core.results import LayerResult, Summary, summary_of
from explorer.core.shift import seen_ids
from explorer.record.info import LIKELIEST

# A table's arrays are named (its number, name). A list is joined along its first axis.
Report = dict[Any, Tensor | list[Tensor]]
_BLOCK = 64  # token ids


def checks(plan: Plan, decisions: Sequence[Decision], logits: Tensor) -> Report:
    """Return what is needed to accept a pass."""
    report: Report = {"tokens": plan.arrivals.tokens, "broken": logits[-1:].isnan().any(1)}
    for number, decision in enumerate(decisions):
        until = decision.until
        endings = until.new_zeros(len(until), plan.arrivals.span + 2)
        endings.scatter_add_(1, until, torch.ones_like(until))
        report[number, "free"] = endings.cumsum(1)[:, 1:-1]  # columns, after each token
        if decision.scores is not None:
            report[number, "faults"] = decision.faults()
    return report


def predictions(tokens: Tensor, logits: Tensor, before: Tensor) -> Report:
    """`logits` follow each of `tokens`, and `before` predicted the first."""
    tokens = tokens.clamp(min=0).to(logits.device)
    # A few tokens at a time, so that the working copies stay in the processor's cache.
    parts = logits.split(8 if logits.is_cpu else 1024)
    totals = torch.cat([part.logsumexp(-1, keepdim=True) for part in parts])
    later_losses = (totals[:-1] - logits[:-1].gather(1, tokens[1:, None]))[:, 0]
    losses = pad(later_losses, (1, 0), value=torch.nan)
    if len(before):
        losses[:1] = before.logsumexp(0) - before.gather(0, tokens[:1])
    likeliest = _likeliest(logits)
    chances = (logits.gather(1, likeliest) - totals).exp()
    return {"loss": losses, "likeliest_ids": likeliest, "likeliest_probabilities": chances}


def _likeliest(logits: Tensor) -> Tensor:
    """Return [tokens, LIKELIEST]: the ids with the highest logits, best first."""
    vocabulary = logits.shape[1]
    if not logits.is_cpu or vocabulary % _BLOCK or vocabulary < _BLOCK * LIKELIEST:
        return logits.topk(LIKELIEST).indices
    # They lie in the blocks with the highest maxima, which a CPU finds five times faster.
    by_block = logits.unflatten(1, (-1, _BLOCK))
    blocks = by_block.amax(2).topk(LIKELIEST).indices
    best = by_block.take_along_dim(blocks[:, :, None], 1).flatten(1).topk(LIKELIEST).indices
    return blocks.gather(1, best // _BLOCK) * _BLOCK + best % _BLOCK


def vectors(plan: Plan, results: Sequence[LayerResult], device: torch.device) -> Report:
    """Return what a trace keeps of the pass's own keys and values."""
    stores = [layer.store for layer in plan.layers]
    keys = [result.stored.keys for result in results]
    values = [result.stored.values for result in results]
    report: Report = {
        "key_norm": _norms(keys, [store.key_storage for store in stores], device),
        "value_norm": _norms(values, [store.value_storage for store in stores], device),
    }
    if plan.spec.format:
        pairs = zip(results, stores, strict=True)
        report["rounding_error"] = [_rounding_error(*pair)[None].to(device) for pair in pairs]
    return report


def attention(columns: Columns, results: Sequence[LayerResult], stacked: Tensor | None) -> Report:
    """Return the logits and the summary of the heads that read one table.

    A single token's logits are `stacked`, and are summed up here for all layers at once.
    """
    table = columns.table
    if stacked is None:
        own = [results[layer] for layer, _ in table.readers]
        by_field = zip(*(result.summary for result in own), strict=True)
        summaries = dict(zip(Summary._fields, map(list, by_field), strict=True))
        return {"logits": [result.logits for result in own], **summaries}

    is_sink = columns.is_sink
    if len(is_sink) > 1:
        borrowers = table.readers[len(table.stores) :]
        borrowed = [columns.of_layer(is_sink, place) for _, place in borrowers]
        is_sink = torch.cat([columns.retention.of_heads(is_sink), *borrowed])
    summary = summary_of(stacked, stacked.softmax(-1), is_sink, slice(None))
    return {"logits": stacked, **summary._asdict()}


def keys(plan: Plan, number: int, decision: Decision, results: Sequence[LayerResult]) -> Report:
    """Return what a trace keeps of one table's columns. Of rows that are alike, one is enough."""
    columns = decision.columns
    spec = plan.spec
    shows_scores = decision.scores is not None and spec.timing is not Timing.PROMPT
    rows = slice(1) if columns.alike and decision.scores is None else slice(None)
    report: Report = {"origins": columns.origins[rows], "until": decision.until[rows]}
    if spec.numbering.moves_keys:
        ids = seen_ids(columns, plan.shifts[number])[:, 0]
        report["ids"] = ids.expand_as(columns.origins)[rows]
    if shows_scores and decision.scores is not None:
        report["scores"] = decision.scores
        if spec.pins:
            report["scores"] = decision.scores.masked_fill(columns.is_pinned[:, None], torch.inf)
    if plan.cache.start or spec.merges:  # the keys are no longer those recorded on arrival
        key_norms = []
        value_norms = []
        for layer, place in columns.table.readers:
            store = columns.table.stores[place]
            stored = columns.vectors(store, results[layer].stored)
            key_norms.append(store.key_storage.norms(stored.keys))
            value_norms.append(store.value_storage.norms(stored.values))
        report |= {"key_norms": key_norms, "value_norms": value_norms}
    return report


def _rounding_error(result: LayerResult, store: Store) -> Tensor:
    """Return [2, tokens]: the error of a layer's keys and of its values, over their length."""
    errors = []
    both_rounded = store.unpack(result.stored)
    for rounded, exact in zip(both_rounded, result.unrounded or both_rounded, strict=True):
        error = (rounded.float() - exact.float()).norm(dim=(0, 2))
        errors.append(error / exact.float().norm(dim=(0, 2)).clamp(min=1e-30))
    return torch.stack(errors)


def _norms(stored: list[Tensor], storages: Sequence[Storage], device: torch.device) -> Tensor:
    """Return [layers, groups, tokens]. A layer that has fewer groups repeats each."""
    stored = [each if each.device == device else each.to(device) for each in stored]
    groups = {len(each) for each in stored}
    if len(groups) == len(set(storages)) == 1:
        return storages[0].norms(torch.stack(stored))
    norms = (storage.norms(each) for storage, each in zip(storages, stored, strict=True))
    return torch.stack([each.repeat_interleave(lcm(*groups) // len(each), 0) for each in norms])
