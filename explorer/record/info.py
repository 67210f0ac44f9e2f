"""What a trace says of the whole run, and of every token.

Shapes name `layers`, `heads` (query heads), `groups` (key-value heads) and `keys`.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

LIKELIEST = 5
EMPTY = -1  # the stream index of a slot that holds no token


@dataclass(frozen=True)
class PolicyFacts:
    """All that the screen says of a policy, so that a run replays where its class is unknown."""

    label: str
    summary: str = ""
    built_in: bool = False
    sinks: int = 0
    budget: int | None = None
    positions: str | None = None
    score_name: str | None = None
    protected: int = 0
    by_votes: bool = False
    full_heads: list[list[int]] | None = None  # [layer, group] pairs
    head_scores: list[list[float]] | None = None  # [layers, groups], if those were chosen by them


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
    policy_facts: PolicyFacts | None = None  # format 1 has none
    native_windows: list[int | None] = field(default_factory=list)  # that limit a layer's cache

    @property
    def showcase_layer(self) -> int:
        """The layer shown first. Sinks are strongest in the later ones."""
        return self.layers * 2 // 3

    def group_of(self, head: int) -> int:
        return head * self.groups // self.heads

    def number_type(self) -> np.dtype:
        """One token's numbers, which are kept for the whole run."""
        return np.dtype(
            [
                ("token_id", "<i4"),
                ("generated", "?"),
                ("loss", "<f4"),
                ("likeliest_ids", "<i4", (LIKELIEST,)),
                ("likeliest_probabilities", "<f4", (LIKELIEST,)),
                ("cache_tokens", "<i4"),
                ("cache_bytes", "<i8"),
                ("evicted", "?"),  # the cache lacks a key that a dense one would hold
                ("starts_pass", "?"),
                ("seconds", "<f4"),
                ("sink_mass", "<f4", (self.layers, self.heads)),
                ("key_norm", "<f4", (self.layers, self.groups)),
                ("value_norm", "<f4", (self.layers, self.groups)),
            ],
            align=True,
        )
