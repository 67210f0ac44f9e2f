"""Brings many tensors from the device to the host in a single copy."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Transfer(NamedTuple):
    """Named arrays of float32 or int32 that lie in one buffer."""

    buffer: Tensor  # int32
    layout: dict[Any, tuple[tuple[int, ...], bool]]  # a shape, and whether it holds floats

    @classmethod
    def of(cls, tensors: Mapping[Any, Tensor | list[Tensor]], device: torch.device) -> "Transfer":
        """A list is joined along its first axis."""
        layout = {}
        parts = []
        for name, given in tensors.items():
            pieces = given if isinstance(given, list) else [given]
            is_float = pieces[0].is_floating_point()
            layout[name] = (sum(map(len, pieces)), *pieces[0].shape[1:]), is_float
            dtype = torch.float32 if is_float else torch.int32
            parts += [each.to(device, dtype).flatten().view(torch.int32) for each in pieces]
        size = sum(map(len, parts))
        buffer = None
        if device.type == "cpu" and size > 2**21:  # numpy asks for huge pages, which fill faster
            buffer = torch.from_numpy(np.empty(size, np.int32))
        return cls(torch.cat(parts, out=buffer), layout)

    def fetch(self) -> dict[Any, np.ndarray]:
        rest = self.buffer.numpy(force=True)
        arrays = {}
        for name, (shape, is_float) in self.layout.items():
            own = rest[: math.prod(shape)]
            rest = rest[math.prod(shape) :]
            arrays[name] = own.view(np.float32 if is_float else np.int32).reshape(shape)
        return arrays
