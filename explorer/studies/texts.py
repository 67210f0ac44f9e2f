"""A study's texts as token ids."""

from collections.abc import Iterable
from dataclasses import dataclass

from explorer import checks
from explorer.core.checked_model import Model, require_model
from explorer.studies.given import GivenText, Text, one_or_more, only_one
from explorer.words import numbered


@dataclass(frozen=True)
class Tokenized:
    name: str
    ids: list[int]
    is_cut: bool
    question: str
    answers: tuple[str, ...]


def tokens_of(model: Model, text: Text, max_tokens: int | None, least: int = 2) -> list[int]:
    """Return the token ids of a study that takes one text."""
    [only] = tokenized(model, [only_one(one_or_more(text))], max_tokens, least)
    return only.ids


def tokens_for_dense(model: Model, text: Text, max_tokens: int | None) -> tuple[list[int], str]:
    """Return the ids on which Dense is a yardstick, and a sentence if the text was cut to them."""
    trained = require_model(model).trained_length
    if max_tokens is not None:
        checks.whole("max_tokens", max_tokens, 2)
    if trained is None:
        return tokens_of(model, text, max_tokens), ""
    ids = tokens_of(model, text, min(max_tokens or trained + 1, trained + 1))
    cut = (
        f"Only the first {trained:,} tokens are measured: past the model's trained length, Dense "
        "itself fails."
    )
    return ids[:trained], cut if len(ids) > trained else ""


def tokenized(
    model: Model, texts: Iterable[GivenText], max_tokens: int | None, least: int = 2
) -> list[Tokenized]:
    """The first `max_tokens` of each text, under names that differ."""
    if max_tokens is not None:
        checks.whole("max_tokens", max_tokens, least)
    vocabulary, found = require_model(model).vocabulary, {}
    for given in texts:
        ids = vocabulary.ids(given.text, given.name, max_tokens and max_tokens + 1)
        if len(ids) < least:
            raise ValueError(
                f"{given.name} is too short: it has {len(ids)} tokens, and this needs {least}"
            )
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
