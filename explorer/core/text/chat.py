"""The text that a chat template adds for one more turn, so that a chat can share one cache."""

from typing import Any

_MARK = "\N{OBJECT REPLACEMENT CHARACTER}reply\N{OBJECT REPLACEMENT CHARACTER}"


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def first_turn(tokenizer: Any, message: str) -> str:
    return _render(tokenizer, message)


def next_turn(tokenizer: Any, message: str, ending: str) -> str:
    """What follows a reply. `ending` is the end-of-turn token's text, if the model wrote one.

    The whole chat is not rendered again, because some templates rewrite earlier turns.
    """
    after_reply = _render(tokenizer, "Hello", _MARK, message).partition(_MARK)[2]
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
