"""A study's texts as token ids."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from explorer import checks
from explorer.core.checked_model import Model, require_model
from explorer.studies.given import Text, nothing_readable, one_or_more, only_one
from explorer.studies.layouts import GivenText
from explorer.text import chat
from explorer.text.transcript import awaits_reply, transcript
from explorer.words import counted, listed, numbered

_SHORT_ANSWER = "Question: {}\nAnswer:"
_MOST_NAMED = 3  # skipped rows, in a summary


@dataclass(frozen=True, eq=False)
class Tokenized:
    name: str
    ids: list[int]
    is_cut: bool
    given: GivenText
    text: Any = field(repr=False)  # all of it; a chat's is in the template
    replies: np.ndarray | None = None  # of a chat: the indices of their tokens
    system: int = 0  # the tokens up to the end of a chat's system prompt
    awaits_reply: bool = False

    def scored(self, first: int) -> np.ndarray:
        """The indices, from `first` on, of the tokens whose predictions count."""
        indices = np.arange(len(self.ids)) if self.replies is None else self.replies
        return indices[indices >= first]


class Corpus(list[Tokenized]):
    """The texts that can be studied. `skipped_rows` gives the reason for each other, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped_rows: dict[str, str] = {}

    def without(self, faults: dict[str, str]) -> "Corpus":
        """Return a corpus in which the texts of these names are skipped too."""
        rest = Corpus()
        rest.extend(text for text in self if text.name not in faults)
        rest.skipped_rows = self.skipped_rows | faults
        return rest

    @property
    def note(self) -> str:
        """What a summary must say of the rows and keys that were not used."""
        sentences = []
        if reasons := list(self.skipped_rows.values()):
            sentences.append(f"{counted(len(reasons), 'row')} had to be left out:")
            sentences += [f"{reason.rstrip('.')}." for reason in reasons[:_MOST_NAMED]]
        if len(reasons) > _MOST_NAMED:
            sentences.append("The result's skipped_rows names them all.")
        if keys := list(dict.fromkeys(key for text in self for key in text.given.unused)):
            sentences.append(f"These keys of the rows are not used: {listed(keys, 12)}.")
        return " ".join(sentences)


def tokens_of(
    model: Model, text: Text, max_tokens: int | None, least: int = 2
) -> tuple[list[int], str]:
    """Return the token ids of a study that takes one text, and what must be said of them."""
    corpus = tokenized(model, [only_one(one_or_more(text))], max_tokens, least)
    return corpus[0].ids, corpus.note


def tokens_for_dense(model: Model, text: Text, max_tokens: int | None) -> tuple[list[int], str]:
    """Like `tokens_of`, but only those on which Dense is a yardstick."""
    corpus, cut = for_dense(model, [only_one(one_or_more(text))], max_tokens)
    return corpus[0].ids, " ".join(filter(None, [cut, corpus.note]))


def for_dense(
    model: Model, texts: Iterable[GivenText], max_tokens: int | None
) -> tuple[Corpus, str]:
    """Return the texts within the model's trained length, and a sentence if any was cut to it."""
    trained = require_model(model).trained_length
    if max_tokens is not None:
        checks.whole("max_tokens", max_tokens, 2)
    if trained is None or (max_tokens and max_tokens <= trained):
        return tokenized(model, texts, max_tokens), ""
    found = tokenized(model, texts, trained)
    cut = (
        f"Only the first {trained:,} tokens are measured: past the model's trained length, Dense "
        "itself fails."
    )
    return found, cut * any(each.is_cut for each in found)


def tokenized(
    model: Model,
    texts: Iterable[GivenText],
    max_tokens: int | None,
    least: int = 2,
    template_options: Mapping[str, Any] | None = None,
) -> Corpus:
    """Return the first `max_tokens` of each text, under names that differ."""
    if max_tokens is not None:
        checks.whole("max_tokens", max_tokens, least)
    require_model(model)
    corpus, names = Corpus(), set[str]()
    for given in texts:
        name = next(x for x in numbered(given.name) if x not in names)
        names.add(name)
        if given.fault:
            corpus.skipped_rows[name] = given.fault
        elif given.messages or (given.question and not given.text):
            try:
                corpus.append(_chat(model, given, name, max_tokens, template_options or {}))
            except ValueError as error:
                corpus.skipped_rows[name] = str(error)
        elif len((text := _prose(model, given, name, max_tokens)).ids) < least:
            lack = f"it has {counted(len(text.ids), 'token')}, and this needs {least}"
            corpus.skipped_rows[name] = f"{given.name} is too short: {lack}"
        else:
            corpus.append(text)
    if corpus:
        return corpus
    if corpus.skipped_rows:
        raise nothing_readable(list(corpus.skipped_rows.values()))
    raise ValueError("texts holds no text")


def _prose(model: Model, given: GivenText, name: str, most: int | None) -> Tokenized:
    ids = model.vocabulary.ids(given.text, given.name, most and most + 1)
    kept = ids[:most]
    return Tokenized(name, kept, len(kept) < len(ids), given, given.text)


def _chat(
    model: Model, given: GivenText, name: str, most: int | None, options: Mapping[str, Any]
) -> Tokenized:
    """A question that has no text is a chat's first turn."""
    messages = given.messages or ({"role": "user", "content": given.question},)
    if is_templated := chat.has_template(model.tokenizer):
        try:
            text, spans, system = transcript(model.tokenizer, messages, **options)
        except ValueError as error:
            raise ValueError(f"{given.name}: {error}") from None
    elif given.messages:
        raise ValueError(
            f"{given.name} is a chat, but {model.name} has no chat template. Take a model that "
            "has one, such as its Instruct version"
        )
    else:
        text, spans, system = _SHORT_ANSWER.format(given.question), [], 0
    ids, pieces = model.vocabulary.encode(text, starts_stream=not is_templated)
    ends = np.cumsum([len(piece) for piece in pieces])

    def token_at(character: int) -> int:
        """The first of those that spell it: one that holds only a part of it has no piece."""
        last = int(np.searchsorted(ends, character, "right"))
        return int(np.searchsorted(ends, ends[last - 1])) + 1 if last else 0

    kept = ids[:most]
    in_replies = (range(token_at(a), int(np.searchsorted(ends, b)) + 1) for a, b in spans)
    replies = np.array([at for span in in_replies for at in span if 0 < at < len(kept)], int)
    is_cut = len(kept) < len(ids)
    pinned = min(len(kept), token_at(system - 1) + 1) if system else 0
    awaits = awaits_reply(messages) and not is_cut
    return Tokenized(name, kept, is_cut, given, text, replies, pinned, awaits)
