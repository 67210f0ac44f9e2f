"""A pattern of full heads, as DuoAttention's authors publish it for a model."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from explorer import checks, reader

_SIZES = {"sink_size": ("sinks", 0), "recent_size": ("window", 1)}  # our field, and its least value


@dataclass(frozen=True, eq=False)
class Pattern:
    files: list[Path]  # those that were read, the table first
    scores: np.ndarray  # [layers, groups]
    sizes: dict[str, int]  # `sinks` and `window`, as far as the pattern gives them


def read_pattern(pattern: str | os.PathLike[str]) -> Pattern:
    """Read a `full_attention_heads.tsv` or its folder, with any `config.json` beside the table."""
    if not isinstance(pattern, str | os.PathLike):
        raise ValueError(f"pattern must be the path of a file or a folder, not {pattern!r}")
    table = Path(pattern, "full_attention_heads.tsv") if Path(pattern).is_dir() else Path(pattern)
    scores = np.array(reader.read_numbers(table))
    config = table.with_name("config.json")
    if not config.exists():
        return Pattern([table], scores, {})
    settings = reader.read_json(config)
    if not isinstance(settings, dict):
        raise ValueError(f"{config} holds no JSON object")
    sizes = {
        ours: checks.whole(f"{theirs} in {config}", settings[theirs], least)
        for theirs, (ours, least) in _SIZES.items()
        if theirs in settings
    }
    return Pattern([table, config], scores, sizes)
