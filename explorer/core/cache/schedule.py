"""When layers are cut, which is when a policy evicts many keys at once. A pass ends at each cut."""

import numpy as np

from explorer.core.cache.cache import Cache
from explorer.core.cache.spec import Spec, Timing


def tokens_to_cut(cache: Cache, length: int) -> dict[int, int]:
    """Return by layer how many more tokens will at least be read before its next cut.

    The stream has `length` tokens. Layers with no cut to come are left out.
    """
    spec = cache.spec
    if length < spec.prompt:
        return dict.fromkeys(cut_after_prompt(spec), spec.prompt - length)
    if spec.timing is not Timing.PERIOD:
        return {}
    found: dict[int, int] = {}
    for table in cache.tables:
        retention = table.retention
        held = (table.held - retention.pinned(length))[retention.head_rows]
        if retention.competes:
            held = held.sum(1, keepdims=True) // held.shape[1]
        due = np.array([rule.capacity + rule.period for rule in retention.rules])
        left = (due[retention.head_rows] - held).min(1)
        found |= zip(retention.layers, left.tolist(), strict=True)
    return found


def voters_of(spec: Spec, layer: int) -> int:
    """Return how many of the newest tokens have a say when a layer is cut."""
    return max(head.voters for head in spec.heads[layer])


def voters_in(spec: Spec, layer: int, to_cut: int | None, tokens: int) -> int:
    """Return how many of the next `tokens` may have a say in a cut that is `to_cut` tokens away."""
    if to_cut is None:
        return 0
    return max(0, min(tokens, tokens - to_cut + voters_of(spec, layer)))


def first_voter(spec: Spec) -> int:
    """Return the first token of the prompt whose attention is needed for its cut."""
    voters = (voters_of(spec, layer) for layer in cut_after_prompt(spec))
    return spec.prompt - max(voters, default=0)


def cut_after_prompt(spec: Spec) -> list[int]:
    """Return the layers in which some head has no room for the whole prompt."""
    return [
        layer
        for layer in spec.anatomy.owners
        if any(head.capacity < spec.prompt for head in spec.heads[layer])
    ]
