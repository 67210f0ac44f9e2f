"""Finds out how a model's attention works, by watching it handle one token at a few positions."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from math import lcm
from typing import Any

import torch
from torch import Tensor

from explorer.core.model.anatomy import (
    Anatomy,
    Ceiling,
    Layer,
    UnsupportedModelError,
    setting,
    switch_length,
    trained_length,
)
from explorer.core.model.guards import is_exact
from explorer.core.model.network import Network, Probed
from explorer.core.model.rotary import Rotary
from explorer.core.model.state_cache import StateCache

_POSITION = 23
_FAR = 2**20
Window = tuple[int | None, bool]  # a size, and whether it is a chunk's


def examine(network: Network) -> Anatomy:
    config = network.config
    family = network.family
    trained = trained_length(config)
    position = min(_POSITION, (switch_length(config) or trained or _POSITION + 1) - 1)
    state_cache = StateCache(config)
    here = network.probe(0, state_cache)
    there = network.probe(position, StateCache(config))
    _require_plain_attention(here, state_cache)

    first = next(iter(here))
    query = here[first]["query"]
    value = here[first]["value"]
    learned = not torch.equal(value, there[first]["value"])  # rotation leaves values alone
    windows = _windows(network, here)
    rotaries = cache(lambda channels: list(_rotaries(network.twin, channels)))
    layers: list[Layer] = []
    for number, seen in here.items():
        key = seen["key"]
        (window, chunked) = windows[number]
        rotary = Rotary(key.shape[-1])
        if family:
            rotary = replace(rotary, frequencies=family.frequencies, interleaved=family.interleaved)
        elif not learned:
            rotary = _match_rotary(
                rotaries(key.shape[-1]), number, key, there[number]["key"], position
            )
        source = None if family or number in state_cache.updated else _source(here, number)
        layer = Layer(
            number=number,
            device=key.device if source is None else layers[source].device,
            rotary=rotary,
            native_window=window,
            chunked=chunked,
            groups=len(key),
            key_channels=key.shape[-1],
            value_channels=seen["value"].shape[-1],
            learned_sink=seen.get("s_aux") is not None,
            borrows_from=source,
        )
        layers.append(layer)
    latents = sum(setting(config, name) or 0 for name in ("kv_lora_rank", "qk_rope_head_dim"))
    return Anatomy(
        layers=tuple(layers),
        heads=len(query),
        groups=lcm(*(layer.groups for layer in layers)),
        dtype=value.dtype,
        trained_length=trained,
        learned_positions=learned,
        scales_queries_by=None if family or learned else _query_scaling(network, here),
        caps_logits=any(seen.get("softcap") for seen in here.values()),
        slopes=family.slopes if family else (),
        state_bytes=state_cache.state_bytes,
        reads_singly=_forgets_in_chunks(network, state_cache),
        latent_bytes=latents * len(layers) * value.itemsize,
        most_positions=_most_positions(config, trained if learned else None),
        most_keys=_most_keys(config, here),
    )


def _require_plain_attention(probed: dict[int, Probed], state_cache: StateCache) -> None:
    if missed := sorted(state_cache.updated - set(probed)):
        raise UnsupportedModelError(
            f"layer {missed[0]} does not go through transformers' attention interface: it has "
            "attention code of its own, or its forward has been replaced"
        )
    if not probed:
        raise UnsupportedModelError("none of its layers uses transformers' attention interface")
    if len({len(seen["query"]) for seen in probed.values()}) > 1:
        raise UnsupportedModelError("its layers have different numbers of query heads")
    for number, seen in probed.items():
        if seen["calls"] > 1:
            raise UnsupportedModelError(f"layer {number} attends more than once for each token")
        if seen["key"].shape[1] > 1:
            raise UnsupportedModelError(f"layer {number} attends to keys that belong to no token")
        if not all(seen[part].isfinite().all() for part in ("query", "key", "value")):
            dtype = str(seen["key"].dtype).removeprefix("torch.")
            raise UnsupportedModelError(f"layer {number} overflows or gives NaN in {dtype}")


def _source(probed: dict[int, Probed], number: int) -> int | None:
    """The earlier row that made a layer's keys and values."""
    for row, (other, seen) in enumerate(probed.items()):
        pairs = ((seen[part].cpu(), probed[number][part].cpu()) for part in ("key", "value"))
        if all(torch.equal(*pair) for pair in pairs):
            return None if other == number else row
    return None


