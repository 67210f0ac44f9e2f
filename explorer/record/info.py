"""What a trace says of the whole run, and of every token.

Shapes name `layers` (those with attention), `heads` (query heads), `groups` (key-value heads) and
`keys`. A layer with fewer key-value heads than others repeats each, to fill `groups`.
"""

import os
import re
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from explorer import checks

LIKELIEST = 5
EMPTY = -1  # the stream index of a place that holds no token


class Speaker(IntEnum):
    """Who wrote a token of a chat."""

    TEMPLATE, USER, MODEL, SYSTEM = range(4)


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
    period: int | None = None  # tokens between two cuts
    protected: int = 0
    by_votes: bool = False
    repeats_prompt: bool = False  # its scores are attention paid while the prompt is repeated
    one_budget: bool = False  # the heads of all layers compete for it
    full_heads: list[list[int]] | None = None  # their places in an array of [layers, groups]
    head_scores: list[list[float]] | None = None  # [layers, groups], if those were chosen by them
    by_head: list[list[dict[str, Any]]] | None = None  # under PerHead: "protected" and "period"
    format: str | None = None  # its name and what it does, if keys and values are rounded
    # Sets of numbers are lists of [the first of a stretch, the one after its last].
    pins: list[list[int]] = field(default_factory=list)
    knockouts: list[dict[str, Any]] = field(default_factory=list)  # the fields of each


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
    chunked: bool = False  # those windows do not slide, but start afresh whenever they are full
    layer_numbers: list[int] = field(default_factory=list)  # in the model, of each row of an array
    layer_groups: list[int] = field(
        default_factory=list
    )  # the key-value heads that each really has
    state_bytes: int = 0  # of a hybrid's recurrent layers, beside `cache_bytes`
    latent_bytes: int = 0  # what a token would take under latent attention, if it were not expanded

    def __post_init__(self) -> None:
        plain = {
            "layer_numbers": [*range(self.layers)],
            "layer_groups": [self.groups] * self.layers,
        }
        for name, value in plain.items():
            object.__setattr__(self, name, getattr(self, name) or value)

    @property
    def shared_name(self) -> str:
        """The model's name for a file that others may get: of a folder, only the last part."""
        is_on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.model)
        if is_on_hub and not os.path.isdir(self.model):  # noqa: PTH112 (it never raises)
            return self.model
        return PureWindowsPath(self.model).name or "a local model"  # it cuts at either slash

    def row_of(self, layer: int) -> int:
        """Where the model's layer with this number lies in an array."""
        checks.whole("layer", layer, 0, self.layer_numbers[-1])
        if layer not in self.layer_numbers:
            raise ValueError(f"layer {layer} has no attention; {self.layer_numbers} have")
        return self.layer_numbers.index(layer)

    @property
    def showcase_layer(self) -> int:
        """The row shown first. Sinks are strongest in the later ones."""
        return self.layers * 2 // 3

    def group_of(self, head: int) -> int:
        return head * self.groups // self.heads

    def number_type(self) -> np.dtype:
        """One token's numbers, which are kept for the whole run."""
        is_rounded = bool(self.policy_facts and self.policy_facts.format)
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
                *[("rounding_error", "<f4", (2, self.layers))] * is_rounded,
            ],
            align=True,
        )
