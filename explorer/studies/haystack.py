"""A text in which one fact is planted, and asked for at the end."""

from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from explorer.bundle import sample_text
from explorer.core.checked_model import Model
from explorer.studies import texts
from explorer.studies.facts import WORDS, Fact
from explorer.studies.given import Text, one_or_more, only_one
from explorer.studies.trials import Trial

LEAST_FILLER = 16  # tokens of the haystack in a trial
_QUESTION = "\nThe secret password is"
_RIVAL_FACT = "secret password is"
_OPENING = 32  # tokens with which every trial's filler begins
_STRIDE = 97  # tokens after the opening that each trial skips, beyond those of the trial before
_SHORTEST = 2 * _OPENING


@dataclass(frozen=True)
class Needle:
    """One trial's fact, and its place in the haystack."""

    fact: Fact
    before: int  # tokens of the haystack before the fact
    after: int  # tokens of the haystack between the fact and the question
    trial: int

    @property
    def context(self) -> int:
        """The number of tokens before the question."""
        return self.before + len(self.fact.statement) + self.after

    @property
    def asked(self) -> int:
        """The number of tokens before the answer."""
        return self.context + len(self.fact.question)

    @property
    def length(self) -> int:
        return self.asked + len(self.fact.answer)


class Haystack:
    def __init__(self, model: Model, text: Text | None, longest: int, trials: int) -> None:
        """Read as much of `text` as the trials need, if each has up to `longest` of its tokens."""
        if model.tokenizer is None:
            raise ValueError(
                f"recall needs a tokenizer to spell its fact, but {model.name} came with none. "
                "Pass one to wrap()"
            )
        self._facts = [Fact.of(model.vocabulary, _QUESTION, word) for word in WORDS]
        needed = _OPENING + longest + _STRIDE * trials
        try:
            corpus = _read(model, sample_text("essay") if text is None else text, needed)
        except ValueError as error:
            raise ValueError(f"haystack: {error}") from None
        self._ids = np.array(corpus[0].ids)
        self._unused_keys = corpus.note
        # A model may depend on its beginning-of-text token, so no fact comes before that.
        special = set(model.tokenizer.all_special_ids)
        self._start = len(list(takewhile(special.__contains__, corpus[0].ids[:LEAST_FILLER])))

    def at_distance(self, distance: int, trial: int) -> Needle:
        return Needle(self._fact(trial), _OPENING, distance, trial)

    def at_depth(self, length: int, depth: float, trial: int) -> Needle:
        """Return a needle whose trial has exactly `length` tokens, with question and answer."""
        fact = self._fact(trial)
        filler = length - _tokens_of(fact)
        if filler < LEAST_FILLER:
            taken = max(map(_tokens_of, self._facts))
            raise ValueError(
                f"lengths must be at least {taken + LEAST_FILLER}, not {length}: the fact, the "
                f"question and the answer alone take up to {taken} tokens"
            )
        before = self._start + round(depth * (filler - self._start))
        return Needle(fact, before, filler - before, trial)

    def plant(self, needle: Needle, cut: str) -> Trial:
        size = needle.before + needle.after
        rest = np.roll(self._ids[_OPENING:], -_STRIDE * needle.trial)
        filler = np.concatenate([self._ids[:_OPENING], np.resize(rest, size)])[:size].tolist()
        fact = needle.fact
        context = filler[: needle.before] + fact.statement + filler[needle.before :]
        # The question's last token is read after the cut, so that the whole answer depends on it.
        prompt = needle.context if cut == "context" else needle.asked - 1
        return Trial(context + fact.question + fact.answer, prompt)

    def note(self, needles: list[Needle]) -> str:
        """Return what a summary must say of how the haystack was used."""
        if all(needle.before + needle.after <= len(self._ids) for needle in needles):
            return self._unused_keys
        repeated = f"The haystack has {len(self._ids):,} tokens, so longer texts repeat it."
        return f"{repeated} {self._unused_keys}".strip()

    def _fact(self, trial: int) -> Fact:
        return self._facts[trial % len(self._facts)]


def _read(model: Model, text: Text, tokens: int) -> texts.Corpus:
    corpus = texts.tokenized(model, [only_one(one_or_more(text))], tokens, _SHORTEST)
    [found] = corpus
    if found.replies is not None:
        raise ValueError(f"{found.name} is a chat, and a fact can be planted only in plain text")
    if _RIVAL_FACT in " ".join(model.vocabulary.decode(found.ids).lower().split()):
        raise ValueError(
            f'{found.name} already says "{_RIVAL_FACT}", so the question would have two answers'
        )
    return corpus


def _tokens_of(fact: Fact) -> int:
    """Count the tokens that state the fact, ask for it and answer."""
    return len(fact.statement) + len(fact.question) + len(fact.answer)
