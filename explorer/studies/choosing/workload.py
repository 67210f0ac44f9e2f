"""What every candidate is put through: for each text, a reading, a quiz and any questions."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from explorer.core.checked_model import Model
from explorer.studies import copies, facts
from explorer.studies.longbench.prompting import fitted_prompt, longest_prompt
from explorer.studies.replies import Asking, Limits
from explorer.studies.texts import LONGEST_TOKEN, Corpus, Tokenized
from explorer.text import transcript

_SCORED = 128  # tokens at the end of a text
_SCORED_OF_CHAT = 2048  # tokens of its replies; Dense's predictions of all are held at once
_LONG_REPLY = 512  # tokens, where a prompt comes alone
_SHORT_REPLY = 32  # or twice the longest answer's
_BENCHMARK_REPLY = 128  # as RULER and LongBench v2 allow
_NO_REPLY = Limits(0)
_REQUESTS = {
    "words": "Question: {}\nShort answer:",
    "letter": 'Question: {}\n\nReply in the form "The correct answer is (X)", with X a letter.',
}


@dataclass(frozen=True, eq=False)
class Task:
    ids: list[int]
    prompt: int  # how many of them are the prompt, for a policy that cuts or pins one
    scored: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # indices of tokens
    reply: Limits = _NO_REPLY  # of what is then written

    @property
    def length(self) -> int:
        return len(self.ids) + self.reply.tokens

    def followed_by(self, reply: list[int]) -> "Task":
        """With that reply to be scored too."""
        added = len(self.ids) + np.arange(len(reply))
        return scoring(self.ids + reply, np.concatenate([self.scored, added]))

    @property
    def request(self) -> int:
        """The tokens before the last reply, all of which a server would be sent as a prompt."""
        if self.reply.tokens:
            return len(self.ids)
        return int(self.scored[np.diff(self.scored, prepend=-1) > 1][-1]) - 1


def scoring(ids: list[int], scored: np.ndarray) -> Task:
    # The token that follows a prompt is predicted before any cut, so it is never scored.
    return Task(ids, int(scored[0]) - 1, scored)


@dataclass(frozen=True, eq=False)
class Case:
    """A text with its near-copies: one unit of evidence."""

    document: Tokenized
    reading: Task  # if it has a reply, Dense writes that, and all are scored on it
    quiz: Task | None
    probes: list[facts.Probe]
    questions: list[tuple[Tokenized, Task]]
    shortened: int  # questions whose text was cut

    def tasks(self, measure: str) -> list[Task]:
        if measure == "recall":
            return [self.quiz] if self.quiz else []
        return [task for _, task in self.questions] if measure == "answers" else [self.reading]

    @property
    def all_tasks(self) -> list[Task]:
        return [self.reading, *self.tasks("recall"), *self.tasks("answers")]


def reading_of(document: Tokenized, new_tokens: int | None = None) -> Task:
    """A chat that has no reply is all prompt."""
    ids = document.ids
    if document.replies is None:
        count = min(new_tokens or _SCORED, len(ids) // 2)
        return scoring(ids, np.arange(len(ids) - count, len(ids)))
    scored = document.scored(2)[-(new_tokens or _SCORED_OF_CHAT) :]
    return scoring(ids, scored) if len(scored) else Task(ids, len(ids))


class Workload:
    """`cases` are shuffled, always in the same way, since a log may be sorted by topic."""

    def __init__(
        self,
        model: Model,
        given: Corpus,
        new_tokens: int | None,
        asking: Asking,
    ) -> None:
        self._model, self._asking = model, asking
        unscored = [x.name for x in given if not x.awaits_reply and not len(x.scored(2))]
        usable = given.without({x: f"{x} has no reply within max_tokens" for x in unscored})
        self.skipped_rows = usable.skipped_rows
        if not usable:
            raise ValueError(
                "no token can be scored: of a chat only the replies are, and the model's template "
                "shows none that begins within max_tokens"
            )
        groups = copies.grouped(model, usable)
        self.notes = list(copies.notes(usable, [same[0] for same in groups]))
        cases = [self._case(same, at, new_tokens) for at, same in enumerate(groups)]
        self.cases = [cases[at] for at in np.random.default_rng(0).permutation(len(cases))]
        if asking.reply_tokens and not any(x.reply.tokens for x in self.tasks()):
            raise ValueError(
                "reply_tokens applies only where a reply is written: to rows with a question, and "
                "to chats that end with a prompt"
            )

    @property
    def measures(self) -> list[str]:
        names = ("divergence", "perplexity", "recall", "answers")
        return [name for name in names if any(case.tasks(name) for case in self.cases)]

    @property
    def system(self) -> int:
        """The tokens of the longest system prompt."""
        return max(case.document.system for case in self.cases)

    @property
    def longest_request(self) -> int:
        own = (task for x in self.cases for task in (x.reading, *x.tasks("answers")))
        return max(task.request for task in own)

    def tasks(self) -> Iterator[Task]:
        return (task for case in self.cases for task in case.all_tasks)

    def _case(self, same: list[Tokenized], number: int, new_tokens: int | None) -> Case:
        model, document = self._model, same[0]
        reading, quiz, probes = reading_of(document, new_tokens), None, list[facts.Probe]()
        if document.awaits_reply:
            unanswered = self._awaiting(document, new_tokens)
            reading = unanswered if new_tokens else replace(reading, reply=unanswered.reply)
        if model.tokenizer and (found := facts.quiz(model.vocabulary, document.ids, number)):
            trial, probes = found
            asked_for = np.array(sorted(token for probe in probes for token in probe.tokens))
            quiz = Task(trial.ids, min(trial.prompt, reading.prompt), asked_for)
        distinct = {
            (x.given.question, x.given.answers, *copies.words_of(model, x)): x
            for x in reversed(same)
            if x.given.answers
        }
        asked = [(x, *self._question(x)) for x in same if x in distinct.values()]
        shortened = sum(is_cut for _, _, is_cut in asked)
        return Case(document, reading, quiz, probes, [each[:2] for each in asked], shortened)

    def _awaiting(self, document: Tokenized, most: int | None = None) -> Task:
        limits, ids = self._asking.limits(_LONG_REPLY), document.ids
        room = min(max(1, (self._model.trained_length or np.inf) - len(ids)), most or np.inf)
        return Task(ids, len(ids), reply=Limits(int(room)) if limits.tokens > room else limits)

    def _question(self, document: Tokenized) -> tuple[Task, bool]:
        """Return a task whose prompt ends with the question, and whether its text was cut."""
        if document.awaits_reply:
            return self._awaiting(document), False
        model, given, options = self._model, document.given, self._asking.template_options
        text, limits, longest = self._text_and_limits(document)
        request = _REQUESTS[given.marking].format(given.question) if given.question else ""
        if request and given.reply_start:  # the benchmark has worded its own request
            request = given.question
        is_templated = transcript.is_templated(model.tokenizer, text)
        if is_templated and request:
            text = transcript.with_question(model.tokenizer, text, request, **options)
        elif request:
            text += f"\n\n{request}"
        start = model.vocabulary.encode(given.reply_start, starts_stream=False)[0]
        room = limits.tokens + len(start)
        most = longest_prompt(model, room, not is_templated, options)
        most = min(filter(None, (most, longest)), default=None)
        ids, tokens_cut = fitted_prompt(model, text, room, not is_templated, most, options)
        return Task(ids + start, len(ids + start), reply=limits), document.is_cut or tokens_cut > 0

    def _text_and_limits(self, document: Tokenized) -> tuple[str, Limits, int | None]:
        """Also the length past which a prompt loses its middle, if not the model's own."""
        model, text, count = self._model, document.text, len(document.ids)
        end, encode = LONGEST_TOKEN * (count + 1), model.vocabulary.encode
        if document.given.marking == "words":
            size = max(len(encode(each, starts_stream=False)[0]) for each in document.given.answers)
            if document.is_cut:
                text = "".join(encode(text[:end], starts_stream=True)[1][:count])
            return text, self._asking.limits(max(_SHORT_REPLY, 2 * size), ends_with_line=True), None
        # Both ends of a benchmark's text may hold the request.
        limits = self._asking.limits(_BENCHMARK_REPLY)
        return text[:end] + text[end:][-end:], limits, count if document.is_cut else None
