"""From a prompt's text to its token ids, as LongBench does it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from explorer.core.checked_model import Model
from explorer.text import chat

_TEMPLATE_ROOM = 64  # tokens left free for a chat template, unless it needs more
_SEAM_ROOM = 8  # tokens that a prompt may gain when its two ends are joined and tokenized again


class Prompt(NamedTuple):
    ids: list[int]
    tokens_cut: int


def longest_prompt(
    model: Model, new_tokens: int, as_chat: bool, template_options: Mapping[str, Any] | None
) -> int | None:
    """The tokens that leave room for a template and the reply, within the trained length."""
    if not model.trained_length:
        return None
    room = max(_TEMPLATE_ROOM, len(encoded(model, ".", as_chat, template_options)) + _SEAM_ROOM)
    return max(2, model.trained_length - new_tokens - room)


def fitted_prompt(
    model: Model,
    prompt: str,
    new_tokens: int,
    as_chat: bool,
    max_length: int | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> Prompt:
    """Tokenize a prompt. Past `max_length` it loses its middle, as the ends hold the request."""
    if max_length is None:
        max_length = longest_prompt(model, new_tokens, as_chat, template_options)
    prompt, tokens_cut = without_middle(model, prompt, max_length)
    return Prompt(encoded(model, prompt, as_chat, template_options), tokens_cut)


def without_middle(model: Model, text: str, most: int | None) -> tuple[str, int]:
    """Return the two ends of a text that has over `most` tokens, and how many it has lost."""
    vocabulary = model.vocabulary
    ids = vocabulary.encode(text, starts_stream=False)[0]
    if not most or len(ids) <= most:
        return text, 0
    half = most // 2
    return vocabulary.decode(ids[:half]) + vocabulary.decode(ids[-half:]), len(ids) - 2 * half


def encoded(
    model: Model, text: str, as_chat: bool, template_options: Mapping[str, Any] | None
) -> list[int]:
    if is_templated := as_chat and chat.has_template(model.tokenizer):
        text = chat.turn(model.tokenizer, text, **template_options or {}).text
    return model.vocabulary.encode(text, starts_stream=not is_templated)[0]
