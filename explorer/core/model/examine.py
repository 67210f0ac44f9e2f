"""Finds out how a model's attention works, by watching it handle one token at a few positions."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from math import lcm
from typing import Any, NamedTuple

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

_POSITION = 23  # the token's key there is compared with its key at 0
_FAR = 2**20  # a position at which any scaling of queries shows


class _Window(NamedTuple):
    """As `native_window` and `chunked` in `Layer`."""

    size: int | None = None
    chunked: bool = False


def examine(network: Network) -> Anatomy:
    """Return a model's anatomy, or raise UnsupportedModelError."""
    config = network.config
    family = network.family
    trained = trained_length(config)
    position = min(_POSITION, (switch_length(config) or trained or _POSITION + 1) - 1)
    state_cache = StateCache(config)
    at_zero = network.probe(0, state_cache)
    moved = network.probe(position, StateCache(config))
    _require_plain_attention(at_zero, state_cache)

    first = next(iter(at_zero))
    value = at_zero[first].value
    learned = not torch.equal(value, moved[first].value)  # rotation leaves values alone
    windows = _windows(network, at_zero)
    rotaries = cache(lambda channels: list(_rotaries(network.twin, channels)))
    layers: list[Layer] = []
    for number, seen in at_zero.items():
        groups, _, channels = seen.key.shape
        rotary = Rotary(channels)
        if family:
            rotary = replace(rotary, frequencies=family.frequencies, interleaved=family.interleaved)
        elif not learned:
            known = rotaries(channels)
            rotary = _match_rotary(known, number, seen.key, moved[number].key, position)
        makes_keys = family is not None or number in state_cache.updated
        lender = None if makes_keys else _lender(at_zero, number)
        layer = Layer(
            number=number,
            device=seen.key.device if lender is None else layers[lender].device,
            rotary=rotary,
            native_window=windows[number].size,
            chunked=windows[number].chunked,
            groups=groups,
            key_channels=channels,
            value_channels=seen.value.shape[-1],
            learned_sink=seen.options.get("s_aux") is not None,
            borrows_from=lender,
        )
        layers.append(layer)
    latents = sum(setting(config, name) or 0 for name in ("kv_lora_rank", "qk_rope_head_dim"))
    return Anatomy(
        layers=tuple(layers),
        heads=len(at_zero[first].query),
        groups=lcm(*(layer.groups for layer in layers)),
        dtype=value.dtype,
        trained_length=trained,
        learned_positions=learned,
        scales_queries_by=None if family or learned else _query_scaling(network, at_zero),
        caps_logits=any(seen.options.get("softcap") for seen in at_zero.values()),
        slopes=family.slopes if family else (),
        state_bytes=state_cache.state_bytes,
        reads_singly=_forgets_in_chunks(network, state_cache),
        latent_bytes=latents * len(layers) * value.itemsize,
        most_positions=_most_positions(config, trained if learned else None),
        most_keys=_most_keys(config, at_zero),
    )


def _require_plain_attention(probed: dict[int, Probed], state_cache: StateCache) -> None:
    if missed := sorted(state_cache.updated - set(probed)):
        raise UnsupportedModelError(
            f"layer {missed[0]} does not go through transformers' attention interface: it has "
            "attention code of its own, or its forward has been replaced"
        )
    if not probed:
        raise UnsupportedModelError("none of its layers uses transformers' attention interface")
    if len({len(seen.query) for seen in probed.values()}) > 1:
        raise UnsupportedModelError("its layers have different numbers of query heads")
    for number, seen in probed.items():
        if seen.calls > 1:
            raise UnsupportedModelError(f"layer {number} attends more than once for each token")
        if seen.key.shape[1] > 1:
            raise UnsupportedModelError(f"layer {number} attends to keys that belong to no token")
        if not all(each.isfinite().all() for each in (seen.query, seen.key, seen.value)):
            dtype = str(seen.key.dtype).removeprefix("torch.")
            raise UnsupportedModelError(f"layer {number} overflows or gives NaN in {dtype}")


def _lender(probed: dict[int, Probed], number: int) -> int | None:
    """Return the index of the earlier layer that made this one's keys and values, if one did."""
    key = probed[number].key.cpu()
    value = probed[number].value.cpu()
    for index, (other, seen) in enumerate(probed.items()):
        if torch.equal(seen.key.cpu(), key) and torch.equal(seen.value.cpu(), value):
            return None if other == number else index
    return None


