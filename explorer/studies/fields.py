"""Hands out the values of a row or a message, and knows which were not asked for."""

import math
from collections.abc import Mapping
from typing import Any

from explorer import reader


class Fields:
    """`left` holds the values that are neither blank nor taken. Keys are in small letters."""

    def __init__(self, name: str, given: Mapping[Any, Any]) -> None:
        self.name = name
        self.keys = [str(key).lower() for key in given]
        values = zip(self.keys, map(_as_list, given.values()), strict=True)
        self.left = {key: value for key, value in values if not _is_blank(value)}

    def take(self, *keys: str) -> Any:
        """Return the value of the first of these keys that has one, or None."""
        return next((self.left.pop(key) for key in keys if key in self.left), None)

    def words(self, *keys: str) -> str:
        key = next((each for each in keys if each in self.left), "")
        value = self.left.pop(key, "")
        if not isinstance(value, str):
            raise ValueError(f'{self.name} needs a string as its "{key}"')
        reader.check_length(value, f'{self.name}: its "{key}"')
        return value and reader.clean(value, self.name)

    def objects(self, *keys: str) -> list[Mapping[str, Any]]:
        """Return a list of objects. Data sets often hold one as a string of JSON."""
        key = next((each for each in keys if each in self.left), "")
        value = self.left.pop(key, [])
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = reader.parse_json(value, f'{self.name}, "{key}"')
        if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
            raise ValueError(f'{self.name} needs a list of objects as its "{key}"')
        return value


def _as_list(value: Any) -> Any:
    """pandas gives numpy's arrays and numbers."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)  # pandas' empty cell
    return value is None or value in ([], {})
