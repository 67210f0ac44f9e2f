"""Brings many tensors from the device to the host in a single copy."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Layout = dict[Any, tuple[tuple[int, ...], torch.dtype]]  # each is float32 or int32


class Transfer(NamedTuple):
    """Named arrays that lie in one buffer."""

    buffer: Tensor  # int32
    layout: Layout

    @classmethod
    def of(cls, tensors: Mapping[Any, Tensor], device: torch.device) -> "Transfer":
        layout = layout_of(tensors)
        parts = [tensors[name].to(device, dtype).flatten() for name, (_, dtype) in layout.items()]
        return cls(torch.cat([part.view(torch.int32) for part in parts]), layout)

    @classmethod
    def empty(cls, layout: Layout, device: torch.device) -> "Transfer":
        """For arrays so large that they are better written straight into `tensors()`."""
        size = sum(math.prod(shape) for shape, _ in layout.values())
        if device.type == "cpu":  # numpy asks for huge pages, which fill much faster
            return cls(torch.from_numpy(np.empty(size, np.int32)), layout)
        return cls(torch.empty(size, dtype=torch.int32, device=device), layout)

    def tensors(self) -> dict[Any, Tensor]:
        pieces = self.buffer.split([math.prod(shape) for shape, _ in self.layout.values()])
        named = zip(self.layout.items(), pieces, strict=True)
        return {name: piece.view(dtype).view(shape) for (name, (shape, dtype)), piece in named}

    def fetch(self) -> dict[Any, np.ndarray]:
        rest, arrays = self.buffer.numpy(force=True), {}
        for name, (shape, dtype) in self.layout.items():
            own, rest = rest[: math.prod(shape)], rest[math.prod(shape) :]
            arrays[name] = own.view(np.float32 if dtype.is_floating_point else np.int32).reshape(
                shape
            )
        return arrays


def layout_of(tensors: Mapping[Any, Tensor]) -> Layout:
    return {
        name: (tuple(each.shape), torch.float32 if each.is_floating_point() else torch.int32)
        for name, each in tensors.items()
    }


def gathered(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    return [tensor if tensor.device == device else tensor.to(device) for tensor in tensors]
