"""Whether a device has the memory for more tokens."""

import ctypes
import sys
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
    free = psutil.virtual_memory().available
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return free


def check_memory(cache: Cache, policy: Policy, more: int) -> None:
    if more <= 1:
        return  # not worth working out on every step
    needed: Counter[torch.device] = Counter()
    for table in cache.tables:
        # Each key also takes its place in one step's attention and its working copies.
        working = 12 * cache.anatomy.heads * len(table.segments)
        device = table.segments[0].layer.device
        needed[device] += table.growth(more) * (int(table.row_bytes.sum()) + working)
    for device, size in needed.items():
        if size > 0.8 * (free := free_memory(device)):
            most = cache.held + max(table.growth(more) for table in cache.tables)
            raise ValueError(
                f"{policy} would hold {most:,} tokens and need about {size_text(size)} more on "
                f"{device}, where {size_text(free)} is free; use a shorter text or a smaller "
                "cache, such as Sink(4, 1020)"
            )


def release_free_memory() -> None:
    """glibc often cannot reuse a chunk's freed logits, and would keep gigabytes of them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
