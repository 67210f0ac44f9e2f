"""A study's texts as token ids."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from explorer import checks
from explorer.core.runtime.model import Model, require_model
from explorer.studies.given import GivenText, Text
from explorer.words import numbered


@dataclass(frozen=True)
class Tokenized:
    name: str
    ids: list[int]
    is_cut: bool
    question: str
    answers: tuple[str, ...]


def tokens_of(model: Model, text: Text, max_tokens: int | None, least: int = 2) -> list[int]:
    [only] = tokenized(model, [GivenText("text", text)], max_tokens, least)
    return only.ids


def tokenized(
    model: Model, texts: Iterable[GivenText], max_tokens: int | None, least: int = 2
) -> list[Tokenized]:
    """The first `max_tokens` of each text, under names that differ."""
    if max_tokens is not None:
        checks.whole("max_tokens", max_tokens, least)
    vocabulary, found = require_model(model).vocabulary, {}
    for given in texts:
        ids = vocabulary.ids(given.text, given.name, max_tokens and max_tokens + 1)
        is_path = isinstance(given.text, str) and os.path.exists(given.text)  # noqa: PTH110
        hint = f". To read a file, give Path({given.text!r}) or use read_text" if is_path else ""
        if len(ids) < least:
            raise ValueError(
                f"{given.name} is too short: it has {len(ids)} tokens, and this needs {least}{hint}"
            )
        if is_path:
            warnings.warn(f"{given.name} is a file's name, and that is studied{hint}", stacklevel=4)
        name, kept = next(x for x in numbered(given.name) if x not in found), ids[:max_tokens]
        found[name] = Tokenized(name, kept, len(kept) < len(ids), given.question, given.answers)
    if not found:
        raise ValueError("texts holds no text")
    return list(found.values())


def grouped(texts: Iterable[Tokenized]) -> list[list[Tokenized]]:
    """Equal texts together. One that comes again, as with another question, is no new evidence."""
    groups: dict[tuple[int, ...], list[Tokenized]] = {}
    for text in texts:
        groups.setdefault(tuple(text.ids), []).append(text)
    return list(groups.values())
