"""How a model's attention works. `examine.py` finds it out."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from explorer.core.model.rotary import Rotary


class UnsupportedModelError(ValueError):
    """The model cannot be run faithfully; the message says why."""


@dataclass(frozen=True)
class Layer:
    """An attention layer. Its *index* is that in `Anatomy.layers`, and in every array."""

    number: int  # among all of the model's layers
    device: torch.device
    rotary: Rotary
    native_window: int | None  # the model's own limit on how far it looks, which counts the query
    chunked: bool  # that window does not slide, but starts afresh at each multiple of its size
    groups: int
    key_channels: int
    value_channels: int
    learned_sink: bool
    borrows_from: int | None  # the index of the layer whose keys it uses, if it makes none


class Ceiling(NamedTuple):
    """A limit beyond which a model cannot be followed."""

    size: int
    reason: str


@dataclass(frozen=True)
class Anatomy:
    layers: tuple[Layer, ...]
    heads: int
    groups: int  # in arrays. A layer that has fewer repeats each of its own
    dtype: torch.dtype
    trained_length: int | None
    learned_positions: bool  # added to the embedding from a finite table, so never shifted
    # Where a model whose queries grow with their position gets that: from the "ids" or the "cache".
    scales_queries_by: str | None
    caps_logits: bool
    slopes: tuple[float, ...]  # by head, under ALiBi
    state_bytes: int  # of a hybrid's recurrent layers
    reads_singly: bool  # those forget their state when they are given several tokens
    latent_bytes: int  # what a token would take under latent attention, if it were not expanded
    most_positions: Ceiling | None
    most_keys: Ceiling | None  # that one query may see

    @property
    def owners(self) -> list[int]:
        """The indices of the layers that make keys of their own."""
        return [index for index, layer in enumerate(self.layers) if layer.borrows_from is None]

    @property
    def owner_of(self) -> list[int]:
        """For each layer, the index into `owners` of the one whose keys it uses."""
        owners = self.owners
        return [
            owners.index(index if layer.borrows_from is None else layer.borrows_from)
            for index, layer in enumerate(self.layers)
        ]

    def told_positions(self, stored_at: Tensor, query_ids: Tensor) -> Tensor:
        """Return the positions that the model is told. At 0, it hands over unrotated keys."""
        if self.scales_queries_by:  # its rotation is held still by `Network.hold_rotation`
            return query_ids
        return stored_at if self.learned_positions else torch.zeros_like(stored_at)

    @property
    def native_window(self) -> int | None:
        return min((x.native_window for x in self.layers if x.native_window), default=None)

    @property
    def learned_sink(self) -> bool:
        return any(layer.learned_sink for layer in self.layers)

    @property
    def can_fuse(self) -> bool:
        """Whether PyTorch has a kernel for its attention that never holds the weights."""
        plain = not (self.learned_sink or self.caps_logits or self.slopes)
        devices = {layer.device for layer in self.layers}
        return plain and all(_has_fused_kernel(device, self.dtype) for device in devices)


def _has_fused_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether there is a fused kernel that takes a mask. Before Ampere, bfloat16 has none."""
    if device.type != "cuda":
        return device.type != "mps"
    vectors = torch.empty(1, 1, 8, 64, dtype=dtype, device=device)
    cuda = torch.backends.cuda
    mask = vectors.new_empty(1, 1, 8, 8)
    return cuda.can_use_efficient_attention(
        cuda.SDPAParams(vectors, vectors, vectors, mask, 0.0, False, False)
    )


def setting(config: Any, *names: str) -> int | None:
    """Return the value of the first of these settings that a config has."""
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def trained_length(config: Any) -> int | None:
    return setting(config, "max_position_embeddings", "max_seq_len")


def switch_length(config: Any, rope: dict[str, Any] | None = None) -> int | None:
    """Return the length beyond which LongRoPE or dynamic scaling changes the frequencies.

    `rope` are the parameters of one type of layer, in a config that has several.
    """
    rope = rope or getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(config.max_position_embeddings) if rope.get("rope_type") == "dynamic" else None


def stretched(anatomy: Anatomy, config: Any, length: int) -> Anatomy:
    """Return the anatomy with the frequencies that transformers uses for `length` tokens.

    A key is rotated only once, so its positions end where transformers would take other ones.
    """
    switch = switch_length(config)
    if switch is None:
        return anatomy
    kind = config.rope_parameters["rope_type"]
    if length <= switch or kind == "dynamic":  # LongRoPE has only one set of long frequencies
        most = max(length, switch)
        reason = (
            f"beyond {most} the model changes its rotary frequencies, and the cached keys have "
            "the earlier ones (a new stream takes a longer text in its first feed)"
        )
        ceilings = filter(None, (Ceiling(most, reason), anatomy.most_positions))
        anatomy = replace(anatomy, most_positions=min(ceilings))
    if length <= switch:
        return anatomy
    frequencies = tuple(ROPE_INIT_FUNCTIONS[kind](config, seq_len=length)[0].tolist())
    layers = []
    for layer in anatomy.layers:
        rotary = layer.rotary
        if rotary.frequencies:
            rotary = replace(rotary, frequencies=frequencies)
        layers.append(replace(layer, rotary=rotary))
    return replace(anatomy, layers=tuple(layers))
