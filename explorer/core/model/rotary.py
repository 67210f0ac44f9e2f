"""Rotary position embeddings, for any pairing of channels and any share of the head."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def is_rotary(module: torch.nn.Module) -> bool:
    """Whether this is where a model makes its rotation."""
    return "Rotary" in type(module).__name__


class Rotation(NamedTuple):
    """A rotation for each token of a pass."""

    cos: Tensor  # […, tokens, channels]
    sin: Tensor  # like `cos`, signed
    partner: Tensor  # [channels]: the channel that each one is rotated with

    def apply(self, vectors: Tensor) -> Tensor:
        """[…, tokens, channels] → the same, rotated."""
        swapped = vectors.gather(-1, self.partner.expand(vectors.shape))
        return torch.addcmul(vectors * self.cos, swapped, self.sin)

    def for_heads(self) -> "Rotation":
        """Return one by [groups, tokens] as one for [groups, heads of a group, tokens]."""
        return Rotation(self.cos[:, None], self.sin[:, None], self.partner)

    def matrices(self) -> Tensor:
        """[…, channels, channels] for a single token: `vectors @ matrix` is `apply(vectors)`."""
        return self.apply(torch.eye(len(self.partner), device=self.cos.device))

    def mean_matrix(self) -> Tensor:
        """[channels, channels]: the mean over the tokens of the matrices that `apply` applies."""
        return Rotation(self.cos.mean(0), self.sin.mean(0), self.partner).matrices().T


@dataclass(frozen=True)
class Rotary:
    channels: int
    frequencies: tuple[float, ...] = ()  # none: the layer does not rotate
    interleaved: bool = False
    start: int = 0  # the first channel that turns

    @cached_property
    def _copies(self) -> dict[torch.device, list[Tensor]]:
        """Of `_channels`. A graph relies on their staying where they are."""
        return {}

    def _channels(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's signed frequency and its partner. Channels that stand still have 0."""
        pairs = np.arange(len(self.frequencies))
        first = self.start + (2 * pairs if self.interleaved else pairs)
        second = first + (1 if self.interleaved else len(pairs))
        speeds = np.zeros(self.channels)
        partner = np.arange(self.channels)
        speeds[first] = np.negative(self.frequencies)
        speeds[second] = self.frequencies
        partner[first] = second
        partner[second] = first
        return speeds, partner

    def _on(self, device: torch.device) -> list[Tensor]:
        # The angles are in float64, since float32 is wrong after a million tokens. MPS has none.
        if device not in self._copies:
            exact = torch.device("cpu") if device.type == "mps" else device
            places = zip(self._channels(), (exact, device), strict=True)
            self._copies[device] = [torch.tensor(array, device=at) for array, at in places]
        return self._copies[device]

    def partners(self, device: torch.device) -> Tensor:
        return self._on(device)[1]

    def rotation(self, positions: Tensor) -> Rotation:
        device = positions.device
        speeds, partner = self._on(device)
        angles = positions.to(speeds.device)[..., None] * speeds
        return Rotation(angles.cos().float().to(device), angles.sin().float().to(device), partner)
