"""A capacity that falls from the first layer to the last (arXiv 2406.02069)."""

from dataclasses import dataclass

import numpy as np

from explorer.policies.base import Allowance
from explorer.policies.snapkv import SnapKV
from explorer.policies.wrapper import Sharing
from explorer.settings import knob

_BETA = "The last layer gets the capacity divided by this"


@dataclass(frozen=True)
class PyramidKV(SnapKV):
    """SnapKV's scores, with 2·capacity − capacity/β in the first layer and capacity/β in the last.

    Where an end would pass the prompt's length less the window, or the window, the slope is
    narrowed about its mean. kvpress flattens it altogether there.
    """

    summary = "SnapKV, with more of the prompt kept in early layers and less in late ones."
    shares_between = "layers"

    beta: float = knob(20.0, _BETA, least=1, slider=32, step=0.5)

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        return _sloped(super().allowances(layers, prompt), self.beta, prompt)


@dataclass(frozen=True)
class Pyramid(Sharing):
    """Any scoring policy, with its capacity shared between layers as in PyramidKV."""

    summary = "Early layers keep more, and late ones less."
    shares_between = "layers"

    beta: float = knob(20.0, _BETA, least=1, slider=32, step=0.5)

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        return _sloped(self.unshared(layers, prompt), self.beta, prompt)


def _sloped(level: list[Allowance], beta: float, prompt: int | None) -> list[Allowance]:
    if len({(each.capacity, each.protected) for each in level}) > 1:
        raise ValueError("a pyramid sets each layer's capacity itself, so all must start equal")
    mean = level[0].capacity
    protected = level[0].protected
    rise = min(mean - mean / beta, mean - max(protected, level[0].least))
    if prompt is not None:
        rise = min(rise, prompt - protected - mean)
    rise = max(rise, 0) if len(level) > 1 else 0
    capacities = np.linspace(mean + rise, mean - rise, len(level)).round().astype(int).tolist()
    return [level[0]._replace(capacity=capacity) for capacity in capacities]
