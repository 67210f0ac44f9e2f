"""The controls of a policy or a decoder, made from its fields."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import Any

from explorer.app.controls.control import Control, choice
from explorer.app.state import typed
from explorer.settings import Knob, Settings

SetFields = Callable[[dict[str, Any]], object]  # given new values of fields
Wording = Callable[[str, Any], str]  # of a field's choice


def knobs(
    settings: Settings,
    set_fields: SetFields,
    groups: int = 0,
    wording: Wording = lambda _, each: str(each),
) -> Iterator[Control]:
    """`groups` counts the model's key-value heads, if they are known."""
    for name, knob in settings.knobs().items():
        id, value = f"{type(settings).__name__}.{name}", getattr(settings, name)
        label = knob.label or name.replace("_", " ").capitalize()
        act = partial(_set_field, set_fields, name)
        if knob.choices:
            texts = {each: wording(name, each) for each in knob.choices}
            is_number = knob.or_whole and value not in knob.choices
            if knob.or_whole:
                texts[value if is_number else int(knob.slider) // 2] = "every so many tokens"
            yield choice("select", id, label, texts, value, act, help=knob.help)
            if is_number:
                yield slider(f"{id}.every", "Every", knob, value, act)
        elif not knob.plain:
            yield slider(id, label, knob, settings.slider_value(name, groups), act)
        elif isinstance(value, bool):
            yield Control("tick", id, label, act, value, help=knob.help)
        elif isinstance(value, str):
            yield Control("word", id, label, act, value, help=knob.help)
        elif isinstance(value, Real):  # no control can show any other, such as a function
            real = knob.real or not isinstance(value, Integral)
            read = _reading(label, real, act)
            yield Control("word", id, label, read, str(value), help=knob.help, look="number")


def slider(id: str, label: str, knob: Knob, value: float, act: Callable[[Any], object]) -> Control:
    """Its range grows to hold a number that was typed."""
    span = knob.least, max(knob.slider, knob.least, value), knob.step
    look = f"{'long' if knob.slider > 200 else 'short'} knob-{label.lower().split()[0]}"

    def move(to: str | float) -> None:
        if isinstance(to, str):
            _reading(label, knob.real, act)(to)
        else:
            _drag(act, value, typed.real(label, to) if knob.real else typed.whole(label, to), knob)

    return Control("slider", id, label, move, value, span=span, help=knob.help, look=look)


def _drag(act: Callable[[Any], object], value: float, to: float, knob: Knob) -> None:
    """A slider stops at the last value that the other settings allow."""
    steps, step = round(abs(to - value) / knob.step), knob.step if to < value else -knob.step
    for back in range(max(1, steps)):
        with suppress(ValueError):
            act(round(to + back * step, 9))
            return


def _set_field(set_fields: SetFields, name: str, value: Any) -> None:
    set_fields({name: value})


def _reading(label: str, real: bool, act: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda text: act((typed.real if real else typed.whole)(label, text))
