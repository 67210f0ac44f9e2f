from dataclasses import dataclass, replace
from typing import Self

from explorer.policies.base import Policy, Rules
from explorer.policies.numbering import Array
from explorer.settings import knob


@dataclass(frozen=True)
class Recompute(Policy):
    """Run the `window` tokens before each query afresh, from position 0.

    This is the slow, good baseline of StreamingLLM (arXiv 2309.17453). The engine rebuilds the
    cache for every token once the stream is longer than the window.
    """

    summary = "Reads the whole window afresh for every token. Good, but very slow."

    window: int = knob(256, "Newest tokens that the query sees", least=1, slider=1024)

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(tokens)

    @property
    def budget(self) -> int:
        return self.window

    @property
    def rules(self) -> Rules:
        return replace(super().rules, rereads=self.window)

    def sees(self, index: Array, origins: Array) -> Array:
        return origins >= index - self.window
