"""The attention of several streams whose tokens go through the weights together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explorer.core.model.network import LayerAttention


class Packed(NamedTuple):
    """One layer in one pass. Each stream's tokens attend to that stream alone."""

    parts: Sequence[LayerAttention]  # each is that of one stream, or of a cohort
    sizes: list[int]  # their numbers of tokens

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, *settings: Any
    ) -> tuple[Tensor, list[Any]]:
        """The result is a list of the streams' own."""
        queries, keys, values = (each.split(self.sizes, 1) for each in (query, key, value))
        outputs = []
        results = []
        for part, *operands in zip(self.parts, queries, keys, values, strict=True):
            output, result = part.attend(*operands, *settings)
            outputs.append(output)
            results += result if isinstance(result, list) else [result]
        return torch.cat(outputs), results
