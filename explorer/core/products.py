"""Faster weight products for a twin's float32 linear layers on the CPU.

These products are most of a step's time, and PyTorch's default for them reaches well under half
of the memory's speed on some processors. The weights are neither copied nor changed.
"""

import torch
from torch import Tensor, nn

_SMALLEST = 2**16  # weights; below this, choosing a kernel takes longer than the product


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")


class SummedLinear(nn.Linear):
    """For one token under torch.compile, which fuses this into a single sweep of the weights."""

    def forward(self, input: Tensor) -> Tensor:
        product = (input.unsqueeze(-2) * self.weight).sum(-1)
        return product if self.bias is None else product + self.bias


def speed_up(module: nn.Module, kind: type[nn.Linear]) -> None:
    if kind is OneDnnLinear and not (
        torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    ):
        return
    for linear in module.modules():
        if type(linear) in (nn.Linear, OneDnnLinear):
            weight = linear.get_parameter("weight")
            plain = type(weight) is nn.Parameter and weight.dtype == torch.float32
            if plain and weight.is_cpu and weight.numel() >= _SMALLEST:
                linear.__class__ = kind
