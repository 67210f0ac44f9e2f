"""A chat as a server would have built it, and where its messages lie."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from explorer.text import chat, landmarks, thoughts
from explorer.text.vocabulary import common_start

Messages = Sequence[chat.Message]
Tools = Sequence[Mapping[str, Any]]

_GREETING = {"role": "user", "content": "Hello"}
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")


class Transcript(NamedTuple):
    """A chat's text. Places count characters."""

    text: str
    spans: list[tuple[str, int, int]]  # a message's role, and where its words start and end
    opening: int  # where the system prompt and the tools end, if they come before all turns


class Template:
    """A tokenizer's chat template, with the user's options for it."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = dict(options)
        self._default_tools = self._options.pop("tools", None) or ()

    def transcript(self, messages: Messages, tools: Tools = ()) -> Transcript:
        """Return the prompt that a server builds for the chat's last reply, and then that reply.

        Earlier replies stand as they do in that prompt. A chat that awaits a reply is all prompt.
        A chat is refused if the template leaves out a message, a call or the tools.
        """
        tools = tools or self._default_tools
        marked = [landmarks.added(message, number) for number, message in enumerate(messages)]
        count = len(messages) if awaits_reply(messages) else len(messages) - 1
        prompt = self._checked(messages[:count], marked[:count], tools, as_prompt=True)
        tools_start = self._where_tools_start(prompt, marked[:count], tools)
        text = prompt
        for number in range(count):
            text = self._with_calls_bounded(text, marked[number], number)
        if count < len(messages):
            whole = self._checked(messages, marked, tools, as_prompt=False)
            text += _last_reply(prompt, self._with_calls_bounded(whole, marked[-1], count), count)

        spans = landmarks.spans(text)
        _refuse_missing(messages, {span.number for span in spans})
        by_role = [(messages[span.number]["role"], span.start, span.end) for span in spans]
        text = landmarks.removed(text)
        return Transcript(text, by_role, self._opening(text, by_role, tools_start))

    def _render(self, messages: Messages, tools: Tools = (), as_prompt: bool = True) -> str:
        if self._wants_strings and any("tool_calls" in message for message in messages):
            messages = [_with_arguments_as_strings(message) for message in messages]
        options = {"tools": list(tools) or None, "add_generation_prompt": as_prompt}
        return chat.rendered(self._tokenizer, messages, **self._options | options)

    def _checked(self, messages: Messages, marked: Messages, tools: Tools, as_prompt: bool) -> str:
        """Render the messages with landmarks, which must change nothing else."""
        plain = self._render(messages, tools, as_prompt)
        text = self._render(marked, tools, as_prompt)
        if landmarks.removed(text) != plain:
            raise ValueError(
                "this model's chat template rewrites the chat's words, so its replies cannot be "
                "told from its prompts"
            )
        return text

    def _where_tools_start(self, prompt: str, marked: Messages, tools: Tools) -> int | None:
        if not tools:
            return None
        without_tools = self._render(marked)
        if without_tools == prompt:
            raise _left_out("the tools")
        return len(landmarks.removed(prompt[: common_start(prompt, without_tools)]))

    def _with_calls_bounded(self, text: str, message: chat.Message, number: int) -> str:
        """Put the message's landmark on both sides of its calls.

        Only the template knows how calls are spelled, so they are rendered once more, alone.
        """
        calls = message.get("tool_calls", ())
        if not calls:
            return text
        names = [landmarks.of_call(number, at) for at in range(len(calls))]
        if not all(name in text for name in names):
            raise _left_out(f"a call in message {number + 1}")
        only_calls = {"role": "assistant", "content": "", "tool_calls": calls}
        alone = self._render([_GREETING, only_calls], as_prompt=False)
        before = alone.partition(names[0])[0]
        begins = max(_shared_whole(before, self._greeting), thoughts.end_of_last(before))
        lead = before[begins:].lstrip()
        trail = alone.partition(names[-1])[2].rstrip().removesuffix(self._closing).rstrip()

        first = text.index(names[0])
        last = text.index(names[-1]) + len(names[-1])
        start = first - common_start(lead[::-1], text[max(0, first - len(lead)) : first][::-1])
        end = last + _shared_whole(trail, text[last : last + len(trail)])
        landmark = landmarks.of_message(number)
        return landmark.join([text[:start], text[start:end], text[end:]])

    def _opening(
        self, text: str, spans: list[tuple[str, int, int]], tools_start: int | None
    ) -> int:
        first_turn = next((start for role, start, _ in spans if role != "system"), len(text))
        has_tools = tools_start is not None and tools_start <= first_turn
        has_system = bool(spans) and spans[0][0] == "system"
        if not (has_tools or has_system):
            return 0
        return len(text[:first_turn].removesuffix(self._user_header).rstrip(" "))

    @cached_property
    def _wants_strings(self) -> bool:
        """Whether the template, as DeepSeek-V3's does, takes a call's arguments only as JSON."""
        function = {"name": "probe", "arguments": {"key": "value"}}
        call = {"id": "call00001", "type": "function", "function": function}
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        for probe in (message, _with_arguments_as_strings(message)):
            with suppress(ValueError):
                text = chat.rendered(
                    self._tokenizer, [_GREETING, probe], add_generation_prompt=False
                )
                if str(function["arguments"]) not in text:  # which is Python's spelling
                    return probe is not message
        return False

    @cached_property
    def _greeting(self) -> str:
        return self._render([_GREETING])

    @cached_property
    def _closing(self) -> str:
        return chat.closing(self._tokenizer).strip()

    @cached_property
    def _user_header(self) -> str:
        turn = chat.turn(self._tokenizer, "Hello", first=False, **self._options)
        return turn.text[: turn.start].lstrip()


def _last_reply(prompt: str, whole: str, number: int) -> str:
    """Return what follows the prompt in the whole chat, which need not begin with that prompt."""
    before, landmark, after = whole.partition(landmarks.of_message(number))
    if not landmark:
        return ""
    previous = landmarks.last_in(before)
    header = before.rpartition(previous)[2] if previous else before
    asked = prompt.rpartition(previous)[2] if previous else prompt
    if header.startswith(asked):
        return header.removeprefix(asked) + landmark + after
    closing = thoughts.closing_awaited(prompt)
    if not closing:  # the prompt ends with an empty thought, so no other can follow
        return landmark + after[thoughts.end_of_last(after) :].lstrip()
    if closing in after:
        return landmark + after
    return closing + landmark + after


def _with_arguments_as_strings(message: chat.Message) -> chat.Message:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def _refuse_missing(messages: Messages, shown: set[int]) -> None:
    """A template may drop a thought, but nothing else that a message says."""
    for number, message in enumerate(messages):
        if number not in shown and thoughts.set_apart(message["content"]).answer.strip():
            is_system = message["role"] == "system"
            raise _left_out("the system prompt" if is_system else f"message {number + 1}")


def _left_out(what: str) -> ValueError:
    return ValueError(
        f"this model's chat template leaves out {what}. Take a model that was made for such chats"
    )


def awaits_reply(messages: Messages) -> bool:
    return messages[-1]["role"] != "assistant"


def with_question(tokenizer: Any, text: str, question: str, **options: Any) -> str:
    """A text that is in the template already, followed by one more turn of the user's."""
    closing, turn = chat.closing(tokenizer), chat.turn(tokenizer, question, False, **options)
    awaiting_reply = turn.text[turn.end :].removeprefix(closing).strip()
    text = text.rstrip().removesuffix(awaiting_reply).rstrip().removesuffix(closing)
    return text + closing + turn.text


def is_templated(tokenizer: Any, text: str) -> bool:
    closing = chat.has_template(tokenizer) and chat.closing(tokenizer).strip()
    return bool(closing) and str(closing) in text


def _shared_whole(first: str, second: str) -> int:
    """Like `common_start`, but without the "<|" with which two different tags begin."""
    return len(_HALF_A_TAG.sub("", first[: common_start(first, second)]))
