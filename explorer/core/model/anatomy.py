"""Finds out how a model's attention works, by watching it handle one token at two positions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from explorer.core.model.network import Network
from explorer.core.model.rotary import Rotary


class UnsupportedModelError(ValueError):
    """The model cannot be run faithfully; the message says why."""


@dataclass(frozen=True)
class Layer:
    device: torch.device
    rotary: Rotary
    native_window: int | None  # the model's own sliding window, which counts the query
    groups: int
    key_channels: int
    value_channels: int


@dataclass(frozen=True)
class Anatomy:
    layers: tuple[Layer, ...]
    heads: int
    groups: int
    dtype: torch.dtype
    trained_length: int | None
    learned_positions: bool  # added to the embedding from a finite table, so never shifted
    learned_sink: bool
    caps_logits: bool
    slopes: tuple[float, ...]

    @property
    def native_window(self) -> int | None:
        return min((x.native_window for x in self.layers if x.native_window), default=None)

    @property
    def can_fuse(self) -> bool:
        """Whether PyTorch has a kernel for its attention that never holds the weights."""
        plain = not (self.learned_sink or self.caps_logits or self.slopes)
        return plain and all(layer.device.type != "mps" for layer in self.layers)


def examine(network: Network) -> Anatomy:
    config, family = network.twin.config.get_text_config(), network.family
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    trained = next((limit for limit in limits if limit), None)
    token = config.vocab_size // 2
    position = min(23, (switch_length(config) or trained or 24) - 1)
    here, there = network.probe(token, 0), network.probe(token, position)
    if not all(here):
        raise UnsupportedModelError(
            "some of its layers do not use transformers' attention interface: they are "
            "state-space or recurrent layers, or have attention code of their own"
        )
    if len({tuple(seen[part].shape for part in ("query", "key", "value")) for seen in here}) > 1:
        raise UnsupportedModelError("its layers have different numbers or sizes of heads")

    query, key, value = (here[0][part] for part in ("query", "key", "value"))
    learned = not torch.equal(value, there[0]["value"])  # rotation leaves values alone
    layers = []
    for number, (start, moved) in enumerate(zip(here, there, strict=True)):
        rotary = Rotary(key.shape[-1])
        if family:
            rotary = replace(rotary, frequencies=family.frequencies, interleaved=family.interleaved)
        elif not learned:
            rotary = _match_rotary(network.twin, number, start["key"], moved["key"], position)
        window, (groups, _, channels) = _native_window(config, number, start), start["key"].shape
        device, value_channels = start["key"].device, start["value"].shape[-1]
        layers.append(Layer(device, rotary, window, groups, channels, value_channels))
    return Anatomy(
        layers=tuple(layers),
        heads=len(query),
        groups=len(key),
        dtype=value.dtype,
        trained_length=trained,
        learned_positions=learned,
        learned_sink=any(seen.get("s_aux") is not None for seen in here),
        caps_logits=any(seen.get("softcap") for seen in here),
        slopes=family.slopes if family else (),
    )


def _native_window(config: Any, number: int, probed: dict[str, Any]) -> int | None:
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[number] not in ("full_attention", "sliding_attention"):
        raise UnsupportedModelError(f"layer {number} uses {kinds[number].replace('_', ' ')}")
    if "sliding_window" in probed:
        return probed["sliding_window"]
    slides = not kinds or kinds[number] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or None) if slides else None


def _match_rotary(model: Any, number: int, start: Tensor, moved: Tensor, position: int) -> Rotary:
    """The rotation that takes a layer's key at position 0 to the same key at `position`."""

    def error(rotary: Rotary) -> float:
        turned = rotary.rotation(torch.tensor([position], device=start.device)).apply(start.float())
        return float((turned - moved).norm() / moved.float().norm())

    best = min(_rotaries(model, start.shape[-1]), key=error)
    if not error(best) < (1e-3 if start.dtype == torch.float32 else 3e-2):
        raise UnsupportedModelError(
            f"layer {number} encodes positions in a way that is not a known rotation, "
            "or its keys overflow in this precision"
        )
    return best


def _rotaries(model: Any, channels: int) -> Iterator[Rotary]:
    yield Rotary(channels)
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq") and 2 * len(buffer) <= channels:
            for interleaved in (False, True):
                yield Rotary(channels, tuple(buffer.tolist()), interleaved)


def switch_length(config: Any) -> int | None:
    """The length beyond which LongRoPE or dynamic scaling changes the frequencies."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(config.max_position_embeddings) if rope.get("rope_type") == "dynamic" else None


def stretched(anatomy: Anatomy, config: Any, length: int) -> Anatomy:
    """The anatomy with the frequencies that transformers uses for `length` tokens."""
    switch = switch_length(config)
    if switch is None or length <= switch:
        return anatomy
    compute = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]]
    frequencies = tuple(compute(config, seq_len=length)[0].tolist())
    layers = (
        replace(x, rotary=replace(x.rotary, frequencies=frequencies)) if x.rotary.frequencies else x
        for x in anatomy.layers
    )
    return replace(anatomy, layers=tuple(layers))
