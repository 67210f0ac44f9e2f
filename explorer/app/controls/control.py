"""One control: what the page draws, and what its use does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

T = TypeVar("T")
# A draft is a text that stays in the page until Enter or a button that `takes` it is pressed.
# An errand is a button that fetches its value from the kernel.
Kind = Literal[
    "button", "errand", "select", "switch", "slider", "tick", "word", "draft", "file", "label"
]
Act = Callable[[Any], object]


@dataclass(frozen=True)
class Control:
    kind: Kind
    id: str
    label: str
    act: Act = field(default=lambda _: None, repr=False)
    value: Any = None
    options: list[tuple[str, str, str]] = field(default_factory=list)  # value, text, heading
    span: tuple[float, float, float] | None = None  # a slider's least, most and step
    help: str = ""
    look: str = ""  # classes, without "sx-"
    name: str = ""  # for a screen reader, where the label is not enough
    takes: str = ""  # the id of the draft whose text this button is given
    heir: str = ""  # the id of the control that takes the focus when this one goes
    disabled: bool = False

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "act"}


def choice(
    kind: Kind,
    id: str,
    label: str,
    texts: Mapping[T, str],
    value: T,
    act: Callable[[T], object],
    headings: Mapping[T, str] | None = None,
    **more: Any,
) -> Control:
    """One of the keys of `texts`, which the page knows only as strings."""
    known = {str(each): each for each in texts}
    options = [(str(each), text, (headings or {}).get(each, "")) for each, text in texts.items()]

    def picked(chosen: str) -> None:
        if chosen in known:
            act(known[chosen])

    return Control(kind, id, label, picked, str(value), options, **more)


def button(label: str, act: Callable[[], object], **more: Any) -> Control:
    return Control("button", label, label, lambda _: act(), **more)


def named(names: Any) -> dict[str, str]:
    return {name: name for name in names}
