"""The outcome of one forward pass, before any of it has entered the cache."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from explorer.core.runtime.attention import Result
from explorer.core.runtime.plan import Layout
from explorer.record.parts import Guesses


@dataclass
class Pass:
    tokens: list[int]
    layout: Layout
    logits: Tensor  # [tokens, vocabulary]
    states: Tensor  # [tokens, width]: the last hidden states
    results: list[Result]  # per layer
    guesses: Guesses | None = None  # Lookahead's account of the pass

    @property
    def index(self) -> np.ndarray:
        """[tokens]: the stream index that each token has, if it is accepted."""
        return self.layout.index

    @cached_property
    def hidden(self) -> np.ndarray:
        return self.states.float().cpu().numpy()

    def logits_at(self, row: int) -> np.ndarray:
        return self.logits[row].cpu().numpy().copy()
