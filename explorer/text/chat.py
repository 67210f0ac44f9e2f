"""The text that a chat template adds for one more turn, so that a chat can share one cache."""

from typing import Any, NamedTuple

from jinja2 import TemplateError

_REPLY, _MESSAGE, _SYSTEM = (f"\ufffc{name}\ufffc" for name in ("reply", "message", "system"))


class ChatTurn(NamedTuple):
    text: str
    start: int  # of the speaker's own words in it
    end: int


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def turn(tokenizer: Any, message: str, first: bool = True, system: str = "") -> ChatTurn:
    """The text up to the next reply: from the chat's start, or from the last reply's `closing`.

    The whole chat is not rendered again, because a cache cannot take back what it has read.
    """
    text, marked = (_added(tokenizer, said, first, system) for said in (message, _MESSAGE))
    before, _, after = marked.partition(_MESSAGE)
    return ChatTurn(text, len(before), len(text) - len(after))


def opening(tokenizer: Any, system: str) -> ChatTurn:
    """The text before the user's first turn: the system prompt, or any of the template's own."""
    first, later = (turn(tokenizer, _MESSAGE, is_first, system) for is_first in (True, False))
    text = first.text[: first.start].removesuffix(later.text[: later.start].lstrip())
    if not system:
        return ChatTurn(text, 0, 0)
    before, mark, after = _render(tokenizer, _MESSAGE, system=_SYSTEM).partition(_SYSTEM)
    if not mark:
        raise ValueError("this model's chat template leaves out a system prompt")
    return ChatTurn(text, len(before), len(first.text) - len(after))


def _added(tokenizer: Any, message: str, first: bool, system: str) -> str:
    if first:
        return _render(tokenizer, message, system=system)
    return _after_reply(tokenizer, message).removeprefix(closing(tokenizer))


def closing(tokenizer: Any) -> str:
    """The special token with which the template ends a reply; the model may stop with another."""
    after = _after_reply(tokenizer, _MESSAGE)
    tokens = [each for each in tokenizer.get_added_vocab() if after.lstrip().startswith(each)]
    return "".join(after.partition(max(tokens, key=len))[:2]) if tokens else ""


def _after_reply(tokenizer: Any, message: str) -> str:
    return _render(tokenizer, "Hello", _REPLY, message).partition(_REPLY)[2]


def stop_tokens(hf_model: Any, tokenizer: Any) -> set[int]:
    listed = getattr(hf_model.generation_config, "eos_token_id", None)
    return {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}


def rendered(tokenizer: Any, messages: list[dict[str, str]], **options: Any) -> str:
    """A chat in the model's template, up to where its next reply begins."""
    try:
        options = {"tokenize": False, "add_generation_prompt": True, **options}
        return str(tokenizer.apply_chat_template(messages, **options))
    except TemplateError as error:
        raise ValueError(f"this model's chat template refuses the chat: {error}") from error


def _render(tokenizer: Any, *turns: str, system: str = "") -> str:
    messages = [
        {"role": "assistant" if number % 2 else "user", "content": content}
        for number, content in enumerate(turns)
    ]
    return rendered(tokenizer, [{"role": "system", "content": system}] * bool(system) + messages)
