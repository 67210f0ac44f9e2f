"""Finds texts that repeat each other. A text that comes again is no new evidence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from zlib import crc32

import numpy as np

from explorer.core.checked_model import Model
from explorer.studies.texts import Corpus, Tokenized

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts whose every character is a word here
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_PHRASE = 5  # words
_SHARE = 0.8  # of a text's phrases, which a near-copy has from one other text
_FEW = 8  # groups, with which a text is compared
_MOST_PHRASES = 500_000  # beyond that, only a sample of them is indexed
_LEAST_SAMPLE = 32  # phrases of a text


def grouped(model: Model, texts: Sequence[Tokenized]) -> list[list[Tokenized]]:
    """Near-copies together, the longest first. Spaces, punctuation and capitals do not count.

    So a log that repeats a growing chat is one group. Chats are alike only if both their system
    prompts and their turns are; their tools and the template's text do not count. Tasks that share
    their filler, as RULER's do, are alike only if their answers are.
    """
    sampling = 1 + sum(len(text.ids) for text in texts) // _MOST_PHRASES
    groups: dict[int, list[Tokenized]] = {}
    known: dict[int, list[np.ndarray]] = {}  # by group: the phrases of each part
    seen: dict[int, list[int]] = {}  # by sampled phrase: the first few groups that have it
    for number in sorted(range(len(texts)), key=lambda at: -len(words_of(model, texts[at]))):
        text = texts[number]
        parts = [_phrases(words, text) for words in _parts(model, text)]
        # A sample finds the groups that are worth comparing, and all phrases then decide.
        sample = {each for part in parts for each in _sample(part, sampling)}
        likely = _likely_groups([seen[phrase] for phrase in sample if phrase in seen])
        alike = (x for x in likely if all(map(_is_within, parts, known[x])))
        if (group := next(alike, number)) == number:
            known[number] = parts
            for phrase in sample:
                seen[phrase] = [*seen.get(phrase, ()), number][:_FEW]
        groups.setdefault(group, []).append(text)
    return [groups[number] for number in sorted(groups)]


def notes(given: Corpus, distinct: Sequence[Tokenized]) -> Iterator[str]:
    """What a summary must say of the texts that were given."""
    if len(distinct) < len(given):
        yield f"Near-copies count as one text, which leaves {len(distinct):,} of {len(given):,}."
    if any(text.replies is not None for text in distinct):
        yield "Of a chat, only the replies are scored."
    yield given.note


def words_of(model: Model, text: Tokenized) -> list[str]:
    system_words, other_words = _parts(model, text)
    return system_words + other_words


def words_in(model: Model, text: Tokenized, indices: np.ndarray) -> list[str]:
    """Return the words that some of a text's tokens spell."""
    ids = [text.ids[at] for at in indices]
    if not isinstance(text.text, str):
        return list(map(str, ids))
    return _WORD.findall(model.tokenizer.decode(ids, skip_special_tokens=True).casefold())


def turn_words(model: Model, text: Tokenized) -> list[str]:
    return _parts(model, text)[1]


def phrases_in(words: list[str], label: Sequence[str] = ()) -> np.ndarray:
    """Return a sorted checksum for each distinct phrase. A very short text is one phrase.

    Phrases with different labels never match.
    """
    phrases = (words[at : at + _PHRASE] for at in range(max(1, len(words) - _PHRASE + 1)))
    checksums = [crc32(" ".join([*phrase, *label]).encode()) for phrase in phrases]
    return np.unique(np.array(checksums, np.uint32))


def _parts(model: Model, text: Tokenized) -> tuple[list[str], list[str]]:
    """Return the words of a text's system prompt, and its other words."""
    if not isinstance(text.text, str):
        return [], list(map(str, text.ids))
    system, rest = text.said or ("", model.tokenizer.decode(text.ids, skip_special_tokens=True))
    return _WORD.findall(system.casefold()), _WORD.findall(rest.casefold())


def _phrases(words: list[str], text: Tokenized) -> np.ndarray:
    answers = text.given.answers if text.given.marking in ("all", "any") else ()
    return phrases_in(words, answers)


def _sample(phrases: np.ndarray, sampling: int) -> list[int]:
    """Return the same one in `sampling` of all texts' phrases, and a few more for short texts."""
    return [*phrases[phrases % sampling == 0].tolist(), *phrases[:_LEAST_SAMPLE].tolist()]


def _likely_groups(holders: list[list[int]]) -> list[int]:
    """Return the groups with the most of a text's rare phrases, and then of its common ones.

    `holders` lists, for each phrase, the first few groups that have it.
    """
    rare = Counter(group for groups in holders if len(groups) < _FEW for group in groups)
    every = Counter(group for groups in holders for group in groups)
    return sorted(every, key=lambda group: (-rare[group], -every[group]))[:_FEW]


def _is_within(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.isin(ours, theirs, assume_unique=True).mean() >= _SHARE)