def _windows(network: Network, probed: dict[int, Probed]) -> dict[int, _Window]:
    """Read each layer's window off the mask that stock transformers makes for a far token."""
    if network.family:
        return {number: _Window(network.family.windows.get(number)) for number in probed}
    sliding = setting(network.config, "sliding_window")
    chunk = setting(network.config, "attention_chunk_size")
    of_layers = [seen.options.get("sliding_window") for seen in probed.values()]
    sizes = {size for size in (sliding, chunk, *of_layers) if size}
    if not sizes:
        return dict.fromkeys(probed, _Window())
    index = 2 * max(sizes)  # a window is full there, and the largest chunk has just begun
    known: dict[int, _Window] = {}  # by how many keys that token sees
    if chunk:
        known[index % chunk + 1] = _Window(chunk, chunked=True)
    known |= {size: _Window(size) for size in sizes}
    known[index + 1] = _Window()
    windows = {}
    for number, mask in network.masks(index).items():
        if mask is None or mask.shape[-1] != index + 1:  # the layer makes a mask of its own
            windows[number] = _Window(probed[number].options.get("sliding_window", sliding))
            continue
        visible = mask[0, 0, 0] == 0
        count = int(visible.sum())
        if count not in known or not visible[-count:].all():
            raise UnsupportedModelError(f"layer {number}'s mask is no sliding window or chunk")
        windows[number] = known[count]
    return windows


def _query_scaling(network: Network, near: dict[int, Probed]) -> str | None:
    """Return `Anatomy.scales_queries_by`.

    It is set if position changes the queries, and nothing else, once the rotation is held still.
    """

    def changed(start: int) -> set[str]:
        far = network.probe(_FAR, StateCache(network.config, start))
        return {
            part
            for number, part in product(near, ("query", "key", "value"))
            if not torch.equal(getattr(near[number], part), getattr(far[number], part))
        }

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
    by_layer = (getattr(layer, "recurrent_states", {}).values() for layer in wiped.layers)
    recurrent = [each for states in by_layer for each in states if each is not None]
    if not recurrent:
        return False
    for tensor in recurrent:
        tensor.zero_()
    for each in (kept, wiped):
        network.probe(0, each, [1, 2])
    return all(map(torch.equal, kept.tensors, wiped.tensors))


def _most_positions(config: Any, learned: int | None) -> Ceiling | None:
    """Return any limit on position ids. `learned` is the number of learned positions."""
    if learned:
        return Ceiling(learned, f"the model's position table has {learned}")
    if size := setting(config, "unscaled_positions"):
        return Ceiling(size, f"beyond {size} the model scales them by a rule of its own")
    by_layer_type = (getattr(config, "rope_parameters", None) or {}).values()
    switches = (switch_length(config, rope) for rope in by_layer_type if isinstance(rope, dict))
    if size := min(filter(None, switches), default=None):
        return Ceiling(size, f"beyond {size} some of its layers change their rotary frequencies")
    return None


def _most_keys(config: Any, probed: dict[int, Probed]) -> Ceiling | None:
    """Return up to how many keys an indexer, which picks those that a query sees, takes all."""
    if size := setting(config, "indexer_budget", "index_topk", "keep_window_size"):
        return Ceiling(size, f"beyond {size} the model's own indexer picks among them")
    if any(seen.options.get("indices") is not None for seen in probed.values()):
        raise UnsupportedModelError("an indexer picks the keys that each query sees")
    return None


def _match_rotary(
    known: list[Rotary], number: int, start: Tensor, moved: Tensor, position: int
) -> Rotary:
    """Return the rotation that takes a layer's key at position 0 to the same key at `position`."""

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
    """Yield every rotation that the model's frequencies could stand for, and first none at all."""
    yield Rotary(channels)
    buffers = (each for name, each in model.named_buffers() if name.endswith("inv_freq"))
    for frequencies in dict.fromkeys(tuple(each.tolist()) for each in buffers):
        unrotated = channels - 2 * len(frequencies)  # they come either last or first
        if unrotated < 0:
            continue
        for interleaved, start, sign in product((False, True), sorted({0, unrotated}), (1, -1)):
            signed = tuple(sign * each for each in frequencies)
            yield Rotary(channels, signed, interleaved, start)