def _windows(network: Network, probed: dict[int, Probed]) -> dict[int, Window]:
    """Read off the masks that stock transformers makes for a far token."""
    if network.family:
        return {number: (network.family.windows.get(number), False) for number in probed}
    named = [setting(network.config, name) for name in ("sliding_window", "attention_chunk_size")]
    sizes = set(filter(None, [*named, *(seen.get("sliding_window") for seen in probed.values())]))
    if not sizes:
        return dict.fromkeys(probed, (None, False))
    index = 2 * max(sizes)  # a window is full there, and the largest chunk has just begun
    known: dict[int, Window] = {index % size + 1: (size, True) for size in filter(None, named[1:])}
    known |= {size: (size, False) for size in sizes} | {index + 1: (None, False)}
    windows = {}
    for number, mask in network.masks(index).items():
        if mask is None or mask.shape[-1] != index + 1:  # the layer makes a mask of its own
            windows[number] = probed[number].get("sliding_window", named[0]), False
            continue
        visible = mask[0, 0, 0] == 0
        count = int(visible.sum())
        if count not in known or not visible[-count:].all():
            raise UnsupportedModelError(f"layer {number}'s mask is no sliding window or chunk")
        windows[number] = known[count]
    return windows


def _query_scaling(network: Network, near: dict[int, Probed]) -> str | None:
    """Whether position changes the queries, and nothing else, once the rotation is held still."""

    def changed(start: int) -> set[str]:
        far = network.probe(_FAR, StateCache(network.config, start))
        parts = product(near, ("query", "key", "value"))
        return {part for at, part in parts if not torch.equal(near[at][part], far[at][part])}

    if not (handles := network.hold_rotation()):
        return None
    try:
        if changed(_FAR) != {"query"}:
            return None
        return "ids" if changed(0) else "cache"
    finally:
        for handle in handles:
            handle.remove()


@torch.inference_mode()
def _forgets_in_chunks(network: Network, state: StateCache) -> bool:
    """Whether several tokens leave the same state behind, whatever state they met."""
    kept = state.copy()
    wiped = state.copy()
    found = (getattr(layer, "recurrent_states", {}).values() for layer in wiped.layers)
    if not [each.zero_() for states in found for each in states if each is not None]:
        return False
    for each in (kept, wiped):
        network.probe(0, each, [1, 2])
    return all(map(torch.equal, kept.tensors, wiped.tensors))


def _most_positions(config: Any, table: int | None) -> Ceiling | None:
    if table:
        return Ceiling(table, f"the model's position table has {table}")
    if size := setting(config, "unscaled_positions"):
        return Ceiling(size, f"beyond {size} the model scales them by a rule of its own")
    by_layer_type = (getattr(config, "rope_parameters", None) or {}).values()
    switches = (switch_length(config, rope) for rope in by_layer_type if isinstance(rope, dict))
    if size := min(filter(None, switches), default=None):
        return Ceiling(size, f"beyond {size} some of its layers change their rotary frequencies")
    return None


def _most_keys(config: Any, probed: dict[int, Probed]) -> Ceiling | None:
    """An indexer picks which keys each query sees, but takes them all while they are few."""
    if size := setting(config, "indexer_budget", "index_topk", "keep_window_size"):
        return Ceiling(size, f"beyond {size} the model's own indexer picks among them")
    if any(seen.get("indices") is not None for seen in probed.values()):
        raise UnsupportedModelError("an indexer picks the keys that each query sees")
    return None


def _match_rotary(
    known: list[Rotary], number: int, start: Tensor, moved: Tensor, position: int
) -> Rotary:
    """The rotation that takes a layer's key at position 0 to the same key at `position`."""

    def error(rotary: Rotary) -> float:
        turned = rotary.rotation(torch.tensor([position], device=start.device)).apply(start.float())
        return float((turned - moved).norm())

    best = min(known, key=error)
    if error(best) > (1e-3 if is_exact(start) else 3e-2) * float(moved.float().norm()):
        raise UnsupportedModelError(
            f"layer {number} encodes positions in a way that is not a known rotation"
        )
    return best


def _rotaries(model: Any, channels: int) -> Iterator[Rotary]:
    yield Rotary(channels)
    found = (each for name, each in model.named_buffers() if name.endswith("inv_freq"))
    for frequencies in dict.fromkeys(tuple(each.tolist()) for each in found):
        if (still := channels - 2 * len(frequencies)) >= 0:
            for interleaved, start, sign in product((False, True), sorted({0, still}), (1, -1)):
                yield Rotary(channels, tuple(sign * x for x in frequencies), interleaved, start)
