"""Families whose attention transformers does not let us replace by name, described as data.

Their queries, keys and values are read off the projections with PyTorch hooks, and our output
is handed to the output projection. The modules' names are those of the checkpoints' weights, so
they outlast changes to the library's code. Any other family needs no entry: see examine.py.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Family:
    """How to find and read the attention of one family of models."""

    projections: tuple[str, ...]  # the modules that make queries, keys and values
    output: str  # the module that is given the heads' outputs
    groups: int
    scaling: float
    # The projections give so many blocks, each with the queries, keys and values of its heads.
    blocks: int = 1
    values_first: bool = False  # before the keys
    clip: float | None = None
    frequencies: tuple[float, ...] = ()
    interleaved: bool = False
    slopes: tuple[float, ...] = ()  # ALiBi, one per head
    windows: dict[int, int] = field(default_factory=dict)  # by layer
    has_position_table: bool = False


def family_of(config: Any) -> Family | None:
    describe = _FAMILIES.get(config.model_type)
    return describe(config, config.hidden_size // config.num_attention_heads) if describe else None


def _frequencies(base: float, channels: int) -> tuple[float, ...]:
    return tuple(base ** -(np.arange(0, channels, 2) / channels))


def _slopes(heads: int) -> np.ndarray:
    """Return ALiBi's slopes (arXiv 2108.12409). Heads past a power of two take those between."""
    power = 2 ** math.floor(math.log2(heads))
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return 2.0 ** (-8 * steps / power)


def _gptj(config: Any, channels: int) -> Family:
    return Family(
        projections=("q_proj", "k_proj", "v_proj"),
        output="out_proj",
        groups=config.n_head,
        scaling=channels**-0.5,
        frequencies=_frequencies(10_000, config.rotary_dim or channels),
        interleaved=True,
    )


def _codegen(config: Any, channels: int) -> Family:
    return replace(_gptj(config, channels), projections=("qkv_proj",), blocks=4, values_first=True)


def _gpt_neo(config: Any, channels: int) -> Family:
    local = [number for number, kind in enumerate(config.attention_layers) if kind == "local"]
    return Family(
        projections=("q_proj", "k_proj", "v_proj"),
        output="out_proj",
        groups=config.num_heads,
        scaling=1.0,
        windows=dict.fromkeys(local, config.window_size),
        has_position_table=True,
    )


def _mpt(config: Any, channels: int) -> Family:
    return Family(
        projections=("Wqkv",),
        output="out_proj",
        groups=config.n_heads,
        scaling=config.attn_config.softmax_scale or channels**-0.5,
        clip=config.attn_config.clip_qkv,
        slopes=tuple(_slopes(config.n_heads)),
    )


def _bloom(config: Any, channels: int) -> Family:
    return Family(
        projections=("query_key_value",),
        output="dense",
        groups=config.n_head,
        scaling=channels**-0.5,
        blocks=config.n_head,
        slopes=tuple(_slopes(config.n_head)),
    )


def _falcon(config: Any, channels: int) -> Family:
    heads = config.num_attention_heads
    scaling = channels**-0.5
    plain_groups = 1 if config.multi_query else heads
    groups = config.num_kv_heads if config.new_decoder_architecture else plain_groups
    base = config.rope_parameters["rope_theta"]
    return Family(
        projections=("query_key_value",),
        output="dense",
        groups=groups,
        scaling=scaling,
        blocks=groups,
        frequencies=() if config.alibi else _frequencies(base, channels),
        slopes=tuple(_slopes(heads) * scaling) if config.alibi else (),
    )


_FAMILIES: dict[str, Callable[[Any, int], Family]] = {
    "gptj": _gptj,
    "codegen": _codegen,
    "gpt_neo": _gpt_neo,
    "mpt": _mpt,
    "bloom": _bloom,
    "falcon": _falcon,
}
