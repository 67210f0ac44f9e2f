"""Heads that compete for their layer's budget (arXiv 2407.11550)."""

from dataclasses import dataclass

from explorer.policies.base import Allowance
from explorer.policies.snapkv import SnapKV
from explorer.policies.wrapper import Sharing
from explorer.settings import knob

_SAFEGUARD = "Share of the capacity that every head keeps"


@dataclass(frozen=True)
class AdaKV(SnapKV):
    """SnapKV's scores. Each head keeps its best ⌊safeguard·capacity⌋, the window ranking first.

    The rest of the layer's budget goes to the best scores of any head. The keys that lose are
    freed, where kvpress masks them.
    """

    summary = "SnapKV, with the heads of a layer competing for its budget."
    shares_between = "heads"

    safeguard: float = knob(0.2, _SAFEGUARD, most=1, step=0.01)

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        return _pooled(super().allowances(layers, prompt), self.safeguard)


@dataclass(frozen=True)
class Adaptive(Sharing):
    """Any scoring policy, with its capacity shared between a layer's heads as in AdaKV.

    If it evicts at every step, its heads hold different numbers of keys while it scores them.
    Each view then has one group.
    """

    summary = "But the heads of a layer compete for its budget, each with its own scores."
    shares_between = "heads"

    safeguard: float = knob(0.2, _SAFEGUARD, most=1, step=0.01)

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        return _pooled(self.unshared(layers, prompt), self.safeguard)


def _pooled(even: list[Allowance], safeguard: float) -> list[Allowance]:
    return [each._replace(safeguard=safeguard) for each in even]
