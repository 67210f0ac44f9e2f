"""What every candidate is put through, and how its outcomes become scores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from explorer.core.checked_model import Model
from explorer.studies import facts
from explorer.studies.longbench import metrics, prompting
from explorer.studies.texts import Tokenized, grouped
from explorer.studies.trials import Outcome, Trial

_QUESTION = "{text}\n\nQuestion: {question}\nShort answer:"
_REPLY_TOKENS = 32  # or twice the longest answer's


class Quiz(NamedTuple):
    document: Tokenized
    trial: Trial
    probes: list[facts.Probe]


@dataclass(frozen=True)
class Scores:
    """One policy's. Each list has an array for every document that the measure covers."""

    losses: list[np.ndarray]
    recall: list[np.ndarray]  # 1 or 0 for each depth
    answers: list[np.ndarray]  # an F1 score for each question
    replies: list[str]
    cache_bytes: int  # the most that was held, once any prompt had been cut


def prompt_length(tokens: int, new_tokens: int) -> int:
    """Return how many of a text's tokens are its prompt, if the last `new_tokens` are scored."""
    # The first token after a prompt is predicted before the cut, so it is not scored.
    return tokens - 1 - min(new_tokens, tokens // 2)


class Workload:
    def __init__(self, model: Model, documents: list[Tokenized], new_tokens: int) -> None:
        self._questions = grouped(document for document in documents if document.question)
        self.documents = documents = [same[0] for same in grouped(documents)]
        self.readings = [Trial(x.ids, prompt_length(len(x.ids), new_tokens)) for x in documents]
        self.quizzes = [
            Quiz(document, *quiz)
            for number, document in enumerate(documents)
            if model.tokenizer and (quiz := facts.quiz(model.vocabulary, document.ids, number))
        ]
        self.asked = [document for same in self._questions for document in same]
        questions = [_question(model, document) for document in self.asked]
        pairs = zip(self.asked, questions, strict=True)
        self.shortened = sum(document.is_cut or is_cut for document, (_, is_cut) in pairs)
        self.trials = [
            *self.readings,
            *(quiz.trial for quiz in self.quizzes),
            *(trial for trial, _ in questions),
        ]

    @property
    def measures(self) -> list[str]:
        covered = {"perplexity": self.readings, "recall": self.quizzes, "answers": self.asked}
        return [name for name, documents in covered.items() if documents]

    def scores(self, outcomes: list[Outcome], cuts_prompt: bool) -> Scores:
        pending = iter(outcomes)  # in the order of `trials`
        losses = [next(pending).losses[trial.prompt :] for trial in self.readings]
        quizzed = [(quiz.probes, next(pending)) for quiz in self.quizzes]
        recall = [np.array([x.succeeds(each) for x in probes], float) for probes, each in quizzed]
        replies = [outcome.reply for outcome in pending]
        marks = (
            max(metrics.word_f1(reply, answer, None) for answer in document.answers)
            for reply, document in zip(replies, self.asked, strict=True)
        )
        answers = [np.array([next(marks) for _ in same]) for same in self._questions]
        held = max(
            outcome.cache_bytes[trial.prompt - 1 if cuts_prompt else 0 :].max()
            for trial, outcome in zip(self.trials, outcomes, strict=True)
        )
        return Scores(losses, recall, answers, replies, int(held))


def _question(model: Model, document: Tokenized) -> tuple[Trial, bool]:
    """Return a trial whose prompt ends with the question, and whether its text had to be cut."""
    vocabulary = model.vocabulary
    longest = max(len(vocabulary.encode(x, starts_stream=False)[0]) for x in document.answers)
    most = max(_REPLY_TOKENS, 2 * longest)
    special = set(model.tokenizer.all_special_ids)
    text = vocabulary.decode([token for token in document.ids if token not in special])
    prompt = _QUESTION.format(text=text, question=document.question)
    ids, tokens_cut = prompting.fitted_prompt(model, prompt, most, as_chat=True)
    return Trial(ids, len(ids), most), tokens_cut > 0
