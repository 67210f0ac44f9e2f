"""Finds texts that repeat each other. A text that comes again is no new evidence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from zlib import crc32

from explorer.core.checked_model import Model
from explorer.studies.texts import Tokenized, unused_note

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts whose every character is a word here
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_PHRASE = 5  # words
_SHARE = 0.8  # of a text's phrases, which a near-copy has from one other text
_MOST_PHRASES = 500_000  # beyond that, only a sample of them is looked at


def grouped(model: Model, texts: Sequence[Tokenized]) -> list[list[Tokenized]]:
    """Near-copies together, the longest first. Spaces, punctuation and capitals do not count.

    So a log that repeats a growing chat is one group. System prompts are left aside, and tasks
    that share their filler, as RULER's do, are alike only if their answers are.
    """
    sampling = 1 + sum(len(text.ids) for text in texts) // _MOST_PHRASES
    lengths = [len(_words(model, text)) for text in texts]
    groups: dict[int, list[Tokenized]] = {}
    seen: dict[int, list[int]] = {}  # by phrase: the first few groups that have it
    for number in sorted(range(len(texts)), key=lambda at: -lengths[at]):
        text = texts[number]
        words, own = _words(model, text), text.given.answers * (text.given.marking == "found")
        spans = (words[at : at + _PHRASE] for at in range(max(1, len(words) - _PHRASE + 1)))
        phrases = {x for span in spans if not (x := _digest(span, own)) % sampling}
        phrases = phrases or {_digest(words, own)}
        shared = Counter(group for phrase in phrases for group in seen.get(phrase, ()))
        group, count = next(iter(shared.most_common(1)), (number, 0))
        if count < _SHARE * len(phrases):
            group = number
            for phrase in phrases:
                seen[phrase] = [*seen.get(phrase, ()), number][:8]
        groups.setdefault(group, []).append(text)
    return [groups[number] for number in sorted(groups)]


def notes(given: Sequence[Tokenized], distinct: Sequence[Tokenized]) -> Iterator[str]:
    """What a summary must say of the texts that were given."""
    if len(distinct) < len(given):
        yield f"Near-copies count as one text, which leaves {len(distinct):,} of {len(given):,}."
    if any(text.replies is not None for text in distinct):
        yield "Of a chat, only the replies are scored."
    yield unused_note(given)


def _words(model: Model, text: Tokenized) -> list[str]:
    ids = text.ids[text.system :]
    if not isinstance(text.text, str):
        return list(map(str, ids))
    return _WORD.findall(model.tokenizer.decode(ids, skip_special_tokens=True).casefold())


def _digest(words: Sequence[str], answers: Sequence[str]) -> int:
    return crc32(" ".join([*words, *answers]).encode())
