"""Families whose attention transformers does not let us replace by name, described as data.

Their queries, keys and values are read off the projections with PyTorch hooks, and our output
is handed to the output projection. The modules' names are those of the checkpoints' weights, so
they outlast changes to the library's code. Any other family needs no entry: see anatomy.py.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Family:
    projections: tuple[str, ...]
    output: str
    groups: int
    scaling: float
    # True: each group's queries, key and value lie together. False: all queries come first.
    by_group: bool = False
    clip: float | None = None
    frequencies: tuple[float, ...] = ()
    interleaved: bool = False
    slopes: tuple[float, ...] = ()  # ALiBi, one per head


def family_of(config: Any) -> Family | None:
    describe = _FAMILIES.get(config.model_type)
    return describe(config, config.hidden_size // config.num_attention_heads) if describe else None


def _frequencies(base: float, channels: int) -> tuple[float, ...]:
    return tuple(base ** -(np.arange(0, channels, 2) / channels))


def _slopes(heads: int) -> np.ndarray:
    """ALiBi (arXiv 2108.12409). Heads beyond a power of two take the slopes in between."""
    power = 2 ** math.floor(math.log2(heads))
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return 2.0 ** (-8 * steps / power)


def _gptj(config: Any, channels: int) -> Family:
    return Family(
        ("q_proj", "k_proj", "v_proj"),
        "out_proj",
        config.n_head,
        channels**-0.5,
        frequencies=_frequencies(10_000, config.rotary_dim or channels),
        interleaved=True,
    )


def _mpt(config: Any, channels: int) -> Family:
    return Family(
        ("Wqkv",),
        "out_proj",
        config.n_heads,
        config.attn_config.softmax_scale or channels**-0.5,
        clip=config.attn_config.clip_qkv,
        slopes=tuple(_slopes(config.n_heads)),
    )


def _bloom(config: Any, channels: int) -> Family:
    slopes = tuple(_slopes(config.n_head))
    return Family(
        ("query_key_value",), "dense", config.n_head, channels**-0.5, by_group=True, slopes=slopes
    )


def _falcon(config: Any, channels: int) -> Family:
    heads, scaling = config.num_attention_heads, channels**-0.5
    plain_groups = 1 if config.multi_query else heads
    base = config.rope_parameters["rope_theta"]
    return Family(
        ("query_key_value",),
        "dense",
        config.num_kv_heads if config.new_decoder_architecture else plain_groups,
        scaling,
        by_group=True,
        frequencies=() if config.alibi else _frequencies(base, channels),
        slopes=tuple(_slopes(heads) * scaling) if config.alibi else (),
    )


_FAMILIES: dict[str, Callable[[Any, int], Family]] = {
    "gptj": _gptj,
    "mpt": _mpt,
    "bloom": _bloom,
    "falcon": _falcon,
}
