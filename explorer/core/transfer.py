"""Brings many tensors from the device to the host in a single copy."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class _Form(NamedTuple):
    shape: tuple[int, ...]
    is_float: bool


class Transfer(NamedTuple):
    """Named arrays of float32 or int32 that lie one after another in one buffer."""

    buffer: Tensor  # int32
    forms: dict[Any, _Form]

    @classmethod
    def of(cls, tensors: Mapping[Any, Tensor | list[Tensor]], device: torch.device) -> "Transfer":
        """Gather tensors on `device`. A list of them is joined along its first axis."""
        forms = {}
        parts = []
        for name, given in tensors.items():
            pieces = given if isinstance(given, list) else [given]
            shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
            is_float = pieces[0].is_floating_point()
            forms[name] = _Form(shape, is_float)
            dtype = torch.float32 if is_float else torch.int32
            parts += [each.to(device, dtype).flatten().view(torch.int32) for each in pieces]
        size = sum(map(len, parts))
        buffer = None
        if device.type == "cpu" and size > 2**21:  # numpy asks for huge pages, which fill faster
            buffer = torch.from_numpy(np.empty(size, np.int32))
        return cls(torch.cat(parts, out=buffer), forms)

    def fetch(self) -> dict[Any, np.ndarray]:
        """Wait for the device, and return the arrays by name."""
        words = self.buffer.numpy(force=True)
        arrays = {}
        start = 0
        for name, form in self.forms.items():
            end = start + math.prod(form.shape)
            dtype = np.float32 if form.is_float else np.int32
            arrays[name] = words[start:end].view(dtype).reshape(form.shape)
            start = end
        return arrays
