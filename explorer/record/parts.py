"""The pieces that a trace is made of.

Shapes name `layers`, `heads` (query heads), `groups` (key-value heads) and `keys`.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

LIKELIEST = 5
EMPTY = -1  # the stream index of a slot that holds no token


@dataclass(frozen=True)
class RunInfo:
    """What was run, and on what."""

    model: str
    device: str
    dtype: str
    layers: int
    heads: int
    groups: int
    trained_length: int | None
    learned_positions: bool
    learned_sink: bool
    policy: dict[str, Any]  # "name" and the policy's fields
    versions: dict[str, str]
    decoders: list[dict[str, Any]] = field(default_factory=list)  # as `policy`, plus "start"
    notes: list[str] = field(default_factory=list)

    @property
    def showcase_layer(self) -> int:
        """The layer shown first. Sinks are strongest in the later ones."""
        return self.layers * 2 // 3

    def figure_type(self) -> np.dtype:
        """One token's small figures, which are kept for the whole run."""
        return np.dtype(
            [
                ("token_id", "<i4"),
                ("generated", "?"),
                ("loss", "<f4"),
                ("likeliest_ids", "<i4", (LIKELIEST,)),
                ("likeliest_probabilities", "<f4", (LIKELIEST,)),
                ("cache_tokens", "<i4"),
                ("cache_bytes", "<i8"),
                ("starts_pass", "?"),
                ("seconds", "<f4"),
                ("sink_mass", "<f4", (self.layers, self.heads)),
                ("key_norm", "<f4", (self.layers, self.groups)),
                ("value_norm", "<f4", (self.layers, self.groups)),
            ],
            align=True,
        )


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

    Where all layers or all groups hold the same tokens, that axis of `origins` and `positions`
    has length 1.
    """

    attention: np.ndarray  # [layers, heads, keys]
    normalizer: np.ndarray  # [layers, heads]: logit = log(attention) + normalizer
    origins: np.ndarray  # [layers, groups, keys]
    positions: np.ndarray  # [layers, groups, keys]
    scores: np.ndarray | None = None  # [layers, groups, keys], under a policy that scores keys
    norms: np.ndarray | None = None  # [2, layers, groups, keys], where keys are made afresh
    guesses: Guesses | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: part for name, part in vars(self).items() if isinstance(part, np.ndarray)}

    @property
    def nbytes(self) -> int:
        # The Python objects count too, or a tiny model's steps would overrun the budget.
        objects = 1024 if self.guesses is None else 8192
        return objects + sum(array.nbytes for array in self.arrays().values())


@dataclass(frozen=True)
class Selection:
    """What SnapKV kept of a prompt, and why. The window's own columns have no votes."""

    votes: np.ndarray  # [layers, heads, prompt]
    pooled: np.ndarray  # [layers, groups, prompt]
    kept: np.ndarray  # [layers, groups, prompt], bool
    windows: np.ndarray  # [layers]
