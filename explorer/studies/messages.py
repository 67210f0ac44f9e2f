"""Reads a chat in the dialect of OpenAI, Anthropic, Gemini or ShareGPT, as templates take it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from explorer import reader
from explorer.studies.fields import Fields
from explorer.text.landmarks import THOUGHT_KEYS

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot"), "assistant"),
    **dict.fromkeys(("ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_MEDIA_KEYS = {"image", "images", "image_url", "audio", "inlinedata", "inline_data"}
_LABEL_KEYS = {"name", "id", "tool_call_id", "type", "status", "weight", "timestamp"}
_TEMPLATE_KEYS = {"name", "tool_call_id", *THOUGHT_KEYS}  # which a message passes on as they are
_TEXT_PART_KEYS = {"type", "text", "cache_control", "annotations", "citations"}
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio")
_CALL_KEY = re.compile(r"(tool|function)_?(call|use|invocation)s?|arguments|args")


def messages_of(row: Fields) -> tuple[Message, ...]:
    """Take a row's messages, with any system prompt that stands beside them.

    What is left of a message is left in the row, under a key such as "message.attachments".
    """
    messages: list[Message] = []
    listed = row.objects("messages", "conversations", "conversation", "contents")
    for number, given in enumerate(listed, 1):
        message = Fields(f"{row.name}, message {number}", given)
        messages += _read_message(message)
        for key, value in message.left.items():
            if key not in _TEMPLATE_KEYS:
                row.left.setdefault(f"message.{key}", []).append(value)
    return with_system_prompt(row, messages)


def with_system_prompt(row: Fields, messages: list[Message]) -> tuple[Message, ...]:
    if not any(each["content"].strip() or "tool_calls" in each for each in messages):
        raise ValueError(f"{row.name} is a chat with no turns")
    if messages[0]["role"] != "system":
        prompt = row.take("system", "system_prompt", "system_instruction", "systeminstruction")
        if prompt is not None:
            given = prompt if isinstance(prompt, Mapping) else {"content": prompt}
            name = f"{row.name}, system prompt"
            messages = _read_message(Fields(name, {**given, "role": "system"})) + messages
    if messages[0]["role"] not in ("system", "user"):
        raise ValueError(f"{row.name} begins with the {messages[0]['role']}, so it has no prompt")
    _link_results(messages)
    return tuple(messages)


def tools_of(row: Fields) -> tuple[dict[str, Any], ...]:
    """Take a row's tools, each as {"type": "function", "function": …}."""
    functions: list[Any] = []
    for tool in row.objects("tools", "functions"):
        declared = tool.get("functionDeclarations") or tool.get("function_declarations")
        functions += declared or [tool.get("function") or tool]
    if not all(isinstance(each, Mapping) and each.get("name") for each in functions):
        raise ValueError(f"{row.name} has a tool that is not a function with a name")
    return tuple({"type": "function", "function": _definition(each)} for each in functions)


