"""Whether a device has the memory for more tokens."""

from collections import Counter

import psutil
import torch

from explorer.core.cache.cache import Cache
from explorer.policies import Policy
from explorer.words import size_text


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return psutil.virtual_memory().available


def check_memory(cache: Cache, policy: Policy, heads: int, more: int) -> None:
    if more <= 1:
        return  # not worth working out on every step
    needed: Counter[torch.device] = Counter()
    most = 0
    for kv in cache.owners:
        added = [segment.table.growth(more) for segment in kv.segments]
        stored = sum(n * segment.token_bytes for n, segment in zip(added, kv.segments, strict=True))
        # Each key also takes its place in one step's attention and its working copies.
        needed[kv.layer.device] += stored + 12 * heads * max(added)
        most = max(most, *added)
    for device, size in needed.items():
        if size > 0.8 * (free := free_memory(device)):
            raise ValueError(
                f"{policy} would hold {cache.held + most:,} tokens and need about "
                f"{size_text(size)} more on {device}, where {size_text(free)} is free; use a "
                "shorter text or a smaller cache, such as Sink(4, 1020)"
            )
