"""Facts that are planted in a text, and asked for later."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from explorer.studies.trials import Trial
from explorer.text.vocabulary import Vocabulary

WORDS = ("walnut", "lantern", "violet", "falcon", "marble", "pepper", "saddle", "thimble")
DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
# Worded apart, or an answer that has just been given would distract from the next.
_QUESTIONS = (
    "The secret password is",
    "The old ship was named",
    "The magic word for today:",
    "Our team has the code name",
    "On the sealed box they wrote",
)
_OPENING = 16  # tokens before any fact, so that none is among the sinks
_ROLE = 3  # tokens after a special one, which may name the speaker


class Fact(NamedTuple):
    question: list[int]
    answer: list[int]
    ending: list[int]

    @classmethod
    def of(cls, vocabulary: Vocabulary, question: str, word: str) -> "Fact":
        # The word is tokenized with the question, so that it is cut as it is there.
        asked, answered, ending = (
            vocabulary.encode(text, starts_stream=False)[0]
            for text in (question, f"{question} {word}", ".\n")
        )
        return cls(asked, answered[len(asked) :], ending)

    @property
    def statement(self) -> list[int]:
        return self.question + self.answer + self.ending


@dataclass(frozen=True)
class Probe:
    """Where in a trial an answer is stated, and where it is asked for."""

    stated: int
    asked: int
    length: int

    @property
    def tokens(self) -> range:
        """Those of the answer, where it is asked for."""
        return range(self.asked, self.asked + self.length)


def quiz(vocabulary: Vocabulary, ids: list[int], number: int) -> tuple[Trial, list[Probe]] | None:
    """A trial as long as `ids`, with a fact at each of DEPTHS, or None if they do not fit.

    All are asked for after the prompt, so that no cache knows what will be needed. The facts and
    the order of the questions turn with the text's `number`.
    """
    turned = [*_QUESTIONS[number % len(DEPTHS) :], *_QUESTIONS[: number % len(DEPTHS)]]
    facts = [
        Fact.of(vocabulary, f"\n{question}", WORDS[(number + at) % len(WORDS)])
        for at, question in enumerate(turned)
    ]
    prompt = len(ids) - sum(len(fact.statement) for fact in facts)
    if prompt < 2 * (len(ids) - prompt) + _OPENING:
        return None
    planted, stated, is_taken = ids[:prompt], [], _of_the_template(vocabulary, ids[:prompt])
    for fact, depth in zip(facts, DEPTHS, strict=True):
        size = len(fact.statement)
        wanted = _OPENING + round(depth * (prompt - _OPENING - size))
        free = _OPENING + np.flatnonzero(~sliding_window_view(is_taken[_OPENING:], size).any(1))
        if not len(free):
            return None
        start = int(free[np.abs(free - wanted).argmin()])
        planted[start : start + size], is_taken[start : start + size] = fact.statement, True
        stated.append(start + len(fact.question))
    probes = {}
    for turn in range(len(facts)):
        at = (number + 2 * turn) % len(facts)  # never the next fact, which it could copy in order
        fact = facts[at]
        probes[at] = Probe(stated[at], len(planted) + len(fact.question), len(fact.answer))
        planted += fact.statement
    return Trial(planted, prompt), [probes[at] for at in range(len(facts))]


def _of_the_template(vocabulary: Vocabulary, ids: list[int]) -> np.ndarray:
    """Whether each token may belong to a chat's template, so that no fact may replace it."""
    tokenizer = vocabulary.tokenizer
    added = (token for text, token in tokenizer.get_added_vocab().items() if text.strip())
    is_special = np.isin(ids, [*added, *tokenizer.all_special_ids])
    return np.convolve(is_special, np.ones(1 + _ROLE, bool))[: len(ids)]
