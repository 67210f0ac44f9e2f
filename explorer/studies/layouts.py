"""What a row means: a text, a question, a chat, or a benchmark's task. It needs no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from explorer.studies import messages
from explorer.studies.fields import Fields

# Where a policy that cuts its prompt may do so, by what the prompt ends with.
CUTS = {"question": "after the question", "context": "before the question"}
_LETTERS = "ABCD"
_CHAT_KEYS = {"messages", "conversations", "conversation", "contents"}
_QUESTION_KEYS = ("question", "query", "problem", "input")
_QUESTIONS_KEYS = ("questions", "multi_turns")  # the second is SCBench's
_ANSWER_KEYS = ("answers", "answer", "target")
_PASSAGE_KEYS = ("ctxs", "passages", "documents", "contexts")
# These hold ways to the answer, or other replies, which no model is shown.
_NOT_FOR_THE_MODEL = {"solution", "rationale", "explanation", "reasoning", "chosen", "rejected"}
_LONGEST_LABEL = 100  # characters of unused prose that never refuse a row
_WORKED_ANSWER = re.compile(r"(?:^|\s)#### *(\S[^\n]*?)\s*\Z")  # GSM8K's last line
_RULERS_QUESTIONS = "Answer the question based on the given documents."
_RULERS_TASKS = re.compile(r"niah_\w+|vt|cwe|fwe|qa_\d+")
_RULERS_WORDINGS = (
    "Make sure to memorize it. I will quiz you about the",
    "Memorize and track the chain(s) of variable assignment",
    "Below is a numbered list of words.",
    "Read the following coded text and track the frequency",
    _RULERS_QUESTIONS,
)


@dataclass(frozen=True)
class GivenText:
    """One text. Its `text` is studied as it is, and is never taken for a path."""

    name: str
    text: Any = field(default="", repr=False)
    question: str = ""
    answers: tuple[str, ...] = ()
    # RULER looks for "all" of the answers or for "any", and LongBench v2 for a "letter".
    marking: Literal["words", "all", "any", "letter"] = "words"
    reply_start: str = ""  # which a benchmark puts into the model's mouth
    context_length: int | None = None  # the characters of `text` before a question that ends it
    questions: tuple["GivenText", ...] = ()  # several about this text, in place of `question`
    messages: tuple[dict[str, Any], ...] = field(default=(), repr=False)  # in place of `text`
    tools: tuple[dict[str, Any], ...] = field(default=(), repr=False)  # of a chat
    unused: tuple[str, ...] = ()  # keys of its row
    fault: str = ""  # why its row cannot be read, in a sentence that names the row

    @property
    def context(self) -> str:
        """The text that comes before the question, or "" if the two cannot be told apart."""
        is_apart = self.question or self.questions or self.context_length
        return str(self.text[: self.context_length]) if is_apart else ""


def from_row(name: str, given: Mapping[str, Any]) -> GivenText:
    """Return what a row means, or a text with a `fault`."""
    row = Fields(name, given)
    try:
        prose = _prose_length(row.left)
        text = _understood(row)
        _refuse_unread_prose(row, prose, is_chat=bool(text.messages))
    except ValueError as error:
        return GivenText(name, fault=str(error))
    except RecursionError:
        return GivenText(name, fault=f"{name} is nested too deeply")
    return replace(text, unused=tuple(row.left))


def _understood(row: Fields) -> GivenText:
    has = row.left.keys()
    for key in _QUESTIONS_KEYS:
        if isinstance(row.left.get(key), list | str | Mapping):  # a number would only count them
            return _several_questions(row, key)
    if has & _CHAT_KEYS:
        return GivenText(row.name, messages=messages.messages_of(row), tools=messages.tools_of(row))
    if "instruction" in has:
        return _instruction(row)
    if has >= {"input", "outputs"}:
        return _ruler_task(row, row.words("input"), row.words("answer_prefix"))
    if has >= {"context", "answer_prefix", "answer"} and _is_rulers(row):
        return _kvpress_task(row)
    return _text(row)


def _instruction(row: Fields) -> GivenText:
    """Read Alpaca's layout."""
    request = "\n\n".join(filter(None, [row.words("instruction"), row.words("input", "context")]))
    turns = [{"role": "user", "content": request}]
    if reply := row.words("output", "response"):
        turns.append({"role": "assistant", "content": reply})
    return GivenText(row.name, messages=messages.with_system_prompt(row, turns))


