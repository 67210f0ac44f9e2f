"""A whole chat in the model's template, and where its replies lie."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from explorer.text import chat, thoughts


class Transcript(NamedTuple):
    """Places count characters."""

    text: str
    replies: list[tuple[int, int]]  # where each starts and ends
    system: int  # where the user's first turn begins, if a system prompt was given


def transcript(tokenizer: Any, messages: Sequence[chat.Message], **options: Any) -> Transcript:
    """A chat that ends with a prompt ends where the reply would begin."""
    numbers = [at for at, each in enumerate(messages) if at and each["role"] == "assistant"]

    def render(count: int, prompts: bool = True) -> str:
        return chat.rendered(tokenizer, messages[:count], add_generation_prompt=prompts, **options)

    text = render(len(messages), awaits_reply(messages))
    replies, end = [], 0
    for number in numbers:
        start, said = max(end, _shared(render(number), text)), messages[number]["content"]
        if messages[number].get("tool_calls"):  # only the template knows how they are spelled
            whole = render(number + 1, prompts=False).rstrip()
            end = _shared(whole.removesuffix(chat.closing(tokenizer).strip()), text)
            replies += [(start, end)] * (start < end)
            continue
        # A template may drop the thought of an earlier reply.
        for words in filter(None, (said.strip(), thoughts.set_apart(said).answer.strip())):
            if (found := text.find(words, start)) >= 0:
                replies.append((found, end := found + len(words)))
                break
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    opening = system and chat.opening(tokenizer, system).text
    ends = _shared(opening, text), text.find(system.strip()) + len(system.strip())
    return Transcript(text, replies, max(ends) if system else 0)


def awaits_reply(messages: Sequence[chat.Message]) -> bool:
    return len(messages) == 1 or messages[-1]["role"] != "assistant"


def with_question(tokenizer: Any, text: str, question: str, **options: Any) -> str:
    """A text that is in the template already, followed by one more turn of the user's."""
    closing, turn = chat.closing(tokenizer), chat.turn(tokenizer, question, False, **options)
    awaiting_reply = turn.text[turn.end :].removeprefix(closing).strip()
    text = text.rstrip().removesuffix(awaiting_reply).rstrip().removesuffix(closing)
    return text + closing + turn.text


def is_templated(tokenizer: Any, text: str) -> bool:
    closing = chat.has_template(tokenizer) and chat.closing(tokenizer).strip()
    return bool(closing) and str(closing) in text


def _shared(first: str, second: str) -> int:
    """How many characters two texts begin with alike."""
    return len(commonprefix([first, second]))  # noqa: RUF071
