"""From a prompt's text to its token ids, as LongBench does it."""

from explorer.core.runtime.model import Model
from explorer.core.text import chat

TEMPLATE_ROOM = 64  # tokens left free for a chat template


def prompt_ids(
    model: Model, prompt: str, new_tokens: int, as_chat: bool, max_length: int | None = None
) -> list[int]:
    """A prompt of over `max_length` tokens loses its middle, since the ends hold the request."""
    vocabulary, tokenizer = model.vocabulary, model.tokenizer
    if max_length is None and model.trained_length:
        max_length = max(2, model.trained_length - new_tokens - TEMPLATE_ROOM)
    ids = vocabulary.encode(prompt, starts_stream=False)[0]
    if max_length and len(ids) > max_length:
        half = max_length // 2
        prompt = vocabulary.decode(ids[:half]) + vocabulary.decode(ids[-half:])
    templated = as_chat and chat.has_template(tokenizer)
    text = chat.turn(tokenizer, prompt, None).text if templated else prompt
    return vocabulary.encode(text, starts_stream=not templated)[0]
