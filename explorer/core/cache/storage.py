"""The forms in which a key or a value is stored."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

_RUN = 32  # channels that share a scale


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

    def norms(self, stored: Tensor) -> Tensor:
        return torch.linalg.vector_norm(self.unpack(stored), dim=-1, dtype=torch.float32)


@dataclass(frozen=True)
class PackedStorage(Storage):
    """A vector as bytes: a whole number for each channel, then a float16 scale for each run.

    The rounding is that of llama.cpp's q8_0 and q4_0. The last run may be shorter than the rest.
    """

    bits: int

    @property
    def _runs(self) -> int:
        return -(-self.channels // _RUN)

    @property
    def _code_bytes(self) -> int:
        return -(-self.channels * self.bits // 8)

    def empty(self, groups: int, device: torch.device) -> Tensor:
        width = self._code_bytes + 2 * self._runs
        return torch.zeros(groups, 0, width, dtype=torch.uint8, device=device)

    def pack(self, vectors: Tensor) -> Tensor:
        runs = self._in_runs(vectors.float())
        if self.bits == 8:
            scales = runs.abs().amax(-1, keepdim=True) / 127
        else:  # the largest channel becomes -8, so that none of the 16 levels is wasted
            scales = runs.gather(-1, runs.abs().argmax(-1, keepdim=True)) / -8
        middle = 2 ** (self.bits - 1)
        levels = (runs / scales).nan_to_num(0).round() + middle
        codes = levels.clamp(0, 2 * middle - 1).to(torch.uint8).flatten(-2)
        if self.bits == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        return torch.cat(
            [codes[..., : self._code_bytes], _as(scales[..., 0].half(), torch.uint8)], -1
        )

    def unpack(self, stored: Tensor) -> Tensor:
        codes, scales = stored.tensor_split([self._code_bytes], -1)
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        runs = self._in_runs(codes.float() - 2 ** (self.bits - 1))
        runs *= _as(scales, torch.float16)[..., None]
        return runs.flatten(-2)[..., : self.channels].to(self.dtype)

    def _in_runs(self, vectors: Tensor) -> Tensor:
        if short := self._runs * _RUN - vectors.shape[-1]:
            vectors = pad(vectors, (0, short))
        return vectors.unflatten(-1, (self._runs, _RUN))


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes, read as another type."""
    return tensor.clone(memory_format=torch.contiguous_format).view(dtype)
