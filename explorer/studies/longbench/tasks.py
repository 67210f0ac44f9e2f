"""The tasks, with this project's own prompts. Scores depend on the prompts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from explorer.studies.longbench import metrics


@dataclass(frozen=True)
class Task:
    metric: Callable[[str, str, metrics.Classes], float]
    new_tokens: int
    prompt: str
    first_line_only: bool = False
    chat: bool = True
    stops_at_line_break: bool = False

    def score(self, row: dict[str, Any]) -> float:
        """A prediction row's score against its best reference."""
        text = row["pred"].lstrip("\n").split("\n")[0] if self.first_line_only else row["pred"]
        return max(self.metric(text, answer, row.get("all_classes")) for answer in row["answers"])


def _question(source: str, new_tokens: int) -> Task:
    prompt = (
        f"Read {source}, then reply to the question in as few words as you can.\n\n"
        "{context}\n\nQuestion: {input}\nShort answer:"
    )
    return Task(metrics.word_f1, new_tokens, prompt)


def _summary(source: str, request: str) -> Task:
    return Task(metrics.rouge_l, 512, f"Here is {source}.\n\n{{context}}\n\n{request}\nReply:")


def _examples(metric: Callable[..., float], new_tokens: int, request: str) -> Task:
    prompt = f"{request}, in the manner of these examples.\n\n{{context}}\n{{input}}"
    return Task(metric, new_tokens, prompt, first_line_only=True, chat=False)


_CODE = Task(metrics.code_similarity, 64, "{context}{input}", chat=False)

TASKS = {
    "narrativeqa": _question("this story", 128),
    "qasper": _question("this research paper", 128),
    "multifieldqa_en": _question("this document", 64),
    "hotpotqa": _question("these passages", 32),
    "2wikimqa": _question("these passages", 32),
    "musique": _question("these passages", 32),
    "gov_report": _summary("a government report", "Sum it up in about a page."),
    "qmsum": _summary("the record of a meeting", "Reply in a few sentences: {input}"),
    "multi_news": _summary("a set of news articles", "Sum them all up in about a page."),
    "triviaqa": _examples(metrics.word_f1, 32, "Answer the last question"),
    "samsum": replace(
        _examples(metrics.rouge_l, 128, "Sum up the last conversation"), stops_at_line_break=True
    ),
    "trec": _examples(metrics.classification, 64, "Name the type of the last question"),
    "passage_count": Task(
        metrics.same_number,
        32,
        "Some of these paragraphs are repeats.\n\n{context}\n\n"
        "How many different paragraphs are there? Give the number alone.\nNumber:",
    ),
    "passage_retrieval_en": Task(
        metrics.same_number,
        32,
        "{context}\n\nThis is a summary of one of the numbered paragraphs above:\n{input}\n\n"
        "Which one? Reply with the word Paragraph and its number.\nReply:",
    ),
    "lcc": _CODE,
    "repobench-p": _CODE,
}


def is_task(name: str) -> bool:
    return name.removesuffix("_e") in TASKS


def task_of(name: str) -> Task:
    """LongBench-E has the same tasks, with other rows and names that end in "_e"."""
    return TASKS[name.removesuffix("_e")]
