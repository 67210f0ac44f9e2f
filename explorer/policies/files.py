"""Writes a policy file, whose format is in docs/policy-files.md. opening.py reads one."""

import json
import os
from collections.abc import Iterator
from typing import Any

from explorer import reader
from explorer.record.files import replacing
from explorer.settings import Settings
from explorer.words import over_limit

FORMAT = "sink-explorer-policy"
VERSION = 1
MOST_WRAPPERS = 100  # around one policy


def policy_bytes(policy: Settings) -> bytes:
    """Return the contents of a built-in policy's file."""
    for depth, kind in _kinds_in(policy, 0):
        if not kind.is_built_in():
            raise ValueError(
                f"{kind.__name__} is a policy of your own. A policy file holds no code, so it can "
                "hold only built-in ones; share your class as Python instead"
            )
        if depth > MOST_WRAPPERS:
            raise ValueError(f"a policy file can hold at most {MOST_WRAPPERS} wrappers")
    content = {"format": FORMAT, "version": VERSION, "policy": policy.describe()}
    data = f"{json.dumps(content, indent=2)}\n".encode()
    if len(data) > reader.TEXT_LIMIT:  # it could not be opened again
        raise ValueError(over_limit(f"the file of {policy.label}", len(data), reader.TEXT_LIMIT))
    return data


def save_policy(policy: Settings, path: str | os.PathLike[str]) -> None:
    data = policy_bytes(policy)
    with replacing(path) as file:
        file.write(data)


def _kinds_in(value: Any, depth: int) -> Iterator[tuple[int, Any]]:
    """Yield the class of each policy within a value, with the number of policies around it."""
    if isinstance(value, type):
        yield depth, value
    elif isinstance(value, Settings):
        yield depth, type(value)
        for name in value.knobs():
            yield from _kinds_in(getattr(value, name), depth + 1)
    elif isinstance(value, dict):
        for item in value.values():
            yield from _kinds_in(item, depth)
