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
    swaps_halves: bool  # `partner` does just that, as in most models, and a roll does it faster

    def apply(self, vectors: Tensor) -> Tensor:
        """[…, tokens, channels] → the same, rotated."""
        if self.swaps_halves:
            swapped = vectors.roll(vectors.shape[-1] // 2, -1)
        else:
            swapped = vectors.gather(-1, self.partner.expand(vectors.shape))
        return (vectors * self.cos).addcmul_(swapped, self.sin)

    def for_heads(self) -> "Rotation":
        """Return this rotation by [groups, tokens], with an axis for the heads of a group."""
        return self._replace(cos=self.cos[:, None], sin=self.sin[:, None])

    def matrices(self) -> Tensor:
        """Return […, channels, channels] for one token: `vectors @ matrix` is `apply(vectors)`."""
        return self.apply(torch.eye(len(self.partner), device=self.cos.device))

    def mean_matrix(self) -> Tensor:
        """Return [channels, channels]: the mean over the tokens of the rotations' matrices."""
        return self._replace(cos=self.cos.mean(0), sin=self.sin.mean(0)).matrices().T


class _Channels(NamedTuple):
    speeds: Tensor  # each channel's signed frequency, in float64; 0 if it stands still
    partner: Tensor  # as in `Rotation`


@dataclass(frozen=True)
class Rotary:
    """How one layer rotates its queries and keys."""

    channels: int
    frequencies: tuple[float, ...] = ()  # none: the layer does not rotate
    interleaved: bool = False
    start: int = 0  # the first channel that turns

    @cached_property
    def _by_device(self) -> dict[torch.device, _Channels]:
        """The tensors that `_on` has made. A graph relies on their staying where they are."""
        return {}

    def _on(self, device: torch.device) -> _Channels:
        if device not in self._by_device:
            self._by_device[device] = self._channels(device)
        return self._by_device[device]

    def _channels(self, device: torch.device) -> _Channels:
        pairs = np.arange(len(self.frequencies))
        first = self.start + (2 * pairs if self.interleaved else pairs)
        second = first + (1 if self.interleaved else len(pairs))
        speeds = np.zeros(self.channels)
        speeds[first] = np.negative(self.frequencies)
        speeds[second] = self.frequencies
        partner = np.arange(self.channels)
        partner[first] = second
        partner[second] = first
        # The angles are in float64, since float32 is wrong after a million tokens. MPS has none.
        exact = torch.device("cpu") if device.type == "mps" else device
        return _Channels(torch.tensor(speeds, device=exact), torch.tensor(partner, device=device))

    def partners(self, device: torch.device) -> Tensor:
        return self._on(device).partner

    def rotation(self, positions: Tensor) -> Rotation:
        device = positions.device
        speeds, partner = self._on(device)
        angles = positions.to(speeds.device)[..., None] * speeds
        return Rotation(
            cos=angles.cos().float().to(device),
            sin=angles.sin().float().to(device),
            partner=partner,
            swaps_halves=2 * len(self.frequencies) == self.channels and not self.interleaved,
        )
