"""Brings many tensors from the device to the host in a single copy."""

import math

import numpy as np
import torch
from torch import Tensor


class Transfer:
    """Named arrays that lie in one buffer. Fill `tensors`, then `fetch` them all."""

    def __init__(
        self, device: torch.device, shapes: dict[str, tuple[int, ...]], whole: tuple[str, ...]
    ) -> None:
        """The arrays named in `whole` are int32, and the others float32."""
        self._shapes, self._whole = shapes, whole
        self._sizes = [math.prod(shape) for shape in shapes.values()]
        # numpy asks for huge pages, which fill much faster.
        self._host = torch.from_numpy(np.empty(sum(self._sizes), np.float32))
        on_host = device.type == "cpu"
        self._staged = self._host if on_host else torch.empty_like(self._host, device=device)
        self.tensors = self._split(self._staged)

    def stack(self, name: str, parts: list[Tensor]) -> None:
        target = self.tensors[name]
        torch.stack(gathered(parts, target.device), out=target)

    def fetch(self) -> dict[str, np.ndarray]:
        parts = self._split(self._host.copy_(self._staged))
        return {name: part.numpy() for name, part in parts.items()}

    def _split(self, buffer: Tensor) -> dict[str, Tensor]:
        pieces = zip(self._shapes.items(), buffer.split(self._sizes), strict=True)
        return {
            name: (piece.view(torch.int32) if name in self._whole else piece).view(shape)
            for (name, shape), piece in pieces
        }


def gathered(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    return [tensor if tensor.device == device else tensor.to(device) for tensor in tensors]
