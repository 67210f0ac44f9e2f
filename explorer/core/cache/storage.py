"""The forms in which a key or a value is stored. policies/formats.py names them."""

from dataclasses import dataclass
from functools import cache, cached_property
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.rounding import METHODS, Method, hadamard
from explorer.core.model.anatomy import Anatomy, Layer
from explorer.policies.formats import Code, Format


@dataclass(frozen=True)
class Storage:
    """Keeps vectors as the model made them. Its subclasses round them."""

    channels: int
    dtype: torch.dtype

    def empty(self, groups: int, device: torch.device) -> Tensor:
        """Return [groups, 0, stored channels], which holds no vector yet."""
        return torch.zeros(groups, 0, self.channels, dtype=self.dtype, device=device)

    def pack(self, vectors: Tensor) -> Tensor:
        return vectors

    def unpack(self, stored: Tensor) -> Tensor:
        return stored

    def queries_for(self, queries: Tensor) -> Tensor:
        """Return rotated queries in float32 as an engine multiplies them with such keys."""
        return queries

    def norms(self, stored: Tensor) -> Tensor:
        return torch.linalg.vector_norm(self.unpack(stored), dim=-1, dtype=torch.float32)


@dataclass(frozen=True)
class HalvedStorage(Storage):
    """Keeps a float32 model's vectors in float16, in layers that a format leaves unrounded."""

    def empty(self, groups: int, device: torch.device) -> Tensor:
        return self.pack(super().empty(groups, device))

    def pack(self, vectors: Tensor) -> Tensor:
        return vectors.half()

    def unpack(self, stored: Tensor) -> Tensor:
        return stored.to(self.dtype)


@dataclass(frozen=True)
class PackedStorage(Storage):
    """Keeps a vector as bytes: the level of each channel, and then the scales of each block."""

    code: Code

    def queries_for(self, queries: Tensor) -> Tensor:
        return self.unpack(self.pack(queries)).float() if self.code.rounds_queries else queries

    @cached_property
    def _method(self) -> Method:
        return METHODS[self.code.method]

    @cached_property
    def _block_size(self) -> int:
        return self._method.block or self.channels

    @cached_property
    def _blocks(self) -> int:
        """The number of blocks in a vector. The last may be cut short."""
        return ceil(self.channels / self._block_size)

    @cached_property
    def _scale_type(self) -> torch.dtype:
        return self.dtype if self._method.scales_like_model else torch.float16

    def empty(self, groups: int, device: torch.device) -> Tensor:
        level_bytes = sum(map(self._plane_bytes, _planes(self.code.bits)))
        scale_bytes = self._blocks * self._method.scales * self._scale_type.itemsize
        return torch.zeros(groups, 0, level_bytes + scale_bytes, dtype=torch.uint8, device=device)

    def pack(self, vectors: Tensor) -> Tensor:
        blocks = self._in_blocks(self._mixed(vectors.float()))
        levels, scales = self._method.round(blocks, self.code.bits)
        parts = self._packed_planes(levels.to(torch.uint8).flatten(-2)[..., : self.channels])
        if self._method.scales:
            by_block = torch.cat(scales, -1).to(self._scale_type)
            parts.append(_reinterpreted(by_block, torch.uint8).flatten(-2))
        return torch.cat(parts, -1)

    def unpack(self, stored: Tensor) -> Tensor:
        levels, scale_bytes = self._unpacked_planes(stored)
        scales: tuple[Tensor, ...] = ()
        if self._method.scales:
            all_scales = _reinterpreted(scale_bytes, self._scale_type).float()
            scales = all_scales.unflatten(-1, (self._blocks, -1)).split(1, -1)
        blocks = self._method.restore(self._in_blocks(levels), self.code.bits, *scales)
        return self._mixed(blocks.flatten(-2)[..., : self.channels]).to(self.dtype)

    def _packed_planes(self, levels: Tensor) -> list[Tensor]:
        """Return the bytes of each plane of `levels` […, channels], lowest bits first."""
        planes = []
        for bits in _planes(self.code.bits):
            per_byte = 8 // bits
            plane = levels & (2**bits - 1)
            levels = levels >> bits
            plane = pad(plane, (0, -self.channels % per_byte)).unflatten(-1, (per_byte, -1))
            planes.append((plane << _bit_offsets(bits, plane.device)).sum(-2, dtype=torch.uint8))
        return planes

    def _unpacked_planes(self, stored: Tensor) -> tuple[Tensor, Tensor]:
        """Return the levels […, channels] of stored vectors, and the bytes that follow them."""
        planes = []
        lower_bits = 0
        for bits in _planes(self.code.bits):
            size = self._plane_bytes(bits)
            plane = stored[..., :size]
            stored = stored[..., size:]
            if bits < 8:
                plane = (plane[..., None, :] >> _bit_offsets(bits, plane.device)) & (2**bits - 1)
                plane = plane.flatten(-2)[..., : self.channels]
            planes.append(plane << lower_bits if lower_bits else plane)
            lower_bits += bits
        return sum(planes[1:], planes[0]), stored

    def _plane_bytes(self, bits: int) -> int:
        return ceil(self.channels * bits / 8)

    def _in_blocks(self, vectors: Tensor) -> Tensor:
        """[…, channels] → […, blocks, channels of a block], with the last block padded."""
        if missing := self._blocks * self._block_size - self.channels:
            vectors = pad(vectors, (0, missing))
        return vectors.unflatten(-1, (self._blocks, self._block_size))

    def _mixed(self, vectors: Tensor) -> Tensor:
        """Apply the code's Hadamard rotation, if it has one. Doing that again undoes it."""
        size = self.code.hadamard_size(self.channels)
        if not size:
            return vectors
        return (vectors.unflatten(-1, (-1, size)) @ hadamard(size, vectors.device)).flatten(-2)


def storages_of(anatomy: Anatomy, layer: Layer, format: Format | None) -> tuple[Storage, Storage]:
    """Return how a layer's keys are stored, and how its values are."""
    dtype = anatomy.dtype
    if format and not _is_spared(anatomy, layer, format):
        return (
            PackedStorage(layer.key_channels, dtype, format.keys),
            PackedStorage(layer.value_channels, dtype, format.values),
        )
    kind = HalvedStorage if format and dtype.itemsize > 2 else Storage
    return kind(layer.key_channels, dtype), kind(layer.value_channels, dtype)


def _is_spared(anatomy: Anatomy, layer: Layer, format: Format) -> bool:
    """Whether a format leaves a layer in half precision. It spares no layer of a hybrid."""
    count = len(anatomy.layers)
    is_outer = min(layer.number, count - 1 - layer.number) < min(2, count // 2)
    return format.spares_ends and is_outer and not anatomy.state_bytes


def _planes(bits: int) -> list[int]:
    """Split a level's bits into *planes*, such as 5 into 4 and 1, so none straddles two bytes."""
    return [part for part in (8, 4, 2, 1) if bits & part]


def _reinterpreted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the same bytes, read as another type."""
    return tensor.clone(memory_format=torch.contiguous_format).view(dtype)


@cache  # a graph relies on the tensor's staying where it is
def _bit_offsets(bits: int, device: torch.device) -> Tensor:
    """Return [levels of a byte, 1]: the bit at which each begins."""
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)[:, None]
