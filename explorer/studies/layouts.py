"""What a row means: a text, a question, a chat, or a benchmark's task. It needs no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from explorer import reader

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_LETTERS = "ABCD"


@dataclass(frozen=True)
class GivenText:
    """One text. Its `text` is studied as it is, and is never taken for a path."""

    name: str
    text: Any = field(default="", repr=False)
    question: str = ""
    answers: tuple[str, ...] = ()
    marking: str = "words"  # or RULER's "found", or LongBench v2's "letter"
    reply_start: str = ""  # which RULER puts into the model's mouth
    messages: tuple[dict[str, Any], ...] = field(default=(), repr=False)  # in place of `text`
    unused: tuple[str, ...] = ()  # keys of its row
    fault: str = ""  # why its row cannot be read, in a sentence that names the row


class _Row:
    """Hands out a row's values, and knows which are left."""

    def __init__(self, name: str, row: Mapping[str, Any]) -> None:
        self.name = name
        self.left = {key: value for key, value in row.items() if not _is_blank(value)}

    def take(self, *keys: str) -> Any:
        return next((self.left.pop(key) for key in keys if key in self.left), None)

    def words(self, *keys: str) -> str:
        key = next((each for each in keys if each in self.left), "")
        if not isinstance(value := self.left.pop(key, ""), str):
            raise ValueError(f'{self.name} needs a string as its "{key}"')
        return value and reader.clean(value, self.name)

    def answers(self, *keys: str) -> tuple[str, ...]:
        given = self.take(*keys)
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        if not all(type(each) in (str, int, float) for each in listed):
            raise ValueError(f'{self.name} needs one string or a list of them as its "{keys[0]}"')
        return tuple(map(str, listed))


def from_row(name: str, given: Mapping[str, Any]) -> GivenText:
    """Return what a row means, or a text with a `fault`. Its keys are in small letters."""
    try:
        return _understood(name, given)
    except ValueError as error:
        return GivenText(name, fault=str(error))


def _understood(name: str, given: Mapping[str, Any]) -> GivenText:
    row = _Row(name, given)
    if messages := _messages(row):
        text = GivenText(name, messages=messages)
    elif "outputs" in row.left and "input" in row.left:
        start = row.words("answer_prefix")
        text = GivenText(name, row.words("input"), "", row.answers("outputs"), "found", start)
    else:
        text = _text(row, is_summary="input" in given and "input" not in row.left)
    return replace(text, unused=tuple(row.left))


def _text(row: _Row, is_summary: bool) -> GivenText:
    """LongBench's summaries have answers, and an empty question."""
    keys, text = list(row.left), row.words("text", "context")
    question = row.words("question", "query", "problem", "input")
    if not (text or question):
        raise ValueError(
            f'{row.name} needs a "text", a "question", "messages", "conversations" or an '
            f'"instruction"; it has {keys}'
        )
    answers = () if is_summary and not question else row.answers("answers", "answer", "target")
    if bool(question) != bool(answers):
        raise ValueError(f'{row.name} needs both a "question" and "answers"; it has {keys}')
    if "choice_a" not in row.left:
        return GivenText(row.name, text, question, answers)
    choices = [
        f"({x}) {row.take(f'choice_{x.lower()}')}"
        for x in _LETTERS
        if f"choice_{x.lower()}" in row.left
    ]
    letters = tuple(each.strip(" ()").upper() for each in answers)
    if len(letters) != 1 or letters[0] not in [each[1] for each in choices]:
        raise ValueError(f'{row.name} needs the letter of one of its choices as its "answer"')
    return GivenText(row.name, text, "\n".join([question, *choices]), letters, "letter")


def _messages(row: _Row) -> tuple[dict[str, Any], ...]:
    listed = row.take("messages", "conversations", "conversation")
    if listed is None and "instruction" in row.left:
        request = "\n\n".join(
            filter(None, [row.words("instruction"), row.words("input", "context")])
        )
        turns = {"user": request, "assistant": row.words("output", "response")}
        listed = [{"role": role, "content": said} for role, said in turns.items() if said]
    if listed is None:
        return ()
    if not isinstance(listed, list | tuple) or not all(isinstance(x, Mapping) for x in listed):
        raise ValueError(f"{row.name} needs a list of objects as its messages")
    messages = [_message(each, f"{row.name}, message {at}") for at, each in enumerate(listed, 1)]
    if messages[0]["role"] != "system" and (system := row.words("system")):
        messages.insert(0, {"role": "system", "content": system})
    return tuple(messages)


def _message(given: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Whatever else it holds, such as calls of tools, is for the template."""
    row = _Row(name, {str(key).lower(): value for key, value in given.items()})
    role, content = str(row.take("role", "from")), row.take("content", "value") or ""
    if role.lower() not in _ROLES:
        raise ValueError(f"{name} needs a role such as system, user or assistant, not {role!r}")
    parts = content if isinstance(content, list) else [content]
    parts = [each.get("text") if isinstance(each, Mapping) else each for each in parts]
    if not all(isinstance(each, str) for each in parts):
        raise ValueError(f"{name} holds something other than text, which cannot be read")
    return {**row.left, "role": _ROLES[role.lower()], "content": "\n".join(parts)}


def _is_blank(value: Any) -> bool:
    """pandas gives NaN for an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return (
        value is None
        or (isinstance(value, list | tuple) and not value)
        or (isinstance(value, float) and math.isnan(value))
    )
