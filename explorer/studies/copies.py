"""Finds texts that repeat each other. A text that comes again is no new evidence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from zlib import crc32

from explorer.core.checked_model import Model
from explorer.studies.texts import Corpus, Tokenized

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts whose every character is a word here
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_PHRASE = 5  # words
_SHARE = 0.8  # of a text's phrases, which a near-copy has from one other text
_FEW = 8  # groups, with which a text is compared
_MOST_PHRASES = 500_000  # beyond that, only a sample of them is looked at


def grouped(model: Model, texts: Sequence[Tokenized]) -> list[list[Tokenized]]:
    """Near-copies together, the longest first. Spaces, punctuation and capitals do not count.

    So a log that repeats a growing chat is one group. Chats are alike only if both their system
    prompts and their turns are. Tasks that share their filler, as RULER's do, are alike only if
    their answers are.
    """
    sampling = 1 + sum(len(text.ids) for text in texts) // _MOST_PHRASES
    groups: dict[int, list[Tokenized]] = {}
    known: dict[int, list[set[int]]] = {}  # by group: its phrases
    seen: dict[int, list[int]] = {}  # by phrase: the first few groups that have it
    for number in sorted(range(len(texts)), key=lambda at: -len(words_of(model, texts[at]))):
        text = texts[number]
        parts = [
            _phrases(words_of(model, text, part), text, sampling)
            for part in (slice(text.system), slice(text.system, None))
        ]
        shared = Counter(group for each in set.union(*parts) for group in seen.get(each, ()))
        alike = (x for x, _ in shared.most_common(_FEW) if all(map(_is_within, parts, known[x])))
        if (group := next(alike, number)) == number:
            known[number] = parts
            for phrase in set.union(*parts):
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


def words_of(model: Model, text: Tokenized, part: slice = slice(None)) -> list[str]:
    ids = text.ids[part]
    if not isinstance(text.text, str):
        return list(map(str, ids))
    return _WORD.findall(model.tokenizer.decode(ids, skip_special_tokens=True).casefold())


def _phrases(words: list[str], text: Tokenized, sampling: int) -> set[int]:
    def digest(span: list[str]) -> int:
        return crc32(" ".join([*span, *answers]).encode())

    answers = text.given.answers * (text.given.marking == "found")
    found = (digest(words[at : at + _PHRASE]) for at in range(len(words) - _PHRASE + 1))
    return {each for each in found if not each % sampling} or {digest(words)}


def _is_within(ours: set[int], theirs: set[int]) -> bool:
    return len(ours & theirs) >= _SHARE * len(ours)
