from abc import ABC
from dataclasses import dataclass, fields
from typing import Self

from explorer.policies.base import ScoreBasedPolicy
from explorer.settings import brief, knob


@dataclass(frozen=True)
class Scorer(ScoreBasedPolicy, ABC):
    """The base of a policy of your own: a frozen dataclass with a method `score(view)`."""

    capacity: int = knob(256, "Keys that a head holds", least=1, slider=1024)
    protected: int = knob(0, "Newest keys, which always stay", slider=128)
    when: str | int = knob(
        "step",
        "Evict after every token, once after the first feed, or every so many tokens",
        least=1,
        slider=256,
        choices=("step", "prompt"),
        or_whole=True,
    )

    def __post_init__(self) -> None:
        for name in self.knobs().keys() - Scorer.knobs().keys():
            if name == "name" or hasattr(Scorer, name):
                raise ValueError(f"every Scorer has a {name!r}; give your field another name")
        super().__post_init__()
        if self.protected > self.capacity:
            raise ValueError(
                f"protected ({self.protected}) cannot exceed capacity ({self.capacity}), "
                "which includes it"
            )

    @classmethod
    def sized(cls, tokens: int) -> Self:
        # If every key were protected, the scores would decide nothing.
        protected = cls.protected if cls.protected < tokens else tokens // 2
        return cls(capacity=tokens, protected=protected)

    @property
    def size(self) -> int:
        return self.capacity

    @property
    def label(self) -> str:
        """The capacity, and the fields that differ from their defaults."""
        values = ((item, brief(getattr(self, item.name))) for item in fields(self)[1:])
        changed = [f", {item.name}={text}" for item, text in values if text != brief(item.default)]
        return f"{type(self).__name__}({self.capacity}{''.join(changed)})"
