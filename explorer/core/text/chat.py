"""The text that a chat template adds for one more turn, so that a chat can share one cache."""

from typing import Any, NamedTuple

_REPLY, _MESSAGE = (f"\ufffc{name}\ufffc" for name in ("reply", "message"))  # marks


class ChatTurn(NamedTuple):
    text: str
    start: int  # of the user's own words in it
    end: int


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def turn(tokenizer: Any, message: str, ending: str | None) -> ChatTurn:
    """What follows a reply, whose end-of-turn token's text is `ending`; None for the first turn.

    The whole chat is not rendered again, because some templates rewrite earlier turns.
    """
    text, marked = (_added(tokenizer, said, ending) for said in (message, _MESSAGE))
    before, _, after = marked.partition(_MESSAGE)
    return ChatTurn(text, len(before), len(text) - len(after))


def _added(tokenizer: Any, message: str, ending: str | None) -> str:
    if ending is None:
        return _render(tokenizer, message)
    after_reply = _render(tokenizer, "Hello", _REPLY, message).partition(_REPLY)[2]
    before, found, rest = after_reply.partition(ending) if ending else ("", "", "")
    return rest if found and not before.strip() else after_reply


def stop_tokens(hf_model: Any, tokenizer: Any) -> set[int]:
    listed = getattr(hf_model.generation_config, "eos_token_id", None)
    return {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}


def _render(tokenizer: Any, *turns: str) -> str:
    messages = [
        {"role": "assistant" if number % 2 else "user", "content": content}
        for number, content in enumerate(turns)
    ]
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
