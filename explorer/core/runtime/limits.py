"""What a model or a machine cannot do with a policy: refusals before any work, and notes."""

import warnings
from collections import Counter
from typing import Any

import psutil
import torch

from explorer.checks import size_text
from explorer.core.cache.cache import Cache
from explorer.core.model.anatomy import Anatomy, switch_length
from explorer.core.policies import Policy

ENDLESS = 2**62  # a stream length that no budget reaches


def review(anatomy: Anatomy, asked: Policy, run: Policy) -> list[str]:
    """Refuse a policy that cannot work on this model, and describe any limit that it meets."""
    notes = []
    budget, trained, native = run.budget, anatomy.trained_length, anatomy.native_window
    if budget and run.reach(ENDLESS) < ENDLESS:
        check_table(anatomy, budget + 1)
    if budget and trained and budget > trained:
        notes.append(
            f"The cache's {budget} tokens exceed the model's trained length of {trained}, "
            "so expect poor predictions once it fills."
        )
        warnings.warn(notes[-1], stacklevel=5)
    if run != asked.as_run(shiftable=True):
        notes.append(
            "This model's positions are learned and cannot be shifted. Position ids stop at the "
            "cache's length instead, as with stale positions, which hurts its predictions."
        )
    if native:
        sliding = sum(layer.native_window is not None for layer in anatomy.layers)
        where = f"sliding window of {native} tokens ({sliding} of {len(anatomy.layers)} layers)"
        if run.reach(ENDLESS) <= native:
            notes.append(f"The cache is the limit that binds: it fits in the model's own {where}.")
        else:
            notes.append(
                f"The model's own {where} is the limit that binds: there, keys further back "
                "are dropped whatever the policy, sinks included."
            )
    return notes


def fits_table(anatomy: Anatomy, positions: int) -> bool:
    return not anatomy.learned_positions or positions <= (anatomy.trained_length or ENDLESS)


def check_table(anatomy: Anatomy, positions: int) -> None:
    if not fits_table(anatomy, positions):
        raise ValueError(
            f"this needs {positions} positions, but the model's position table has "
            f"{anatomy.trained_length}; use a Sink policy whose sinks + window is smaller than that"
        )


def note_frequencies(config: Any, planned: int, reach: int, notes: list[str]) -> None:
    """Say so, once, when a stream outgrows the rotary frequencies that were chosen for it."""
    switch = switch_length(config)
    if switch is None or reach <= max(planned, switch):
        return
    if planned > switch and config.rope_parameters["rope_type"] == "longrope":
        return  # it has only one set of long frequencies
    note = (
        f"This model changes its rotary frequencies beyond {switch} tokens, but the stream keeps "
        f"those for its first feed of {planned}. Feed a long text in one call."
    )
    if note not in notes:
        notes.append(note)
        warnings.warn(note, stacklevel=2)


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
    for kv in cache.layers:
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
