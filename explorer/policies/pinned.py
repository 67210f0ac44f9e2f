from dataclasses import dataclass, field, replace
from typing import Any

from explorer.policies.base import Array, Policy, Rules
from explorer.policies.sink import Sink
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
        rules, name = self.rules, self.policy.label
        if rules.rereads:
            raise ValueError(f"{name} reads its window afresh, and so holds no token to pin")
        if rules.reuses_positions and rules.has_users_sees:
            raise ValueError(
                f"{name} has its own sees, so it is not known how its {rules.positions} position "
                'ids would count pinned tokens. Use positions="original", or Shifted around that'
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
        rules = replace(rules, pins=rules.pins | Tokens(self.tokens))
        if not rules.reuses_positions or rules.has_users_sees or not isinstance(rules.inner, Sink):
            return rules
        sink = _PinnedSink(rules.inner.sinks, rules.inner.window, rules.inner.positions, rules.pins)
        return replace(rules, inner=sink, position_ids=sink.position_ids)

    def sees(self, index: Array, origins: Array) -> Array:
        return self.policy.sees(index, origins) | self.rules.pins.has(origins)


@dataclass(frozen=True)
class _PinnedSink(Sink):
    """Sink's position ids, which count the pinned tokens among those that are held."""

    pins: Tokens = field(default_factory=Tokens)

    def evicted_before(self, index: Array, origins: Array) -> Array:
        end = origins.clip(max=index - self.window).clip(min=self.sinks)
        return end - self.sinks - self.pins.below(end) + self.pins.between(0, self.sinks)


def with_prompt(policy: Policy, length: int) -> Policy:
    """Return `policy` with the stream indices that "prompt" stands for."""
    around = [
        replace(x, tokens=range(length)) if isinstance(x, Pinned) and x.tokens == PROMPT else x
        for x in wrappers(policy)
    ]
    return wrapped(policy.unwrapped, around)
