"""The forms in which a key or a value is stored. policies/formats.py names them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from explorer.core.model.anatomy import Anatomy, Layer
from explorer.policies.formats import Code, Format

_LLOYD_MAX = {  # the positive levels, for a standard normal
    3: (0.2450, 0.7556, 1.3432, 2.1503),
    4: (0.1284, 0.3881, 0.6569, 0.9424, 1.2563, 1.6179, 2.0684, 2.7309),
}


@dataclass(frozen=True)
class Storage:
    """Vectors as the model made them."""

    channels: int
    dtype: torch.dtype

    def empty(self, groups: int, device: torch.device) -> Tensor:
        """[groups, 0, width]: room for no vectors yet."""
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
    """A float32 model's vectors in float16, where an engine would leave half precision alone."""

    def empty(self, groups: int, device: torch.device) -> Tensor:
        return self.pack(super().empty(groups, device))

    def pack(self, vectors: Tensor) -> Tensor:
        return vectors.half()

    def unpack(self, stored: Tensor) -> Tensor:
        return stored.to(self.dtype)


@dataclass(frozen=True)
class PackedStorage(Storage):
    """A vector as bytes: a whole number for each channel, then the scales of each *run* of them."""

    code: Code

    def queries_for(self, queries: Tensor) -> Tensor:
        return self.unpack(self.pack(queries)).float() if self.code.rounds_queries else queries

    @cached_property
    def _method(self) -> "_Method":
        return _METHODS[self.code.method]

    @cached_property
    def _runs(self) -> tuple[int, int]:
        """How many, and how long. The last may be cut short."""
        size = self._method.run or self.channels
        return -(-self.channels // size), size

    @cached_property
    def _scale_type(self) -> torch.dtype:
        return self.dtype if self.code.method == "mlx" else torch.float16

    def empty(self, groups: int, device: torch.device) -> Tensor:
        width = sum(-(-self.channels * bits // 8) for bits in _planes(self.code.bits))
        width += self._runs[0] * self._method.scales * self._scale_type.itemsize
        return torch.zeros(groups, 0, width, dtype=torch.uint8, device=device)

    def pack(self, vectors: Tensor) -> Tensor:
        levels, scales = self._method.round(
            self._in_runs(self._turned(vectors.float())), self.code.bits
        )
        levels = levels.to(torch.uint8).flatten(-2)[..., : self.channels]
        parts = []
        for bits in _planes(self.code.bits):
            plane = levels & 2**bits - 1
            levels = levels >> bits
            plane = pad(plane, (0, -self.channels % (8 // bits))).unflatten(-1, (8 // bits, -1))
            parts.append((plane << _shifts(bits, plane.device)).sum(-2, dtype=torch.uint8))
        if self._method.scales:
            parts.append(_as(torch.cat(scales, -1).to(self._scale_type), torch.uint8).flatten(-2))
        return torch.cat(parts, -1)

    def unpack(self, stored: Tensor) -> Tensor:
        planes = []
        done = 0
        for bits in _planes(self.code.bits):
            width = -(-self.channels * bits // 8)
            plane = stored[..., :width]
            stored = stored[..., width:]
            if bits < 8:
                plane = plane[..., None, :] >> _shifts(bits, plane.device) & 2**bits - 1
                plane = plane.flatten(-2)[..., : self.channels]
            planes.append(plane << done if done else plane)
            done += bits
        levels = self._in_runs(sum(planes[1:], planes[0]))
        scales: tuple[Tensor, ...] = ()
        if self._method.scales:
            by_run = _as(stored, self._scale_type).float().unflatten(-1, (self._runs[0], -1))
            scales = by_run.split(1, -1)
        vectors = self._method.restore(levels, self.code.bits, *scales)
        return self._turned(vectors.flatten(-2)[..., : self.channels]).to(self.dtype)

    def _in_runs(self, vectors: Tensor) -> Tensor:
        if short := self._runs[0] * self._runs[1] - self.channels:
            vectors = pad(vectors, (0, short))
        return vectors.unflatten(-1, self._runs)

    def _turned(self, vectors: Tensor) -> Tensor:
        """The rotation is its own inverse."""
        if not (size := self.code.turn_of(self.channels)):
            return vectors
        return (vectors.unflatten(-1, (-1, size)) @ _hadamard(size, vectors.device)).flatten(-2)


def storages_of(anatomy: Anatomy, layer: Layer, stored: Format | None) -> tuple[Storage, Storage]:
    """Return how a layer's keys are stored, and how its values are."""
    dtype = anatomy.dtype
    count = len(anatomy.layers)
    is_outer = min(layer.number, count - 1 - layer.number) < min(2, count // 2)
    if stored and not (stored.spares_ends and is_outer and not anatomy.state_bytes):
        return (
            PackedStorage(layer.key_channels, dtype, stored.keys),
            PackedStorage(layer.value_channels, dtype, stored.values),
        )
    kind = HalvedStorage if stored and dtype.itemsize > 2 else Storage
    return kind(layer.key_channels, dtype), kind(layer.value_channels, dtype)


def _round_ggml(runs: Tensor, bits: int) -> tuple[Tensor, list[Tensor]]:
    middle = 2 ** (bits - 1)
    if bits == 8:
        scale = runs.abs().amax(-1, keepdim=True) / 127
    else:  # the largest channel takes the lowest level, so that none is wasted
        scale = runs.gather(-1, runs.abs().argmax(-1, keepdim=True)) / -middle
    scaled = runs * scale.reciprocal().where(scale != 0, 0)
    if bits == 8:  # halves round away from zero
        size = scaled.abs()
        return scaled.sign() * (size.floor() + (2 * size.frac()).floor()) + middle, [scale]
    return (scaled + (middle + 0.5)).floor().clamp(0, 2 * middle - 1), [scale]


def _restore_ggml(levels: Tensor, bits: int, scale: Tensor) -> Tensor:
    return levels.float().sub_(2 ** (bits - 1)).mul_(scale)


def _round_even(runs: Tensor, bits: int) -> tuple[Tensor, list[Tensor]]:
    least = runs.amin(-1, keepdim=True)
    top = 2**bits - 1
    scale = ((runs.amax(-1, keepdim=True) - least) / top).clamp(min=1e-8)
    return ((runs - least) / scale + 0.5).floor().clamp(0, top), [scale, least]


def _round_mlx(runs: Tensor, bits: int) -> tuple[Tensor, list[Tensor]]:
    """The levels begin at the extreme that is further from 0, and one of them is 0."""
    least = runs.amin(-1, keepdim=True)
    most = runs.amax(-1, keepdim=True)
    top = 2**bits - 1
    from_below = least.abs() > most.abs()
    scale = ((most - least) / top).clamp(min=1e-7)
    edge = least.where(from_below, most)
    scale = scale.where(from_below, -scale)
    steps = (edge / scale).round()
    scale = scale.where(steps == 0, edge / steps)
    offset = edge * (steps != 0)
    return ((runs - offset) / scale).round().clamp(0, top), [scale, offset]


def _restore_even(levels: Tensor, _: int, scale: Tensor, offset: Tensor) -> Tensor:
    return levels.float().mul_(scale).add_(offset)


def _round_fp8(runs: Tensor, _: int) -> tuple[Tensor, list[Tensor]]:
    """By a table, since MPS has no such type. A tie goes to the even code."""
    sizes = _fp8_values(runs.device)[:127]
    low, high = (_nearest(runs.abs(), sizes, right) for right in (False, True))
    return low.where(low % 2 == 0, high) + 128 * runs.signbit(), []


def _restore_fp8(levels: Tensor, _: int) -> Tensor:
    return _looked_up(_fp8_values(levels.device), levels)


def _round_lloyd(runs: Tensor, bits: int) -> tuple[Tensor, list[Tensor]]:
    norm = runs.norm(dim=-1, keepdim=True)
    channels = runs.shape[-1]
    turned = runs / (norm + 1e-8) @ _hadamard(channels, runs.device) * channels**0.5
    return _nearest(turned, _lloyd_levels(bits, runs.device), right=True), [norm]


def _restore_lloyd(levels: Tensor, bits: int, norm: Tensor) -> Tensor:
    unit = normalize(_looked_up(_lloyd_levels(bits, levels.device), levels), dim=-1)
    return (unit @ _hadamard(levels.shape[-1], levels.device)).mul_(norm)


class _Method(NamedTuple):
    run: int  # channels that share their scales; 0 is all
    scales: int
    round: Callable[[Tensor, int], tuple[Tensor, list[Tensor]]]
    restore: Callable[..., Tensor]


_METHODS = {
    "plain": _Method(32, 1, _round_ggml, _restore_ggml),
    "ggml": _Method(32, 1, _round_ggml, _restore_ggml),
    "mlx": _Method(64, 2, _round_mlx, _restore_even),
    "even": _Method(0, 2, _round_even, _restore_even),
    "lloyd": _Method(0, 1, _round_lloyd, _restore_lloyd),
    "fp8": _Method(0, 0, _round_fp8, _restore_fp8),
}


def _planes(bits: int) -> list[int]:
    """5 bits are stored as 4 and 1, so that no number straddles two bytes."""
    return [part for part in (8, 4, 2, 1) if bits & part]


def _nearest(values: Tensor, levels: Tensor, right: bool) -> Tensor:
    return torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2, right=right)


def _looked_up(table: Tensor, levels: Tensor) -> Tensor:
    return table.index_select(0, levels.flatten().int()).view(levels.shape)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes, read as another type."""
    return tensor.clone(memory_format=torch.contiguous_format).view(dtype)


# These are made once for each device, and a graph relies on their staying where they are.
@cache
def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)[:, None]


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Sylvester's, scaled to keep lengths."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device=device) / size**0.5


@cache
def _lloyd_levels(bits: int, device: torch.device) -> Tensor:
    levels = sorted(sign * each for each in _LLOYD_MAX[bits] for sign in (-1, 1))
    return torch.tensor(levels, dtype=torch.float32, device=device)


@cache
def _fp8_values(device: torch.device) -> Tensor:
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    return codes.view(torch.float8_e4m3fn).float().to(device)