def _is_rulers(row: Fields) -> bool:
    """Any question may have an `answer_prefix`. RULER's are known by their task or its wording."""
    if _RULERS_TASKS.fullmatch(str(row.left.get("task"))):
        return True
    context = str(row.left["context"])
    return "choice_a" not in row.left and any(each in context for each in _RULERS_WORDINGS)


def _kvpress_task(row: Fields) -> GivenText:
    """kvpress cuts RULER's prompt into three, and leaves the spaces at the end of each piece."""
    context, question = row.words("context"), row.words("question")
    prompt = context + question if context[-1].isspace() else f"{context}\n{question}"
    reply_start = row.words("answer_prefix")
    if not reply_start[0].isspace():
        reply_start = f" {reply_start}"
    return replace(_ruler_task(row, prompt.rstrip(), reply_start), context_length=len(context))


def _ruler_task(row: Fields, prompt: str, reply_start: str) -> GivenText:
    """The outputs of RULER's question answering are alternatives. Only kvpress names the task."""
    task = str(row.take("task") or "")
    asks_questions = task.startswith("qa") or _RULERS_QUESTIONS in prompt
    asks_questions = asks_questions or reply_start.strip() == "Answer:"
    answers = _answers(row, "outputs", "answer")
    return GivenText(row.name, prompt, "", answers, "any" if asks_questions else "all", reply_start)


def _text(row: Fields) -> GivenText:
    keys = list(row.left)
    # LongBench's summaries have answers, and an empty question.
    is_summary = "input" in row.keys and "input" not in row.left
    text = _passages(row) or row.words("text", "context")
    question = row.words(*_QUESTION_KEYS)
    if not (text or question) and _CHAT_KEYS.intersection(row.keys):
        raise ValueError(f"{row.name} is a chat with no turns")
    if not (text or question):
        raise ValueError(
            f'{row.name} needs a "text", a "question", "messages", "conversations" or an '
            f'"instruction"; it has {keys}'
        )
    if is_summary and not question:
        return GivenText(row.name, text)
    return _question(row, text, question)


def _question(row: Fields, text: str, question: str) -> GivenText:
    """Take what belongs to a question: its answers, its choices, and the start of its reply."""
    answers = _answers(row, *_ANSWER_KEYS)
    if answers and not question:
        raise ValueError(f'{row.name} has answers, but needs a "question" too; it has {row.keys}')
    asked = GivenText(row.name, text, question, answers)
    if "choice_a" in row.left:
        keys = {letter: f"choice_{letter.lower()}" for letter in _LETTERS}
        choices = {letter: row.take(key) for letter, key in keys.items() if key in row.left}
        return _multiple_choice(asked, choices)
    if question and row.left.keys() & {"choices", "options"}:
        return _listed_choices(asked, row.take("choices", "options"))
    reply_start = row.words("answer_prefix") if question else ""
    return replace(asked, answers=tuple(map(_result, answers)), reply_start=reply_start)


def _several_questions(row: Fields, key: str) -> GivenText:
    """Read a context with a list of questions: strings, or objects that may have answers."""
    # SCBench's variable tracking has its context under "input".
    text = _passages(row) or row.words("text", "context", "input")
    if not text:
        raise ValueError(f'{row.name} has "{key}", but needs a "context" too; it has {row.keys}')
    if others := row.left.keys() & {*_QUESTION_KEYS, *_QUESTIONS_KEYS, *_CHAT_KEYS} - {key}:
        raise ValueError(f'{row.name} has both "{key}" and "{min(others)}"; give only one')
    given = row.take(key)
    if not isinstance(given, list):
        raise ValueError(f'{row.name} needs a list as its "{key}", such as ["Who?", "When?"]')
    items = [each if isinstance(each, Mapping) else {"question": each} for each in given]
    if (answers := row.take(*_ANSWER_KEYS)) is not None:
        are_strings = not any(isinstance(each, Mapping) for each in given)
        if not (are_strings and isinstance(answers, list) and len(answers) == len(given)):
            raise ValueError(
                f'{row.name} has "answers" beside its "{key}". Give a list with one for each '
                "question, or put them into the questions' objects"
            )
        items = [{**item, "answers": own} for item, own in zip(items, answers, strict=True)]

    of_all = {"answer_prefix": row.words("answer_prefix")}
    questions = []
    for number, item in enumerate(items, 1):
        fields = Fields(f"{row.name}, question {number}", {**of_all, **item})
        if not (question := fields.words(*_QUESTION_KEYS)):
            raise ValueError(f'{fields.name} is empty, or needs its words under "question"')
        questions.append(_question(fields, text, question))
        for unused, value in fields.left.items():
            row.left.setdefault(f"{key}.{unused}", []).append(value)
    return GivenText(row.name, text, questions=tuple(questions))


