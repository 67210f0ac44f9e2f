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
from explorer.text.thoughts import set_apart
from explorer.text.transcript import Messages, Template, Transcript, awaits_reply
from explorer.words import counted, listed, numbered

LONGEST_TOKEN = 16  # characters, on average over any stretch of a text
_MOST_NAMED = 3  # skipped rows, in a summary


@dataclass(frozen=True, eq=False)
class Tokenized:
    name: str
    ids: list[int]
    is_cut: bool
    given: GivenText
    text: Any = field(repr=False)  # all of it; a chat's is in the template, and may stop early
    replies: np.ndarray | None = None  # of a chat: the indices of their tokens
    system: int = 0  # the tokens up to the end of a chat's system prompt and tools
    awaits_reply: bool = False
    # What was read of a chat's system prompt and of its turns, without the template's own text.
    said: tuple[str, str] | None = field(default=None, repr=False)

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
    template = Template(require_model(model).tokenizer, template_options or {})
    corpus = Corpus()
    names: set[str] = set()
    for given in texts:
        name = next(x for x in numbered(given.name) if x not in names)
        names.add(name)
        if given.fault:
            corpus.skipped_rows[name] = given.fault
        elif given.messages or (given.question and not given.text):
            try:
                corpus.append(_chat(model, given, name, max_tokens, template))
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
    model: Model, given: GivenText, name: str, most: int | None, template: Template
) -> Tokenized:
    """A question that has no text is a chat's first turn."""
    all_messages = given.messages or ({"role": "user", "content": given.question},)
    messages = _first_turns(all_messages, most)
    is_templated = chat.has_template(model.tokenizer)
    if given.messages and not is_templated:
        raise ValueError(
            f"{given.name} is a chat, but {model.name} has no chat template. Take a model that "
            "has one, such as its Instruct version"
        )
    try:
        if is_templated:
            text, spans, opening = template.transcript(messages, given.tools)
        else:
            text, spans, opening = _plain_question(given.question)
        text += given.reply_start
        ids, pieces = model.vocabulary.encode(text, starts_stream=not is_templated)
    except ValueError as error:
        raise ValueError(f"{given.name}: {error}") from None

    kept = ids[:most]
    ends = np.cumsum([len(piece) for piece in pieces])
    read = text[: ends[len(kept) - 1]]
    in_reply = np.zeros(len(kept), bool)
    for role, start, end in spans:
        if role == "assistant":
            in_reply[max(1, _first_token(ends, start)) : np.searchsorted(ends, end) + 1] = True
    system_words = " ".join(read[start:end] for role, start, end in spans if role == "system")
    turn_words = " ".join(read[start:end] for role, start, end in spans if role != "system")
    is_cut = len(kept) < len(ids) or len(messages) < len(all_messages)
    return Tokenized(
        name,
        kept,
        is_cut,
        given,
        text,
        replies=np.flatnonzero(in_reply),
        system=min(len(kept), _first_token(ends, opening - 1) + 1) if opening else 0,
        awaits_reply=awaits_reply(messages) and not is_cut,
        said=(system_words, turn_words),
    )


def _first_turns(messages: Messages, tokens: int | None) -> Messages:
    """Return the messages up to a reply by which there are surely so many tokens, and a few more.

    Templates treat the last reply and the user's last turn apart, so these must lie past the cut.
    """
    if tokens is None:
        return messages
    left = tokens
    for count, message in enumerate(messages, 1):
        # A template adds a token at least, and may drop thoughts.
        left -= 1 + len(set_apart(message["content"]).answer) // LONGEST_TOKEN
        if left < 0 and message["role"] == "assistant":
            return messages[: _next_turn(messages, count) + 1]
    return messages


def _next_turn(messages: Messages, start: int) -> int:
    """Return the index of the user's next message, or else of the next reply, or else the end."""
    later = range(start, len(messages))
    turns = (at for role in ("user", "assistant") for at in later if messages[at]["role"] == role)
    return next(turns, len(messages))


def _plain_question(question: str) -> Transcript:
    """Return the prompt for a model that has no chat template."""
    before = "Question: "
    span = "user", len(before), len(before + question)
    return Transcript(f"{before}{question}\nAnswer:", [span], opening=0)


def _first_token(ends: np.ndarray, character: int) -> int:
    """Return the first of the tokens that spell a character, given where each token's piece ends.

    A token that holds only a part of a character has an empty piece.
    """
    last = int(np.searchsorted(ends, character, "right"))
    return int(np.searchsorted(ends, ends[last - 1])) + 1 if last else 0
