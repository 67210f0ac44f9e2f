"""The controls of a policy or a decoder, made from its fields."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import ipywidgets as w

from explorer.app.controls.form import Form, line, styled
from explorer.app.state.session import Session
from explorer.core.settings import Knob, Settings

_PLAIN: dict[type, Any] = {
    bool: partial(w.Checkbox, indent=False),
    int: w.IntText,
    float: w.FloatText,
    str: partial(w.Text, continuous_update=False),
}


class Knobs(Form):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.controls: dict[type[Settings], dict[str, Any]] = {}
        self._types: dict[type[Settings], list[type | None]] = {}
        self.box = line(name="sx-group")

    def show(self, parts: Sequence[Settings], disabled: bool = False, groups: int = 0) -> None:
        """`groups` counts the model's key-value heads, if they are known."""
        for settings in parts:
            kind, knobs = type(settings), settings.knobs()
            # A plain field's control suits the type of its value, which another instance may lack.
            types = [_plain_type(knob, getattr(settings, name)) for name, knob in knobs.items()]
            if self._types.get(kind) != types:
                made = zip(knobs, map(_control, knobs, knobs.values(), types), strict=True)
                self._types[kind], self.controls[kind] = (
                    types,
                    {
                        name: self.watch(control, partial(self._turn, kind, name))
                        for name, control in made
                        if control is not None
                    },
                )
            with self.writing():
                for name, control in self.controls[kind].items():
                    value, knob = getattr(settings, name), knobs[name]
                    if not knob.choices and not knob.plain:
                        value = settings.slider_value(name, groups)
                        control.max = max(knob.slider, value, control.value)
                    control.value, control.disabled = value, disabled
        self.box.children = [each for part in parts for each in self.controls[type(part)].values()]

    def _turn(self, kind: type[Settings], name: str, value: Any) -> None:
        self.session.adjust(kind, **{name: value})


def _plain_type(knob: Knob, value: Any) -> type | None:
    if knob.plain and isinstance(value, Real) and not isinstance(value, bool):
        return int if isinstance(value, Integral) and not knob.real else float
    return type(value) if knob.plain else None


def _control(name: str, knob: Knob, plain: type | None) -> Any:
    """None for a field that no control can show, such as a function."""
    label = knob.label or name.replace("_", " ").capitalize()
    common = {"description": label, "tooltip": knob.help}
    if knob.choices:
        return w.Dropdown(options=[(str(each), each) for each in knob.choices], **common)
    if plain:
        return _PLAIN[plain](**common) if plain in _PLAIN else None
    limits = {"min": knob.least, "max": max(knob.slider, knob.least), "step": knob.step}
    if knob.real:
        digits = max(2, -math.floor(math.log10(knob.step)))
        control = w.FloatSlider(knob.least, readout_format=f".{digits}f", **limits, **common)
    else:
        control = w.IntSlider(knob.least, **limits, **common)
    return styled(
        control,
        "sx-long" if knob.slider > 200 else "sx-short",
        f"sx-knob-{label.lower().split()[0]}",
    )
