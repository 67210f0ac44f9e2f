"""Turns accepted tokens of a pass into a trace's records, with one copy from the device."""

import numpy as np
import torch
from torch import Tensor

from explorer.core.runtime.details import Details
from explorer.core.runtime.forward import Pass
from explorer.core.runtime.transfer import Transfer, gathered
from explorer.record.detail import Detail
from explorer.record.info import LIKELIEST
from explorer.record.records import Records


@torch.inference_mode()
def record(
    records: Records, tried: Pass, rows: slice, logits_before: np.ndarray
) -> tuple[np.ndarray, dict[int, Detail]]:
    """The numbers of `rows`, and the details of those recorded. Call it before they are stored."""
    info, tokens, details = records.info, tried.tokens[rows], Details(records.info, tried, rows)
    by_group = (info.layers, info.groups, len(tried.tokens))
    shapes = {
        "chosen": (len(tokens) - 1, 1),
        "likeliest_ids": (len(tokens), LIKELIEST),
        "likeliest_probabilities": (len(tokens), LIKELIEST),
        "key_norm": by_group,
        "value_norm": by_group,
        "sink_mass": (info.layers, *tried.results[0].sink_mass.shape),
    }
    transfer = Transfer(tried.logits.device, shapes | details.shapes, ("likeliest_ids", "origins"))
    _stage(transfer, tried, tokens, tried.logits[rows])
    details.stage(transfer)
    host = transfer.fetch()

    numbers = np.zeros(len(tokens), records.number_type)
    numbers["token_id"] = tokens
    numbers["loss"] = np.append(_first_loss(logits_before, tokens[0]), -host["chosen"])
    for name in ("likeliest_ids", "likeliest_probabilities"):
        numbers[name] = host[name]
    for name in ("sink_mass", "key_norm", "value_norm"):
        numbers[name] = np.moveaxis(host[name], -1, 0)[rows].reshape(numbers[name].shape)
    return numbers, details.read(host)


def _stage(transfer: Transfer, tried: Pass, tokens: list[int], logits: Tensor) -> None:
    out, first = transfer.tensors, tried.plan.cache.layers[0]
    # A few rows at a time, so that the working copies stay in the processor's cache.
    totals = torch.cat([part.logsumexp(-1, keepdim=True) for part in logits.split(8)])
    best = logits.topk(LIKELIEST)
    following = torch.tensor(tokens[1:], dtype=torch.long, device=logits.device)
    out["chosen"].copy_(logits[:-1].gather(1, following[:, None]) - totals[:-1])
    out["likeliest_ids"].copy_(best.indices)
    out["likeliest_probabilities"].copy_((best.values - totals).exp())
    keys = torch.stack(gathered([result.keys for result in tried.results], logits.device))
    values = torch.stack(gathered([result.values for result in tried.results], logits.device))
    out["key_norm"].copy_(first.key_storage.norms(keys))
    out["value_norm"].copy_(first.value_storage.norms(values))
    transfer.stack("sink_mass", [result.sink_mass for result in tried.results])


def _first_loss(logits: np.ndarray, token: int) -> float:
    if not len(logits):
        return float("nan")  # nothing predicts the stream's first token
    shifted = logits - logits.max()
    return float(np.log(np.exp(shifted).sum()) - shifted[token])
