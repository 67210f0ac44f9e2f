"""The text that a chat template adds for one more turn, so that a chat can share one cache."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

Message = Mapping[str, Any]  # with a "role" and a "content"
_REPLY, _MESSAGE, _SYSTEM = (f"\ufffc{name}\ufffc" for name in ("reply", "message", "system"))


class ChatTurn(NamedTuple):
    text: str
    start: int  # of the speaker's own words in it
    end: int


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def check_options(tokenizer: Any, options: Any) -> dict[str, Any]:
    """Refuse options of which the template knows nothing, since it would ignore them."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise ValueError(
            f'template options must be such as {{"enable_thinking": false}}, not {options!r}'
        )
    template = tokenizer.get_chat_template() if has_template(tokenizer) else ""
    for name in options:
        if not re.search(rf"\b{re.escape(str(name))}\b", template):
            raise ValueError(f"this model has no chat template with the option {name!r}")
    return dict(options)


def turn(
    tokenizer: Any, message: str, first: bool = True, system: str = "", **options: Any
) -> ChatTurn:
    """The text up to the next reply: from the chat's start, or from the last reply's `closing`.

    The whole chat is not rendered again, because a cache cannot take back what it has read.
    """
    text, marked = (_added(tokenizer, said, first, system, options) for said in (message, _MESSAGE))
    before, mark, after = marked.partition(_MESSAGE)
    if not mark:
        raise ValueError("this model's chat template leaves out a message that is plain text")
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


def _added(tokenizer: Any, message: str, first: bool, system: str, options: dict[str, Any]) -> str:
    if first:
        return _render(tokenizer, message, system=system, **options)
    return _after_reply(tokenizer, message, **options).removeprefix(closing(tokenizer))


def closing(tokenizer: Any) -> str:
    """The special token with which the template ends a reply; the model may stop with another."""
    after = _after_reply(tokenizer, _MESSAGE)
    tokens = [each for each in tokenizer.get_added_vocab() if after.lstrip().startswith(each)]
    return "".join(after.partition(max(tokens, key=len))[:2]) if tokens else ""


def _after_reply(tokenizer: Any, message: str, **options: Any) -> str:
    return _render(tokenizer, "Hello", _REPLY, message, **options).partition(_REPLY)[2]


def stop_tokens(hf_model: Any, tokenizer: Any) -> set[int]:
    listed = getattr(hf_model.generation_config, "eos_token_id", None)
    own = tokenizer and tokenizer.eos_token_id
    return {*(listed if isinstance(listed, list) else [listed]), own} - {None}


def rendered(tokenizer: Any, messages: Sequence[Message], **options: Any) -> str:
    """A chat in the model's template, by default up to where its next reply begins."""
    try:
        options = {"tokenize": False, "add_generation_prompt": True, **options}
        return str(tokenizer.apply_chat_template(list(messages), **options))
    except (TemplateError, TypeError) as error:
        raise ValueError(f"this model's chat template refuses the chat: {error}") from error


def _render(tokenizer: Any, *turns: str, system: str = "", **options: Any) -> str:
    messages = [
        {"role": "assistant" if number % 2 else "user", "content": content}
        for number, content in enumerate(turns)
    ]
    first = [{"role": "system", "content": system}] * bool(system)
    return rendered(tokenizer, first + messages, **options)
