"""Landmarks show where a chat template puts each message.

They are written around a message's words before it is rendered, and read from the result. So the
words are never searched for, and it does not matter where else in the chat they occur.
"""

import re
from itertools import groupby
from typing import Any, NamedTuple

from explorer.text import chat, thoughts

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_LANDMARK = re.compile("\ufffc(\\d+)(:\\d+)?\ufffc")
# Templates cut a message at these tags, or look for them at its ends.
_TAGS = re.compile("({}|</?tool_response>)".format("|".join(map(re.escape, thoughts.TAGS))))


class Span(NamedTuple):
    """The characters that one message fills, in a text without landmarks."""

    number: int  # of the message
    start: int
    end: int


def of_message(number: int) -> str:
    return f"\ufffc{number}\ufffc"


def of_call(number: int, call: int) -> str:
    """Return the landmark before the name in one of a message's calls."""
    return f"\ufffc{number}:{call}\ufffc"


def added(message: chat.Message, number: int) -> dict[str, Any]:
    """Return a copy of a message with landmarks around its words and in its calls."""
    copy = dict(message)
    for key in ("content", *THOUGHT_KEYS):
        if isinstance(copy.get(key), str):
            copy[key] = _around_words(copy[key], of_message(number))
    if calls := message.get("tool_calls"):
        copy["tool_calls"] = []
        for at, call in enumerate(calls):
            name = of_call(number, at) + call["function"]["name"]
            copy["tool_calls"].append(call | {"function": call["function"] | {"name": name}})
    return copy


def _around_words(text: str, landmark: str) -> str:
    """Spaces and tags stay outside the landmarks, so that a template treats them as usual."""
    pieces = _TAGS.split(text)
    for at in range(0, len(pieces), 2):
        if words := pieces[at].strip():
            pieces[at] = pieces[at].replace(words, landmark + words + landmark, 1)
    return "".join(pieces)


def removed(text: str) -> str:
    return _LANDMARK.sub("", text)


def last_in(text: str) -> str:
    """Return the last landmark of a message in `text`, or ""."""
    found = [match[0] for match in _LANDMARK.finditer(text) if not match[2]]
    return found[-1] if found else ""


def spans(text: str) -> list[Span]:
    """Return a span for each run of one message's landmarks, in the order of the text."""
    places, shift = [], 0
    for match in _LANDMARK.finditer(text):
        if not match[2]:
            places.append((int(match[1]), match.start() - shift))
        shift += len(match[0])
    found = []
    for number, run in groupby(places, key=lambda each: each[0]):
        own = [place for _, place in run]
        found.append(Span(number, own[0], own[-1]))
    return found