def _passages(row: Fields) -> str:
    """Take a list of retrieved passages, each a string or an object with a text and any title."""
    keys = (key for key in ("context", *_PASSAGE_KEYS) if isinstance(row.left.get(key), list))
    texts = []
    for number, given in enumerate(row.take(*keys) or [], 1):
        fields = given if isinstance(given, Mapping) else {"text": given}
        passage = Fields(f"{row.name}, passage {number}", fields)
        title, text = passage.words("title"), passage.words("text", "content")
        if not text:
            raise ValueError(f'{passage.name} needs a "text"; it has {passage.keys}')
        texts.append(f"{title}\n{text}" if title else text)
    return "\n\n".join(texts)


def _listed_choices(asked: GivenText, choices: Any) -> GivenText:
    """The answer must be a choice's own words, as in SCBench. A number might count from 0 or 1."""
    listed = [str(each).strip() for each in choices] if isinstance(choices, list) else []
    by_letter = dict(zip(_LETTERS, listed, strict=False))
    right = tuple(letter for letter, words in by_letter.items() if words in asked.answers)
    is_clear = len(right) == 1 and not any(answer.isdigit() for answer in asked.answers)
    if not 1 < len(listed) <= len(_LETTERS) or (asked.answers and not is_clear):
        raise ValueError(
            f'{asked.name} needs its choices under "choice_A" to "choice_D", and a letter as its '
            '"answer"'
        )
    return _multiple_choice(replace(asked, answers=right), by_letter)


def _multiple_choice(asked: GivenText, choices: dict[str, Any]) -> GivenText:
    letters = tuple(each.strip(" ()").upper() for each in asked.answers)
    if letters and (len(letters) > 1 or letters[0] not in choices):
        raise ValueError(f'{asked.name} needs the letter of one of its choices as its "answer"')
    lines = [asked.question, *(f"({letter}) {choice}" for letter, choice in choices.items())]
    return replace(asked, question="\n".join(lines), answers=letters, marking="letter")


def _answers(row: Fields, *keys: str) -> tuple[str, ...]:
    """Take one answer or a list of them. SQuAD has its answers under "text"."""
    given = _inner_text(row.take(*keys))
    if given is None:
        return ()
    listed = [_inner_text(each) for each in given] if isinstance(given, list) else [given]
    if not all(type(each) in (str, int, float) and str(each).strip() for each in listed):
        raise ValueError(f'{row.name} needs one string or a list of them as its "{keys[0]}"')
    return tuple(str(each).strip() for each in listed)


def _inner_text(value: Any) -> Any:
    if not isinstance(value, Mapping) or "text" not in value:
        return value
    return Fields("", value).take("text")


def _result(answer: str) -> str:
    worked = _WORKED_ANSWER.search(answer)
    return worked[1] if worked else answer


def _refuse_unread_prose(row: Fields, prose: int, is_chat: bool) -> None:
    """Refuse a row if most of its text is left, since that text may be what fills the cache."""
    left = {key: _prose_length(value) for key, value in row.left.items()}
    unread = {key: left[key] for key in left if key.rpartition(".")[2] not in _NOT_FOR_THE_MODEL}
    read = prose - sum(left.values())
    if sum(unread.values()) > max(read, _LONGEST_LABEL):
        key = max(unread, key=unread.__getitem__)
        advice = 'Rename it to "context"'
        if is_chat:
            advice = "Move it into the words of a message"
        elif text_key := next((each for each in ("text", "context") if each in row.keys), ""):
            advice = f'Move it into "{text_key}"'
        raise ValueError(
            f'{row.name} has most of its text under "{key}", which is not understood. {advice}, '
            "or remove it"
        )


def _prose_length(value: Any) -> int:
    """Count the characters of a value's strings, except those of ids, addresses and the like."""
    if isinstance(value, str):
        return len(value) if " " in value or not value.isascii() else 0
    if isinstance(value, Mapping):
        value = list(value.values())
    return sum(map(_prose_length, value)) if isinstance(value, list) else 0
