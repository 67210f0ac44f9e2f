"""What every candidate is put through: for each text, a reading, a quiz and any questions."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np

from explorer.core.checked_model import Model
from explorer.studies import copies, facts
from explorer.studies.choosing.questions import Asked, Prompter, Question, asked_in
from explorer.studies.choosing.task import Task, scoring
from explorer.studies.replies import Asking, Limits
from explorer.studies.texts import Corpus, Tokenized

_SCORED = 128  # tokens at the end of a text
# Dense's predictions for all of a chat's replies, or of a context's, are held at once.
_SCORED_OF_CHAT = 2048
_SCORED_OF_CONTEXT = 4096
_LONG_REPLY = 512  # tokens, where a prompt comes alone


@dataclass(frozen=True, eq=False)
class Case:
    """A text with its near-copies and all their questions: one unit of evidence."""

    document: Tokenized
    reading: Task  # of the text itself
    dense_replies: list[Task]  # to questions. If there are any, they are scored in its place
    quiz: Task | None
    probes: list[facts.Probe]
    questions: list[Question]

    @property
    def answered(self) -> list[Question]:
        return [question for question in self.questions if question.given.answers]

    def tasks(self, measure: str) -> list[Task]:
        if measure == "recall":
            return [self.quiz] if self.quiz else []
        if measure == "answers":
            return [question.task for question in self.answered]
        return self.dense_replies or [self.reading]

    @property
    def all_tasks(self) -> list[Task]:
        return [*self.tasks("divergence"), *self.tasks("recall"), *self.tasks("answers")]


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
        self, model: Model, given: Corpus, new_tokens: int | None, asking: Asking, cut: str | None
    ) -> None:
        self._model = model
        self._new_tokens = new_tokens
        self._asking = asking
        self._cut = cut
        self._prompter = Prompter(model, asking)
        unscored = [x.name for x in given if not x.awaits_reply and not len(x.scored(2))]
        usable = given.without({x: f"{x} has no reply within max_tokens" for x in unscored})
        self.skipped_rows = usable.skipped_rows
        if not usable:
            raise ValueError(
                "no token can be scored: of a chat only the replies are, and the model's template "
                "shows none that begins within max_tokens"
            )
        _check_cut(cut, usable)
        groups = copies.grouped(model, usable)
        self.notes = list(copies.notes(usable, [same[0] for same in groups]))
        cases = [self._case(same, number) for number, same in enumerate(groups)]
        if len(groups) < len(usable) and any(len(case.questions) > 1 for case in cases):
            self.notes.insert(1, "All their questions are still asked.")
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
        own = (task for x in self.cases for task in (*x.tasks("divergence"), *x.tasks("answers")))
        return max(task.request for task in own)

    def tasks(self) -> Iterator[Task]:
        return (task for case in self.cases for task in case.all_tasks)

    def _case(self, same: list[Tokenized], number: int) -> Case:
        model = self._model
        document = same[0]
        reading = reading_of(document, self._new_tokens)
        if document.awaits_reply:
            earlier = Task(document.ids, len(document.ids)) if self._new_tokens else reading
            reading = earlier.scoring_dense_reply(self._long_reply(document, self._new_tokens))

        questions, imitated = self._questions(same)
        share = ceil(_SCORED_OF_CONTEXT / (len(imitated) or 1))
        dense_replies = [
            task.scoring_dense_reply(task.reply.at_most(share).at_most(self._new_tokens))
            for task in imitated
        ]

        quiz = None
        probes: list[facts.Probe] = []
        if model.tokenizer and (found := facts.quiz(model.vocabulary, document.ids, number)):
            trial, probes = found
            asked_for = np.array(sorted(token for probe in probes for token in probe.tokens))
            prompt = trial.prompt if dense_replies else min(trial.prompt, reading.prompt)
            quiz = Task(trial.ids, prompt, asked_for)
        return Case(document, reading, dense_replies, quiz, probes, questions)

    def _questions(self, same: list[Tokenized]) -> tuple[list[Question], list[Task]]:
        """Return the distinct questions, and the tasks of those whose Dense reply is scored.

        Only a row of one question with answers, cut after that question, is scored on its text.
        """
        questions = []
        imitated = []
        by_context: dict[str, list[Asked]] = {}
        for asked in self._distinct(same):
            document = asked.document
            if document.awaits_reply:
                task = Task(document.ids, len(document.ids), reply=self._long_reply(document))
                questions.append(Question(asked.name, asked.given, task))
            elif self._cut == "context" or (document.given.questions and not self._cut):
                by_context.setdefault(document.given.context, []).append(asked)
            else:
                questions.append(self._prompter.cut_after(asked))
                if document.given.questions or not asked.given.answers:
                    imitated.append(questions[-1].task)
        for sharing in by_context.values():
            shared = self._prompter.cut_before(sharing)
            questions += shared
            imitated += [question.task for question in shared]
        return questions, imitated

    def _distinct(self, same: list[Tokenized]) -> list[Asked]:
        found: dict[object, Asked] = {}
        for document in same:
            every = asked_in(document)
            words = " ".join(copies.words_of(self._model, document)) if every else ""
            for asked in every:
                found.setdefault((asked.given.question, asked.given.answers, words), asked)
        return list(found.values())

    def _long_reply(self, document: Tokenized, most: int | None = None) -> Limits:
        """Return the limits of the reply to a prompt that comes alone."""
        limits = self._asking.limits(_LONG_REPLY).at_most(most)
        trained = self._model.trained_length
        return limits.at_most(trained and max(1, trained - len(document.ids)))


def _check_cut(cut: str | None, documents: Corpus) -> None:
    asking = [document for document in documents if document.awaits_reply or asked_in(document)]
    if cut and not asking:
        raise ValueError("cut applies only to rows with a question")
    for document in asking if cut == "context" else ():
        if not document.given.context:
            raise ValueError(
                f'cut="context" needs rows with a "context" and a "question" of their own, but '
                f"{document.name} is all one prompt"
            )
