"""Turns accepted tokens of a pass into a trace's records, with one copy from the device."""

from typing import Any

import numpy as np
import torch

from explorer.core.attention.forward import Pass
from explorer.core.engine import Engine, Tried
from explorer.core.recording.details import Details
from explorer.core.recording.stepped import Stepped
from explorer.core.recording.token_numbers import token_numbers
from explorer.core.recording.transfer import Transfer, gathered, layout_of
from explorer.record.detail import Detail
from explorer.record.info import RunInfo
from explorer.record.records import Records


def record(
    records: Records, engine: Engine, tried: Tried, rows: slice
) -> tuple[np.ndarray, dict[int, Detail]]:
    """The numbers of `rows`, and the details of those recorded. Call it before they are stored."""
    info, tokens = records.info, tried.tokens[rows]
    if isinstance(tried, Stepped):
        host = tried.report | {"sink_mass": tried.by_head("sink_mass", info)[..., None]}
        details = {int(tried.index[0]): tried.detail(info, engine.policy.unwrapped.position_ids)}
    else:
        host, details = _fetch(info, engine, tried, rows)
    numbers = np.zeros(len(tokens), records.number_type)
    numbers["token_id"] = tokens
    for name in ("loss", "likeliest_ids", "likeliest_probabilities"):
        numbers[name] = host[name]
    for name in ("sink_mass", "key_norm", "value_norm"):
        numbers[name] = np.moveaxis(host[name], -1, 0)[rows].reshape(numbers[name].shape)
    return numbers, details


@torch.inference_mode()
def _fetch(
    info: RunInfo, engine: Engine, tried: Pass, rows: slice
) -> tuple[dict[Any, np.ndarray], dict[int, Detail]]:
    device, results, details = tried.logits.device, tried.results, Details(info, tried, rows)
    tokens, before = torch.tensor(tried.tokens[rows]), engine.logits if len(engine) else None
    small = token_numbers(tokens, tried.logits[rows], before, results, tried.plan.cache.layers)
    for name in ("sink_mass", "top_logit", "top_share"):
        by_head = [getattr(each, name).flatten(0, 1) for each in results]
        small[name] = torch.stack(gathered(by_head, device))
    transfer = Transfer.empty(layout_of(small) | details.layout, device)
    out = transfer.tensors()
    for name, tensor in small.items():
        out[name].copy_(tensor)
    details.stage(out)
    host = transfer.fetch()
    return host, details.read(host)
