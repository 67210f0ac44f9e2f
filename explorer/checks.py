"""Checks of arguments."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
MOST_MB = 10**9  # a petabyte, in any budget


class UnknownKeywordError(ValueError, TypeError):
    """Bad input is a ValueError here, and Python programs expect a TypeError for this one."""


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    integral = isinstance(value, Integral) and not isinstance(value, bool)
    if not integral or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number {_range(least, most)}, not {value!r}")
    return int(value)


def wholes(name: str, values: Any, least: int) -> list[int]:
    """In order, each once."""
    listed = list(values) if isinstance(values, Collection) and not isinstance(values, str) else []
    if not listed:
        raise ValueError(f"{name} must be a list of whole numbers, not {values!r}")
    return sorted({whole(name, value, least) for value in listed})


def strings(name: str, given: Any) -> list[str]:
    """Return a list from None, one string or several. None of them may be empty."""
    listed = [] if given is None else [given] if isinstance(given, str) else given
    is_list = isinstance(listed, list | tuple | set)
    if not is_list or not all(isinstance(each, str) and each for each in listed):
        raise ValueError(
            f"{name} must be a string or a list of them, none empty, not {given!r:.80}"
        )
    return list(listed)


def number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    real = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or not least <= value <= most:
        raise ValueError(f"{name} must be a number {_range(least, most)}, not {value!r}")
    return float(value)


def _range(least: float, most: float) -> str:
    return f"of at least {least}" if most == math.inf else f"from {least} to {most}"


def one_of(name: str, value: T, choices: Collection[Any]) -> T:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def keywords(owner: str, given: Iterable[str], allowed: Collection[str]) -> None:
    for name in given:
        if name not in allowed:
            takes = ", ".join(allowed) or "no arguments"
            raise UnknownKeywordError(f"{owner} has no argument {name!r}; it takes {takes}")


def known_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Make a misspelt keyword an error that lists the right ones."""
    allowed = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        keywords(function.__qualname__.removesuffix(".__init__"), kwargs, allowed)
        return function(*args, **kwargs)

    return checked


def callback(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise ValueError(f"{name} must be a function of one argument, not {value!r}")
