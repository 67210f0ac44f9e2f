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


def fitted_prompt(
    model: Model,
    prompt: str,
    new_tokens: int,
    as_chat: bool,
    max_length: int | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> Prompt:
    """Tokenize a prompt. Past `max_length` tokens it loses its middle: the ends hold the request.

    By default, `max_length` leaves room for the reply within the model's trained length.
    """
    vocabulary, templated = model.vocabulary, as_chat and chat.has_template(model.tokenizer)

    def encoded(words: str) -> list[int]:
        text = words
        if templated:
            text = chat.turn(model.tokenizer, words, **template_options or {}).text
        return vocabulary.encode(text, starts_stream=not templated)[0]

    if max_length is None and model.trained_length:
        room = max(_TEMPLATE_ROOM, len(encoded(".")) + _SEAM_ROOM)
        max_length = max(2, model.trained_length - new_tokens - room)
    ids = vocabulary.encode(prompt, starts_stream=False)[0]
    if not max_length or len(ids) <= max_length:
        return Prompt(encoded(prompt), 0)
    half = max_length // 2
    ends = vocabulary.decode(ids[:half]) + vocabulary.decode(ids[-half:])
    return Prompt(encoded(ends), len(ids) - 2 * half)
