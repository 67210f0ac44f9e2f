"""The base of policies and decoders: frozen dataclasses whose fields describe themselves.

A field's `Knob` both checks its value and tells the page which control to draw for it.
"""

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Self

from explorer import checks


@dataclass(frozen=True)
class Knob:
    help: str
    least: float = 0
    most: float = math.inf
    slider: float = 0  # where the page's slider ends
    step: float = 1  # below 1 the value is a real number
    label: str = ""  # on the page, if the field's name would mislead
    choices: tuple[str, ...] = ()
    per_layer: bool = False
    optional: bool = False

    def check(self, name: str, value: Any) -> Any:
        if value is None and self.optional:
            return None
        if self.per_layer and isinstance(value, list | tuple) and value:
            return tuple(checks.whole(name, item, int(self.least)) for item in value)
        if self.choices:
            return checks.one_of(name, value, self.choices)
        if self.step < 1:
            return checks.number(name, value, self.least, self.most)
        return checks.whole(name, value, int(self.least))


def knob(default: Any, help: str, **limits: Any) -> Any:
    return field(default=default, metadata={"knob": Knob(help, **limits)})


@dataclass(frozen=True)
class Settings:
    summary: ClassVar[str]  # one plain sentence for the page

    def __new__(cls, *_: Any, **given: Any) -> Self:
        checks.keywords(cls.__name__, given, cls.knobs())
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, limits in self.knobs().items():
            object.__setattr__(self, name, limits.check(name, getattr(self, name)))

    @classmethod
    def knobs(cls) -> dict[str, Knob]:
        return {item.name: item.metadata["knob"] for item in fields(cls)}

    @property
    def label(self) -> str:
        """A short name for a legend, such as "Sink(4, 252)"."""
        knobs = self.knobs()
        shown = [
            str(value)
            for name, value in asdict(self).items()
            if value not in knobs[name].choices[:1]
        ]
        return type(self).__name__ + (f"({', '.join(shown)})" if shown else "")

    def describe(self) -> dict[str, Any]:
        """The name and the fields, as JSON would give them back."""
        values = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return {"name": type(self).__name__, **values}
