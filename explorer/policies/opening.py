"""Reads a policy file. It can only name built-in classes, and give them plain values."""

import os
import re
from typing import Any

from explorer import checks, reader
from explorer.policies import POLICIES, WRAPPERS, PerHead
from explorer.policies.base import Policy
from explorer.policies.files import FORMAT, MOST_WRAPPERS, VERSION
from explorer.policies.wrapper import Change

_KINDS = POLICIES | WRAPPERS | {"PerHead": PerHead}
_KEYS = ("format", "version", "policy")
_FORMAT_KEY = re.compile(rf'"format"\s*:\s*"{FORMAT}"')


def open_policy(path: str | os.PathLike[str]) -> Policy:
    """Read a policy that `Policy.save` wrote. It runs no code from the file."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be the name of a policy file, not {path!r:.80}")
    return _policy_in(reader.read_json(path), str(path))


def is_policy_file(text: str) -> bool:
    """Whether a file's text is meant as a policy, even if it is damaged or its keys are sorted."""
    return text.lstrip().startswith(("{", "//", "```")) and bool(_FORMAT_KEY.search(text))


def policy_from_text(text: str, name: str) -> Policy:
    """Return the policy in a file's text. An error calls the file `name`."""
    return _policy_in(reader.parse_json(text, name), name)


def _policy_in(content: Any, name: str) -> Policy:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f'{name} is not a policy file: it lacks "format": "{FORMAT}"')
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{name} was saved by a newer Sink Explorer (format {version}; this one reads up to "
            f"{VERSION}). Upgrade to open it"
        )
    try:
        checks.whole("its version", version, 1)
        for key in content:
            checks.one_of("each key", key, _KEYS)
        return policy_from(content.get("policy"))
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{name} is damaged: {error!s:.600}") from error


def policy_from(description: Any, depth: int = 0) -> Policy:
    """Return the built-in policy of which this is `describe()`."""
    if not isinstance(description, dict):
        raise ValueError(f'a policy must be an object with a "name", not {description!r:.80}')
    if depth > MOST_WRAPPERS:
        raise ValueError(f"it has more than {MOST_WRAPPERS} wrappers")
    fields = dict(description)
    kind = _KINDS[checks.one_of("a policy's name", fields.pop("name", None), _KINDS)]
    for name, value in fields.items():
        if name == "policy" and kind is PerHead:
            fields[name] = _by_capacity(value, depth + 1)
        elif name == "policy":
            fields[name] = policy_from(value, depth + 1)
        elif issubclass(kind, Change) and isinstance(value, dict) and list(value) == ["range"]:
            fields[name] = range(*value["range"])
    return kind(**fields)


def _by_capacity(parts: Any, depth: int) -> dict[int, Policy]:
    found: dict[int, Policy] = {}
    for part in parts if isinstance(parts, list) else [None]:
        if not isinstance(part, dict) or set(part) != {"capacity", "policy"}:
            raise ValueError(
                'PerHead\'s policy must be a list of objects with a "capacity" and a "policy"'
            )
        capacity = checks.whole("each capacity", part["capacity"], 1)
        if capacity in found:
            raise ValueError(f"PerHead has two policies for the capacity {capacity}")
        found[capacity] = policy_from(part["policy"], depth)
    return found
