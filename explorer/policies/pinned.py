from dataclasses import dataclass, replace
from typing import Any

from explorer.policies.base import Policy, Rules
from explorer.policies.numbering import Array, SinkNumbering
from explorer.policies.tokens import Tokens, indices_of, indices_text
from explorer.policies.wrapper import Change, wrapped, wrappers

PROMPT = "prompt"


@dataclass(frozen=True)
class Pinned(Change):
    """Any policy, which never evicts `tokens`: stream indices, or "prompt" for the first feed.

    They come on top of the policy's size, and a scorer's view leaves them out. Shifted position
    ids number all held keys in order. A model's own sliding window still drops them.
    """

    summary = "Pinned tokens are never evicted."

    tokens: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.tokens, str) and self.tokens == PROMPT):
            object.__setattr__(self, "tokens", indices_of('tokens (or "prompt")', self.tokens))
        if self.rules.rereads:
            raise ValueError(
                f"{self.policy.label} reads its window afresh, and so holds no token to pin"
            )

    @property
    def label(self) -> str:
        tokens = PROMPT if self.tokens == PROMPT else indices_text(self.tokens)
        return f"Pinned({self.policy.label}, {tokens})"

    @property
    def budget(self) -> int | None:
        rules = self.rules
        if rules.pins_prompt or (own := self.unwrapped.budget) is None:
            return None
        return own + rules.extra_pins()

    @property
    def rules(self) -> Rules:
        rules = self.policy.rules
        if self.tokens == PROMPT:
            return replace(rules, pins_prompt=True)
        pins = rules.pins | Tokens(self.tokens)
        if isinstance(rules.numbering, SinkNumbering):
            return replace(rules, pins=pins, numbering=replace(rules.numbering, pins=pins))
        return replace(rules, pins=pins)

    def sees(self, index: Array, origins: Array) -> Array:
        return self.policy.sees(index, origins) | self.rules.pins.has(origins)


def with_prompt(policy: Policy, length: int) -> Policy:
    """Return `policy` with the stream indices that "prompt" stands for, if it has that."""
    if not policy.rules.pins_prompt:
        return policy
    around = [
        replace(x, tokens=range(length)) if isinstance(x, Pinned) and x.tokens == PROMPT else x
        for x in wrappers(policy)
    ]
    return wrapped(policy.unwrapped, around)
