"""The controls of a policy or a decoder, made from its fields."""

from functools import partial
from typing import Any

import ipywidgets as w
import numpy as np

from explorer.app.controls.form import Form, line, styled
from explorer.app.state.session import Session
from explorer.core.settings import Knob, Settings


class Knobs(Form):
    def __init__(self, session: Session, part: str) -> None:
        """`part` is "policy" or "decoder"."""
        super().__init__(session)
        self._part = part
        self._controls: dict[type[Settings], dict[str, Any]] = {}
        self.box = line(name="sx-group")

    def show(self, settings: Settings, disabled: bool) -> None:
        kind, knobs = type(settings), settings.knobs()
        if kind not in self._controls:
            self._controls[kind] = {
                name: self.watch(_control(name, knob), partial(self._turn, kind, name))
                for name, knob in knobs.items()
            }
        with self.writing():
            for name, control in self._controls[kind].items():
                value = getattr(settings, name)
                if not knobs[name].choices:
                    value = np.max(value or 0).item()  # a list per layer shows as its largest
                    control.max = max(knobs[name].slider, value, control.value)
                control.value, control.disabled = value, disabled
        self.box.children = list(self._controls[kind].values())

    def _turn(self, kind: type[Settings], name: str, value: Any) -> None:
        if type(getattr(self.session.setup, self._part)) is kind:
            self.session.adjust(self._part, **{name: value})


def _control(name: str, knob: Knob) -> Any:
    label = knob.label or name.replace("_", " ").capitalize()
    common = {"description": label, "tooltip": knob.help}
    if knob.choices:
        return w.Dropdown(options=knob.choices, **common)
    slider = w.FloatSlider if knob.step < 1 else w.IntSlider
    control = slider(knob.least, min=knob.least, max=knob.slider, step=knob.step, **common)
    return styled(
        control,
        "sx-long" if knob.slider > 200 else "sx-short",
        f"sx-knob-{label.lower().split()[0]}",
    )
