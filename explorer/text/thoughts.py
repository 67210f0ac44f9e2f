"""Sets a reasoning model's thinking apart from its answer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from explorer.text import chat

# How a thought begins, and what comes just before the answer.
_MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>", "<channel|>"),  # Gemma 4
    ("<|channel|>", "<|channel|>final<|message|>"),  # gpt-oss
)
TAGS = [tag for pair in _MARKS[:3] for tag in pair]  # those that may stand in a message's words
_BARE_FINAL = "assistantfinal"  # gpt-oss's, where special tokens have been dropped


class Reply(NamedTuple):
    answer: str
    has_thought: bool = False
    is_cut_off: bool = False  # in its thought, so that there is no answer


def set_apart(reply: str, prompt: str = "") -> Reply:
    """`reply` has its special tokens. Some templates open the thought in the `prompt`."""
    for opening, closing in _MARKS:
        if closing in reply:
            return Reply(reply.rpartition(closing)[2].lstrip(), True)
        if reply.lstrip().startswith(opening) or prompt.rstrip().endswith(opening):
            return Reply("", True, True)
    if reply.startswith("analysis") and _BARE_FINAL in reply:
        return Reply(reply.rpartition(_BARE_FINAL)[2].lstrip(), True)
    return Reply(reply)


def closing_awaited(prompt: str) -> str:
    """Return the tag that ends the thought which a prompt has just begun, or ""."""
    return next((closing for opening, closing in _MARKS if prompt.rstrip().endswith(opening)), "")


def end_of_last(text: str) -> int:
    """Return the place where the last thought in a text ends, or 0 if none does."""
    ends = (text.rindex(closing) + len(closing) for _, closing in _MARKS if closing in text)
    return max(ends, default=0)


def of_tokens(tokenizer: Any, reply: list[int], prompt: list[int]) -> Reply:
    """The answer has no special tokens."""
    found = set_apart(tokenizer.decode(reply), tokenizer.decode(prompt[-8:]))
    if not found.has_thought:
        return Reply(tokenizer.decode(reply, skip_special_tokens=True))
    ids = tokenizer(found.answer, add_special_tokens=False)["input_ids"]
    return found._replace(answer=tokenizer.decode(ids, skip_special_tokens=True))


def may_think(tokenizer: Any, options: Mapping[str, Any]) -> bool:
    """Whether the model's template knows of thoughts, and does not close one before it begins."""
    if not chat.has_template(tokenizer):
        return False
    template, start = tokenizer.get_chat_template(), chat.turn(tokenizer, "Hello", **options).text
    return any(x in template and not start.rstrip().endswith(end) for x, end in _MARKS)
