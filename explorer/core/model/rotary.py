"""Rotary position embeddings, for any pairing of channels and any share of the head."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Rotation(NamedTuple):
    """A rotation for each token of a pass."""

    cos: Tensor  # [tokens, channels]
    sin: Tensor  # [tokens, channels], signed
    partner: Tensor  # [channels]: the channel that each one is rotated with

    def apply(self, vectors: Tensor) -> Tensor:
        """[heads, tokens, channels] → the same, rotated."""
        swapped = vectors.gather(-1, self.partner.expand(vectors.shape))
        return torch.addcmul(vectors * self.cos, swapped, self.sin)


@dataclass(frozen=True)
class Rotary:
    channels: int
    frequencies: tuple[float, ...] = ()  # none: the layer does not rotate
    interleaved: bool = False

    @cached_property
    def _channels(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's signed frequency and its partner. Channels that stand still have 0."""
        pairs = np.arange(len(self.frequencies))
        first = 2 * pairs if self.interleaved else pairs
        second = first + (1 if self.interleaved else len(pairs))
        speeds, partner = np.zeros(self.channels), np.arange(self.channels)
        speeds[first], speeds[second] = np.negative(self.frequencies), self.frequencies
        partner[first], partner[second] = second, first
        return speeds, partner

    def turn(self, positions: np.ndarray, device: torch.device) -> Rotation:
        speeds, partner = self._channels
        angles = positions[:, None] * speeds  # float64: float32 is wrong after a million tokens
        cos, sin = (torch.from_numpy(f(angles).astype(np.float32)) for f in (np.cos, np.sin))
        return Rotation(cos.to(device), sin.to(device), torch.from_numpy(partner).to(device))
