"""Turns the questions of a text into prompts, and says where in each the cut falls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from explorer.core.checked_model import Model
from explorer.studies.choosing.task import Task
from explorer.studies.layouts import GivenText
from explorer.studies.longbench.prompting import (
    encoded,
    fitted_prompt,
    longest_prompt,
    without_middle,
)
from explorer.studies.replies import Asking, Limits
from explorer.studies.texts import LONGEST_TOKEN, Tokenized
from explorer.text import transcript
from explorer.text.vocabulary import common_start

_SHORT_REPLY = 32  # tokens, or twice the longest answer's
_BENCHMARK_REPLY = 128  # as RULER and LongBench v2 allow
_TURN_ROOM = 16  # tokens that a template may put around a further turn
_UNKNOWN_REQUEST = "\ufffc"
_REQUESTS = {
    "words": "Question: {}\nShort answer:",
    "letter": 'Question: {}\n\nReply in the form "The correct answer is (X)", with X a letter.',
}


class Asked(NamedTuple):
    """One question, with the text that it is about."""

    name: str
    document: Tokenized
    given: GivenText  # the question, its answers, and how they are marked


@dataclass(frozen=True, eq=False)
class Question:
    name: str
    given: GivenText
    task: Task
    is_shortened: bool = False  # its text was
    follows_cut: bool = False  # its context is cut before the question comes


def asked_in(document: Tokenized) -> list[Asked]:
    given = document.given
    if given.questions:
        numbered = enumerate(given.questions, 1)
        return [Asked(f"{document.name}, question {n}", document, each) for n, each in numbered]
    return [Asked(document.name, document, given)] if given.question or given.answers else []


class Prompter:
    def __init__(self, model: Model, asking: Asking) -> None:
        self._model = model
        self._asking = asking
        self._options = asking.template_options

    def cut_after(self, asked: Asked) -> Question:
        """Return a question that is the end of its prompt."""
        text, longest = self._text(asked.document, asked.document.text, asked.given)
        limits = self._limits(asked.given)
        as_chat = not transcript.is_templated(self._model.tokenizer, text)
        start = self._ids(asked.given.reply_start)
        room = limits.tokens + len(start)
        most = self._longest(room, as_chat, longest)
        prompt = self._with_request(text, _request(asked.given))
        ids, tokens_cut = fitted_prompt(self._model, prompt, room, as_chat, most, self._options)
        ids += start
        task = Task(ids, len(ids), reply=limits)
        return Question(asked.name, asked.given, task, asked.document.is_cut or tokens_cut > 0)

    def cut_before(self, questions: Sequence[Asked]) -> list[Question]:
        """Return questions about one context, whose tasks have that context as their prompt."""
        model = self._model
        document = questions[0].document
        context, longest = self._text(document, document.given.context, questions[0].given)
        as_chat = not transcript.is_templated(model.tokenizer, context)
        room = max(self._room_for(asked.given) for asked in questions)
        most = self._longest(room, as_chat, longest)
        context, tokens_cut = without_middle(model, context, most)

        # Each prompt is tokenized whole, as a server does it. They share what none of them changes.
        def ids_with(request: str, given: GivenText) -> list[int]:
            is_joined = given.context_length is not None
            prompt = context + request if is_joined else self._with_request(context, request)
            return encoded(model, prompt, as_chat, self._options) + self._ids(given.reply_start)

        prompts = [ids_with(_request_after_context(x.given), x.given) for x in questions]
        unasked = ids_with(_UNKNOWN_REQUEST, questions[0].given)
        shared = min(common_start(unasked, ids[:-1]) for ids in prompts)
        is_shortened = document.is_cut or tokens_cut > 0
        found = []
        for asked, ids in zip(questions, prompts, strict=True):
            task = Task(ids, shared, reply=self._limits(asked.given))
            found.append(Question(asked.name, asked.given, task, is_shortened, follows_cut=True))
        return found

    def _ids(self, text: str) -> list[int]:
        return self._model.vocabulary.encode(text, starts_stream=False)[0]

    def _text(self, document: Tokenized, text: str, asked: GivenText) -> tuple[str, int | None]:
        """Return what is read of a text, and the tokens past which it loses its middle, if any."""
        count = len(document.ids)
        end = LONGEST_TOKEN * (count + 1)
        if asked.marking != "words":  # both ends of a benchmark's text may hold the task
            return text[:end] + text[end:][-end:], count if document.is_cut else None
        if document.is_cut:
            pieces = self._model.vocabulary.encode(text[:end], starts_stream=True)[1]
            return "".join(pieces[:count]), None
        return text, None

    def _limits(self, given: GivenText) -> Limits:
        if given.marking != "words":
            return self._asking.limits(_BENCHMARK_REPLY)
        longest = max((len(self._ids(answer)) for answer in given.answers), default=0)
        return self._asking.limits(max(_SHORT_REPLY, 2 * longest), ends_with_line=True)

    def _room_for(self, given: GivenText) -> int:
        """Return the tokens that a question and its reply take after their context."""
        words = _request_after_context(given) + given.reply_start
        return _TURN_ROOM + len(self._ids(words)) + self._limits(given).tokens

    def _longest(self, room: int, as_chat: bool, longest: int | None) -> int | None:
        most = longest_prompt(self._model, room, as_chat, self._options)
        return min(filter(None, (most, longest)), default=None)

    def _with_request(self, text: str, request: str) -> str:
        tokenizer = self._model.tokenizer
        if not request:
            return text
        if transcript.is_templated(tokenizer, text):
            return transcript.with_question(tokenizer, text, request, **self._options)
        return f"{text}\n\n{request}"


def _request(given: GivenText) -> str:
    """A benchmark that begins the reply has worded its own request."""
    if given.reply_start or not given.question:
        return given.question
    return _REQUESTS[given.marking].format(given.question)


def _request_after_context(given: GivenText) -> str:
    if given.context_length is None:
        return _request(given)
    return str(given.text[given.context_length :])
