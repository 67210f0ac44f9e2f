"""Faster weight products for a twin's float32 linear layers on the CPU.

These products are most of a step's time, and PyTorch's default for them reaches well under half
of the memory's speed on some processors. The weights are neither copied nor changed.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST = 2**16  # weights; below this, choosing a kernel takes longer than the product
_FEW_TOKENS = 64
_MANY_TOKENS = 512  # from which MKL is quicker than oneDNN
_HAS_MKL = torch.backends.mkl.is_available()
# Older versions of torch cannot tell; sharing a product out by hand then costs a little on Intel.
_IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get(
    "cpu_name", ""
)
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


class ThreadedLinear(nn.Linear):
    """A linear layer that picks the quickest kernel for the number of tokens."""

    def forward(self, input: Tensor) -> Tensor:
        tokens = input.numel() // self.in_features
        if _HAS_MKL and _IS_INTEL and tokens == 1:
            # On Intel's own processors, MKL shares out one token's product by itself.
            return super().forward(input)
        if _HAS_MKL and tokens <= _FEW_TOKENS:
            return _in_blocks(self, input)
        if _HAS_ONEDNN and not (_HAS_MKL and tokens >= _MANY_TOKENS):
            return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")
        return super().forward(input)


def _in_blocks(linear: nn.Linear, input: Tensor) -> Tensor:
    """MKL may leave a thin product to one core, but it shares out a batch of them."""
    blocks = gcd(linear.out_features, torch.get_num_threads())
    tokens = input.reshape(-1, linear.in_features).expand(blocks, -1, -1)
    parts = torch.bmm(tokens, linear.weight.reshape(blocks, -1, linear.in_features).mT)
    product = parts.transpose(0, 1).reshape(*input.shape[:-1], -1)
    return product if linear.bias is None else product + linear.bias


class SummedLinear(nn.Linear):
    """A linear layer for one token, which torch.compile fuses into one sweep of the weights."""

    def forward(self, input: Tensor) -> Tensor:
        product = (input.unsqueeze(-2) * self.weight).sum(-1)
        return product if self.bias is None else product + self.bias


def speed_up(module: nn.Module, kind: type[nn.Linear]) -> None:
    """Make a twin's large float32 linear layers on the CPU into layers of this `kind`."""
    for linear in module.modules():
        if type(linear) in (nn.Linear, ThreadedLinear):
            weight: Any = linear.weight
            plain = type(weight) is nn.Parameter and weight.dtype == torch.float32
            if plain and weight.is_cpu and weight.numel() >= _SMALLEST:
                linear.__class__ = kind
