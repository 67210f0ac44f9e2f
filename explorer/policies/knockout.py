from dataclasses import dataclass, replace
from typing import Any

from explorer import checks
from explorer.policies.base import Knock, Rules
from explorer.policies.tokens import Tokens, indices_of, indices_text
from explorer.policies.wrapper import Change
from explorer.settings import knob

PARTS = ("key", "value")


@dataclass(frozen=True)
class Knockout(Change):
    """Any policy, in which the queries from `start` to before `stop` get nothing from `tokens`.

    layers, heads: the model's layer numbers, and query heads; by default all.
    part: "key" removes the tokens before the softmax. "value" leaves the attention as it is, but
        adds nothing for them.

    A query always sees itself. Nothing is evicted, and no position id changes.
    """

    summary = "Some tokens are knocked out."

    tokens: Any
    layers: Any = None
    heads: Any = None
    start: int = knob(0, "The first query that is changed")
    stop: int | None = knob(None, "The first query that is no longer changed")
    part: str = knob("key", "What is removed", choices=PARTS)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("tokens", "layers", "heads"):
            if (given := getattr(self, name)) is not None or name == "tokens":
                object.__setattr__(self, name, indices_of(name, given))
        if self.stop is not None:
            checks.whole("stop", self.stop, self.start)

    @property
    def label(self) -> str:
        parts = [indices_text(self.tokens)]
        if self.layers is not None:
            parts.append(f"layers {indices_text(self.layers)}")
        if self.heads is not None:
            parts.append(f"heads {indices_text(self.heads)}")
        if self.start:
            parts.append(f"from {self.start}")
        if self.stop is not None:
            parts.append(f"before {self.stop}")
        if self.part == "value":
            parts.append("value")
        return f"Knockout({self.policy.label}, {'; '.join(parts)})"

    @property
    def rules(self) -> Rules:
        rules = self.policy.rules
        heads = None if self.heads is None else Tokens(self.heads)
        knock = Knock(Tokens(self.tokens), self.layers, heads, self.start, self.stop, self.part)
        return replace(rules, knocks=(*rules.knocks, knock))
