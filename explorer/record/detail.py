"""What a trace holds of single steps, and of a prompt's cut. See info.py for the shapes' names."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Guesses:
    """One forward pass of Lookahead decoding, in token ids.

    The pass holds the current token, then `grid` row by row, then `candidates`.
    """

    grid: list[list[int]]
    candidates: list[list[int]]  # n-grams of the pool, less their first token: the current one
    agreed: list[int]  # per candidate, how many of its tokens are greedy's choice
    parents: list[int]  # per token of the pass, the token that it follows; -1 is the cache
    pool: list[list[int]]  # the newest n-grams, after the pass
    pool_size: int


@dataclass(frozen=True)
class Detail:
    """One step's full attention, which is kept while the memory budget lasts.

    Keys are listed oldest first, after padding where a head holds fewer than others. Where all
    layers or all groups hold the same tokens, that axis of `origins` and `positions` has length 1.
    """

    logits: np.ndarray  # [layers, heads, keys]; probabilities would underflow
    normalizer: np.ndarray  # [layers, heads], float64: attention = exp(logit - normalizer)
    origins: np.ndarray  # [layers, groups, keys]
    positions: np.ndarray  # [layers, groups, keys]
    scores: np.ndarray | None = None  # [layers, groups, keys], under a policy that scores keys
    stays: np.ndarray | None = None  # like `scores`, bool: the key is still held after the step
    norms: np.ndarray | None = None  # [2, layers, groups, keys], where keys are made afresh
    guesses: Guesses | None = None

    def log_attention(self, *head: int) -> np.ndarray:
        """[layers, heads, keys], or [keys] for a given layer and head."""
        return self.logits[head] - self.normalizer[head][..., None]

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: part for name, part in vars(self).items() if isinstance(part, np.ndarray)}

    @property
    def nbytes(self) -> int:
        # The Python objects count too, or a tiny model's steps would overrun the budget.
        objects = 1024 if self.guesses is None else 8192
        return objects + sum(array.nbytes for array in self.arrays().values())


def of_group(array: np.ndarray, layer: int, group: int) -> np.ndarray:
    """One head's row of a [layers, groups, keys] array whose first axes may have length 1."""
    return array[layer % len(array), group % array.shape[1]]


@dataclass(frozen=True)
class Selection:
    """What was kept of a prompt, and why. Layers that were not cut have no votes or scores."""

    votes: np.ndarray  # [layers, heads, prompt]: the last queries' attention on the older keys
    pooled: np.ndarray  # [layers, groups, prompt]: the scores; NaN beyond a native window
    kept: np.ndarray  # [layers, groups, prompt], bool
    windows: np.ndarray  # [layers]: how many of the newest keys stayed whatever their score
