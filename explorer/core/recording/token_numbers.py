"""The numbers that a trace keeps of every token, worked out on the device."""

from collections.abc import Sequence
from math import lcm

import torch
from torch import Tensor

from explorer.core.attention.single import LoneResult
from explorer.core.attention.weights import LayerResult
from explorer.core.cache.layer import LayerCache
from explorer.core.cache.storage import Storage
from explorer.core.recording.transfer import gathered
from explorer.record.info import LIKELIEST


def token_numbers(
    tokens: Tensor,
    logits: Tensor,
    before: Tensor | None,
    results: Sequence[LayerResult | LoneResult],
    layers: Sequence[LayerCache],
) -> dict[str, Tensor]:
    """`logits` follow each of `tokens`, and `before` predicted the first, if anything did.

    The norms are [layers, groups, all tokens of the pass].
    """
    device, tokens = logits.device, tokens.to(logits.device)
    # A few rows at a time, so that the working copies stay in the processor's cache.
    parts = logits.split(8 if logits.is_cpu else 1024)
    totals = torch.cat([part.logsumexp(-1, keepdim=True) for part in parts])
    before = torch.full_like(logits[0], torch.nan) if before is None else before
    first = before.logsumexp(0) - before.gather(0, tokens[:1])
    others = totals[:-1] - logits[:-1].gather(1, tokens[1:, None])
    best = logits.topk(LIKELIEST)
    keys = gathered([result.keys for result in results], device)
    values = gathered([result.values for result in results], device)
    return {
        "loss": torch.cat([first, others[:, 0]]),
        "likeliest_ids": best.indices,
        "likeliest_probabilities": (best.values - totals).exp(),
        "key_norm": _norms(keys, [layer.key_storage for layer in layers]),
        "value_norm": _norms(values, [layer.value_storage for layer in layers]),
    }


def _norms(stored: list[Tensor], storages: list[Storage]) -> Tensor:
    counts = {each.shape[0] for each in stored}
    if len(counts) == len(set(storages)) == 1:
        return storages[0].norms(torch.stack(stored))
    norms = (storage.norms(each) for storage, each in zip(storages, stored, strict=True))
    return torch.stack([each.repeat_interleave(lcm(*counts) // len(each), 0) for each in norms])
