"""Sizes and names, as messages and lists spell them."""

from collections.abc import Iterator, Sequence
from itertools import count


def size_text(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"


def over_limit(name: str, size: int, limit: int) -> str:
    sizes = size_text(size), size_text(limit)
    if sizes[0] == sizes[1]:
        sizes = f"{size:,} bytes", f"{limit:,}"
    return "{} has {}, and the limit is {}".format(name, *sizes)


def numbered(name: str) -> Iterator[str]:
    """The name, and then others for things that have the same."""
    return (f"{name} ({n})" if n > 1 else name for n in count(1))


def listed(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
