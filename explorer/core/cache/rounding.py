"""The methods that round vectors to whole numbers, and restore them. storage.py packs the bits.

A vector's channels are split into *blocks* that share their scales. `round` takes
[…, blocks, channels of a block] in float32. It returns a *level* for each channel, which is a whole
number below 2 ** bits, and some scales, each […, blocks, 1]. `restore` is given both back.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

_LLOYD_MAX = {  # by bits: the positive values that the levels stand for, for a standard normal
    3: (0.2450, 0.7556, 1.3432, 2.1503),
    4: (0.1284, 0.3881, 0.6569, 0.9424, 1.2563, 1.6179, 2.0684, 2.7309),
}


class Method(NamedTuple):
    round: Callable[[Tensor, int], tuple[Tensor, list[Tensor]]]  # of the blocks and the bits
    restore: Callable[..., Tensor]  # of the levels, the bits and each scale
    scales: int  # for each block
    block: int | None = None  # channels; None is the whole vector
    scales_like_model: bool = False  # they are stored in its precision, and not in float16


def _round_ggml(blocks: Tensor, bits: int) -> tuple[Tensor, list[Tensor]]:
    """Round as llama.cpp does, with 0 at the middle level."""
    middle = 2 ** (bits - 1)
    if bits == 8:
        scale = blocks.abs().amax(-1, keepdim=True) / 127
    else:  # the largest channel takes the lowest level, so that none is wasted
        scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -middle
    scaled = blocks * scale.reciprocal().where(scale != 0, 0)
    if bits == 8:  # halves round away from zero
        size = scaled.abs()
        levels = scaled.sign() * (size.floor() + (2 * size.frac()).floor()) + middle
    else:
        levels = (scaled + (middle + 0.5)).floor().clamp(0, 2 * middle - 1)
    return levels, [scale]


def _restore_ggml(levels: Tensor, bits: int, scale: Tensor) -> Tensor:
    return levels.float().sub_(2 ** (bits - 1)).mul_(scale)


def _round_even(blocks: Tensor, bits: int) -> tuple[Tensor, list[Tensor]]:
    """Round to levels that are evenly spaced from a block's least value to its greatest."""
    top_level = 2**bits - 1
    least = blocks.amin(-1, keepdim=True)
    most = blocks.amax(-1, keepdim=True)
    scale = ((most - least) / top_level).clamp(min=1e-8)
    levels = ((blocks - least) / scale + 0.5).floor().clamp(0, top_level)
    return levels, [scale, least]


def _round_mlx(blocks: Tensor, bits: int) -> tuple[Tensor, list[Tensor]]:
    """Round to even levels that begin at the extreme further from 0. One of them stands for 0."""
    top_level = 2**bits - 1
    least = blocks.amin(-1, keepdim=True)
    most = blocks.amax(-1, keepdim=True)
    from_below = least.abs() > most.abs()
    edge = torch.where(from_below, least, most)
    scale = ((most - least) / top_level).clamp(min=1e-7)
    scale = torch.where(from_below, scale, -scale)
    steps_to_zero = (edge / scale).round()
    scale = torch.where(steps_to_zero == 0, scale, edge / steps_to_zero)
    offset = edge.masked_fill(steps_to_zero == 0, 0)
    levels = ((blocks - offset) / scale).round().clamp(0, top_level)
    return levels, [scale, offset]


def _restore_even(levels: Tensor, _: int, scale: Tensor, offset: Tensor) -> Tensor:
    return levels.float().mul_(scale).add_(offset)


def _round_fp8(blocks: Tensor, _: int) -> tuple[Tensor, list[Tensor]]:
    """Round to 8-bit floats by arithmetic, since MPS has no such type.

    From 2 ** -6 up, each power of two has 8 levels. Ties go to the even level.
    """
    size = blocks.abs().clamp(max=448)
    exponent = size.clamp(min=2**-6).log2().floor()
    eighths = (size * (3 - exponent).exp2()).round()
    unsigned = eighths + 8 * (exponent + 6)
    return torch.where(blocks.signbit(), unsigned + 128, unsigned), []


def _restore_fp8(levels: Tensor, _: int) -> Tensor:
    return _looked_up(_fp8_values(levels.device), levels)


def _round_lloyd(blocks: Tensor, bits: int) -> tuple[Tensor, list[Tensor]]:
    """Mix a unit vector's channels so that they are about normal, and round them by a table."""
    channels = blocks.shape[-1]
    norm = blocks.norm(dim=-1, keepdim=True)
    mixed = blocks / (norm + 1e-8) @ hadamard(channels, blocks.device) * channels**0.5
    return _nearest(mixed, _lloyd_values(bits, blocks.device)), [norm]


def _restore_lloyd(levels: Tensor, bits: int, norm: Tensor) -> Tensor:
    unit = normalize(_looked_up(_lloyd_values(bits, levels.device), levels), dim=-1)
    return (unit @ hadamard(levels.shape[-1], levels.device)).mul_(norm)


METHODS = {
    # "plain" rounds like "ggml", but `Code.misfit` lets it have a last block that is cut short.
    "plain": Method(_round_ggml, _restore_ggml, scales=1, block=32),
    "ggml": Method(_round_ggml, _restore_ggml, scales=1, block=32),
    "mlx": Method(_round_mlx, _restore_even, scales=2, block=64, scales_like_model=True),
    "even": Method(_round_even, _restore_even, scales=2),
    "lloyd": Method(_round_lloyd, _restore_lloyd, scales=1),
    "fp8": Method(_round_fp8, _restore_fp8, scales=0),
}


def _nearest(values: Tensor, table: Tensor) -> Tensor:
    """Return the index of each value's nearest entry in an ascending table. Ties go up."""
    return torch.bucketize(values.contiguous(), (table[1:] + table[:-1]) / 2, right=True)


def _looked_up(table: Tensor, levels: Tensor) -> Tensor:
    return table.index_select(0, levels.flatten().int()).view(levels.shape)


# These are made once for each device, and a graph relies on their staying where they are.
@cache
def hadamard(size: int, device: torch.device) -> Tensor:
    """Return Sylvester's Hadamard matrix, scaled to keep lengths. It is its own inverse."""
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device=device) / size**0.5


@cache
def _lloyd_values(bits: int, device: torch.device) -> Tensor:
    values = sorted(sign * each for each in _LLOYD_MAX[bits] for sign in (-1, 1))
    return torch.tensor(values, dtype=torch.float32, device=device)


@cache
def _fp8_values(device: torch.device) -> Tensor:
    levels = torch.arange(256, dtype=torch.uint8, device="cpu")
    return levels.view(torch.float8_e4m3fn).float().to(device)
