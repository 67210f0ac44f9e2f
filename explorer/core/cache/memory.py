"""Whether a device has the memory for more tokens."""

import ctypes
import sys
from collections import Counter

import psutil
import torch

from explorer.core.cache.cache import Cache
from explorer.words import size_text


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    free = psutil.virtual_memory().available
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return free


def least_free(cache: Cache) -> int:
    """Return the free bytes of the fullest device that holds a part of the cache."""
    return min(map(free_memory, {table.retention.layer.device for table in cache.tables}))


def growth_bytes(cache: Cache, more: int) -> Counter[torch.device]:
    """Return by device what the cache is expected to need for `more` tokens."""
    needed: Counter[torch.device] = Counter()
    for table in cache.tables:
        growth = table.growth(more)
        # Each column also takes room in one step's attention and its working copies.
        working = 12 * cache.anatomy.heads * len(table.stores) * int(growth.max())
        needed[table.retention.layer.device] += int(table.row_bytes @ growth) + working
    return needed


def check_memory(cache: Cache, more: int) -> None:
    if more <= 1:
        return  # not worth working out on every step
    for device, size in growth_bytes(cache, more).items():
        free = free_memory(device)
        if size > 0.8 * free:
            most = max(int((table.held + table.growth(more)).max()) for table in cache.tables)
            raise ValueError(
                f"{cache.spec.policy.label} would hold {most:,} tokens and need about "
                f"{size_text(size)} more on {device}, where {size_text(free)} is free; use a "
                "shorter text or a smaller cache, such as Sink(4, 1020)"
            )


def release_free_memory() -> None:
    """glibc often cannot reuse a chunk's freed logits, and would keep gigabytes of them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
