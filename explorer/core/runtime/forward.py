"""The outcome of one forward pass, before any of it has entered the cache."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from explorer.core.runtime.attention import LayerResult
from explorer.core.runtime.plan import Plan
from explorer.record.detail import Guesses


@dataclass
class Pass:
    tokens: list[int]
    parents: list[int] | None  # None for a chain
    plan: Plan
    logits: Tensor  # [tokens, vocabulary]
    states: Tensor  # [tokens, width]: the last hidden states
    results: list[LayerResult]
    guesses: Guesses | None = None  # Lookahead's account of the pass

    @property
    def index(self) -> np.ndarray:
        """[tokens]: the stream index that each token has, if it is accepted."""
        return self.plan.arrivals.index

    @cached_property
    def hidden(self) -> np.ndarray:
        return self.states.float().cpu().numpy()

    def logits_at(self, row: int) -> np.ndarray:
        return self.logits[row].cpu().numpy().copy()

    def origins(self, layer: int) -> Tensor:
        """[1, columns], for a layer whose heads all hold the same tokens."""
        [segment] = self.plan.cache.layers[layer].segments
        return self.plan.columns[segment.table].origins

    @torch.inference_mode()
    def attention(self, layer: int) -> Tensor:
        """[groups, heads of a group, recorded tokens, columns], for such a layer."""
        [logits] = self.results[layer].logits
        return logits.softmax(-1)[..., : self.origins(layer).shape[1]]
