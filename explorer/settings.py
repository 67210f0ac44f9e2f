"""The base of policies and decoders: frozen dataclasses whose fields describe themselves.

A field's `Knob` both checks its value and tells the page which control to draw for it.
"""

import inspect
import math
from dataclasses import Field, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np

from explorer import checks

_LARGEST = 2**53  # sums of such numbers still fit in a tensor


@dataclass(frozen=True)
class Knob:
    help: str = ""
    least: float = 0
    most: float = math.inf
    slider: float = 0  # where the page's slider ends
    step: float = 1
    label: str = ""  # on the page, if the field's name would mislead
    choices: tuple[Any, ...] = ()
    or_whole: bool = False  # a whole number will do too, beside the choices
    per_layer: bool = False
    optional: bool = False
    real: bool = False  # rather than a whole number
    plain: bool = False  # any value will do

    def check(self, name: str, value: Any) -> Any:
        if self.plain or (value is None and self.optional):
            return value
        if self.per_layer and isinstance(value, list | tuple) and value:
            return tuple(checks.whole(name, item, int(self.least), self.most) for item in value)
        if self.choices and not (self.or_whole and isinstance(value, Integral)):
            if self.or_whole and value not in self.choices:
                listed = ", ".join(map(repr, self.choices))
                raise ValueError(
                    f"{name} must be one of {listed}, or a whole number, not {value!r}"
                )
            return self.choices[self.choices.index(checks.one_of(name, value, self.choices))]
        if self.real:
            return checks.number(name, value, self.least, self.most)
        whole = checks.whole(name, value, int(self.least), self.most)
        return whole if self.optional else checks.whole(name, whole, int(self.least), _LARGEST)

    def fitted(self, default: Any, declared: Any) -> "Knob":
        """With what was left unsaid taken from the field's default and its annotation."""
        if self.choices or isinstance(default, bool):
            return replace(self, plain=not self.choices)
        if not isinstance(default, Real | tuple | None):
            return replace(self, plain=True)
        real = self.step < 1 or isinstance(default, float) or declared in (float, "float")
        usual = 4 * abs(float(default)) if isinstance(default, Real) else 0
        end = self.slider or (self.most if self.most < math.inf else self.least + max(usual, 1))
        fine = 10.0 ** math.floor(math.log10(max(end - self.least, 1e-12) / 100))
        step = fine if real and self.step == 1 else self.step
        optional = self.optional or default is None
        return replace(self, real=real, slider=end, step=step, optional=optional)


@checks.known_keywords
def knob(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    most: float = math.inf,
    slider: float = 0,
    step: float = 1,
    label: str = "",
    choices: tuple[Any, ...] = (),
    or_whole: bool = False,
    per_layer: bool = False,
    optional: bool = False,
) -> Any:
    """A field with a help text and a range, or `choices`. Values outside are refused.

    least: 0 by default; for a negative default, four times that.
    slider: where the page's slider ends, if not at `most`.
    """
    if least is None:
        least = min(0, 4 * default) if isinstance(default, int | float) else 0
    limits = Knob(
        help, least, most, slider, step, label, tuple(choices), or_whole, per_layer, optional
    )
    return field(default=default, metadata={"knob": limits})


@dataclass(frozen=True)
class Settings:
    summary: ClassVar[str]  # one plain sentence for the page; the docstring's first by default

    def __init_subclass__(cls) -> None:
        if "summary" not in vars(cls):
            cls.summary = " ".join(inspect.cleandoc(cls.__doc__ or "").split("\n\n")[0].split())
        # @dataclass leaves alone an __eq__ that it finds in the class itself.
        cls.__eq__ = cls.__eq__  # type: ignore[method-assign]

    def __eq__(self, other: Any) -> bool:
        """By the fields. An array or a tensor among them equals only itself."""
        names = [item.name for item in fields(self) if item.compare]
        try:
            return type(other) is type(self) and (
                [getattr(self, name) for name in names] == [getattr(other, name) for name in names]
            )
        except (ValueError, RuntimeError):
            return False

    def __new__(cls, *_: Any, **given: Any) -> Self:
        bare = "__dataclass_fields__" not in vars(cls)
        if bare and any(
            name in given or isinstance(vars(cls).get(name), Field)
            for name in inspect.get_annotations(cls)
            if name not in cls.knobs()
        ):
            raise ValueError(f"{cls.__name__} has fields, so it needs @dataclass(frozen=True)")
        checks.keywords(cls.__name__, given, cls.knobs())
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for item in fields(self):
            written = getattr(type(self), item.name, item.default)
            ignored = written is not item.default and getattr(self, item.name) is item.default
            if ignored and not inspect.isdatadescriptor(written):
                raise ValueError(
                    f"{type(self).__name__} sets its field {item.name} as a plain attribute. A new "
                    "default needs a type, as in `protected: int = 8`, and @dataclass(frozen=True)"
                )
        for name, limits in self.knobs().items():
            object.__setattr__(self, name, limits.check(name, getattr(self, name)))

    @classmethod
    def knobs(cls) -> dict[str, Knob]:
        found = {item.name: item for item in fields(cls) if item.init}
        return {name: _knob_of(cls, item) for name, item in found.items()}

    @property
    def label(self) -> str:
        """A short name for a legend, such as "Sink(4, 252)"."""
        values = ((getattr(self, name), limits) for name, limits in self.knobs().items())
        shown = [brief(value) for value, limits in values if not _is_first(value, limits.choices)]
        return type(self).__name__ + (f"({', '.join(shown)})" if shown else "")

    def describe(self) -> dict[str, Any]:
        """The name and the fields, as JSON would give them back."""
        values = {name: _as_json(getattr(self, name)) for name in self.knobs()}
        return {"name": type(self).__name__} | values

    def slider_value(self, name: str, groups: int) -> float:
        """Where a field's slider stands, on a model with `groups` key-value heads in all."""
        return np.max(getattr(self, name) or 0).item()  # a list per layer shows as its largest


def brief(value: Any) -> str:
    """A field's value within a label. An array or a function shows as its type alone."""
    plain = isinstance(value, Real | str | tuple | list | None)
    return str(value) if plain else getattr(value, "__name__", type(value).__name__)


def _is_first(value: Any, choices: tuple[Any, ...]) -> bool:
    return bool(choices) and value == choices[0]


def _knob_of(owner: type, item: Field[Any]) -> Knob:
    if "knob" in item.metadata:
        return item.metadata["knob"].fitted(item.default, item.type)
    # A subclass that only gives a field another default keeps its range.
    for base in owner.__mro__[1:]:
        earlier = vars(base).get("__dataclass_fields__", {}).get(item.name)
        if isinstance(earlier, Field) and "knob" in earlier.metadata:
            return earlier.metadata["knob"].fitted(item.default, item.type)
    return Knob(plain=True, real=isinstance(item.default, float) or item.type in (float, "float"))


def _as_json(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.describe()
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return repr(value)