def _definition(function: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {"input_schema": "parameters"}  # Anthropic's name
    return {renamed.get(key, key): value for key, value in function.items() if key != "type"}


@dataclass
class _Content:
    """What a message holds, gathered from its parts."""

    name: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # of tools, which become messages
    unused: dict[str, list[Any]] = field(default_factory=dict)  # the other keys of its text parts

    def add(self, given: Any) -> None:
        if isinstance(given, str):
            self.texts.append(given)
        elif isinstance(given, list):
            for part in given:
                self.add(part)
        elif isinstance(given, Mapping):
            self._add_part(Fields(self.name, given))
        elif given is not None:
            raise _not_text(self.name)

    def add_output(self, given: Any) -> None:
        """A tool gives words, their parts, or a value of its own, which is written as JSON."""
        is_parts = isinstance(given, list) and all(map(_is_part, given))
        self.add(given if is_parts or isinstance(given, str | None) else _as_json(given))

    def add_call(self, given: Any) -> None:
        """Servers parse a call's arguments before the template sees them."""
        if not isinstance(given, Mapping):
            raise ValueError(f"{self.name} has a call that is not an object")
        nested = given.get("function")
        function = Fields(self.name, nested if isinstance(nested, Mapping) else given)
        arguments = function.take("arguments", "args", "input", "parameters") or {}
        if isinstance(arguments, str):
            arguments = reader.parse_json(arguments, f"{self.name}, a call's arguments")
        name = function.words("name")
        if not name or not isinstance(arguments, Mapping):
            raise ValueError(f"{self.name} has a call without a name and an object of arguments")
        call = {"name": name, "arguments": arguments}
        self.calls.append({"id": given.get("id"), "type": "function", "function": call})

    def _add_part(self, part: Fields) -> None:
        kind = part.take("type")
        if kind == "tool_use":
            self.add_call(part.left)
        elif call := part.take("functioncall", "function_call"):
            self.add_call(call)
        elif kind == "tool_result":
            result = _Content(self.name)
            result.add_output(part.take("content"))
            self._add_result("\n".join(result.texts), tool_call_id=part.take("tool_use_id"))
        elif isinstance(response := part.take("functionresponse", "function_response"), Mapping):
            self._add_result(_as_json(response.get("response")), name=response.get("name"))
        elif kind == "thinking" or part.take("thought"):
            self.thoughts.append(part.words("thinking", "text"))
        elif "text" in part.keys or "refusal" in part.keys:
            if part.left.keys() & _MEDIA_KEYS:
                raise _not_text(self.name)
            self.texts.append(part.words("text", "refusal"))
            for key in part.left.keys() - _TEXT_PART_KEYS:
                self.unused.setdefault(key, []).append(part.left[key])
        else:
            raise _not_text(self.name)

    def _add_result(self, content: str, **labels: Any) -> None:
        known = {key: value for key, value in labels.items() if value}
        self.results.append({"role": "tool", "content": content, **known})


def _not_text(name: str) -> ValueError:
    return ValueError(f"{name} holds something other than text, which cannot be read")


def _read_message(given: Fields) -> list[Message]:
    """Return the message, after any results of tools that it holds. Other keys stay in it."""
    speaker = str(given.take("role", "from"))
    role = _ROLES.get(speaker.lower())
    if role is None:
        raise ValueError(
            f"{given.name} needs a role such as system, user or assistant, not {speaker!r}"
        )
    if given.left.keys() & _MEDIA_KEYS:
        raise _not_text(given.name)
    content = _Content(given.name)
    said = given.take(*_CONTENT_KEYS)
    if speaker.lower() == "function_call" and isinstance(said, str):  # ShareGPT's
        calls = reader.parse_json(said, given.name)
        for call in calls if isinstance(calls, list) else [calls]:
            content.add_call(call)
    elif role == "tool":
        content.add_output(said)
    else:
        content.add(said)
    for call in given.objects("tool_calls"):
        content.add_call(call)
    if call := given.take("function_call"):
        content.add_call(call)
    if content.calls and role != "assistant":
        raise ValueError(f"{given.name} has a call, but is not the assistant's")
    if role == "assistant" and not content.calls:
        _refuse_unread_call(given)

    message = {**given.left, "role": role, "content": "\n".join(content.texts)}
    given.left |= {f"content.{key}": values for key, values in content.unused.items()}
    if content.thoughts:
        message["reasoning_content"] = "\n".join(content.thoughts)
    if content.calls:
        message["tool_calls"] = content.calls
    if message["content"] or content.calls or message.keys() & THOUGHT_KEYS:
        return [*content.results, message]
    if content.results:
        return content.results
    # A tool may have nothing to say, and so may a model. Words under another key are not nothing.
    if unknown := sorted(given.left.keys() - _LABEL_KEYS):
        raise ValueError(f'{given.name} has no "content", and {unknown} is not understood')
    if not set(given.keys).intersection(_CONTENT_KEYS):
        raise ValueError(f'{given.name} has no "content"')
    return [message]


def _is_part(item: Any) -> bool:
    """Return whether an item of a tool's list is a part of a message, and no record of its own."""
    if not isinstance(item, Mapping):
        return False
    keys = Fields("", item).left.keys()
    if keys & {"functionresponse", "function_response", "inlinedata", "inline_data"}:
        return True
    kind = item.get("type")
    if kind in (None, "text", "input_text", "output_text"):
        return isinstance(item.get("text"), str) and keys <= _TEXT_PART_KEYS
    is_document = kind == "document" and isinstance(item.get("source"), Mapping)
    return is_document or kind in ("tool_result", *_MEDIA_TYPES)


def _refuse_unread_call(message: Fields) -> None:
    for key, value in message.left.items():
        if _holds_call({key: value}):
            raise ValueError(
                f'{message.name} has a call under "{key}", which is not understood. Move it to '
                '"tool_calls"'
            )


def _holds_call(value: Any) -> bool:
    if isinstance(value, Mapping):
        inner = Fields("", value).left
        named = (each for key, each in inner.items() if _CALL_KEY.fullmatch(key))
        is_call = any(isinstance(each, str | list | Mapping) for each in named)
        return is_call or _holds_call(list(inner.values()))
    return isinstance(value, list) and any(map(_holds_call, value))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _link_results(messages: list[Message]) -> None:
    """Give an id to each call that has none, and to its result. Many templates need them."""
    count, unanswered = 0, list[str]()
    for message in messages:
        if calls := message.get("tool_calls"):
            for call in calls:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"  # Mistral wants 9 letters and digits
            unanswered = [call["id"] for call in calls]
        elif message["role"] == "tool" and unanswered:
            answered = message.setdefault("tool_call_id", unanswered[0])
            unanswered = [each for each in unanswered if each != answered]
