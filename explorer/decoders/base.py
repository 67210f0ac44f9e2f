"""What a decoder does: it tries tokens in a forward pass, and says which to keep.

Logits and hidden states lie on the model's device, and the work on them is done there.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from explorer.policies import Policy
from explorer.record.detail import Guesses
from explorer.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class Pass(Protocol):
    """A forward pass that has been tried out. See core/forward.py."""

    guesses: Guesses | None

    @property
    def tokens(self) -> list[int]: ...
    @property
    def logits(self) -> "Tensor": ...
    @property
    def states(self) -> "Tensor": ...
    @property
    def index(self) -> np.ndarray: ...
    def logits_at(self, row: int) -> "Tensor": ...


class Engine(Protocol):
    """The stream as a decoder sees it. See core/engine.py."""

    policy: Policy
    tokens: Any
    logits: "Tensor"

    def __len__(self) -> int: ...
    @property
    def no_trees(self) -> str: ...
    def attempt(self, tokens: list[int], parents: list[int] | None = None) -> Pass: ...
    def step(self, token: "int | Tensor") -> object: ...  # -1 says that none could be chosen
    def has_positions_for(self, more: int) -> bool: ...
    def cached_hidden_states(self) -> "Tensor": ...


# The next token's logits [vocabulary], given tokens that would follow the stream, and the
# model's own logits after them. A script's logits processors act here.
Adjust = Callable[[list[int], "Tensor"], "Tensor"]
# Each item names a row of a pass, which the engine accepts before it asks for the next.
Choices = Iterator[tuple[Any, int]]


@dataclass(frozen=True)
class Decoder(Settings, ABC):
    def check(self, policy: Policy) -> None:
        """Raise ValueError if this decoder cannot be exact under `policy`."""
        return

    def check_model(self, engine: Engine) -> None:
        """Raise ValueError if this decoder cannot be exact on the engine's model."""
        return

    @abstractmethod
    def choose(self, engine: Engine, adjust: Adjust) -> Choices:
        """Go on for ever; the engine stops asking."""


def require_decoder(decoder: object, policy: Policy, engine: Engine) -> Decoder:
    if not isinstance(decoder, Decoder):
        raise ValueError(f"decoder must be a decoder such as Greedy(), not {decoder!r}")
    decoder.check(policy)
    decoder.check_model(engine)
    return decoder


def lineage(parents: list[int]) -> np.ndarray:
    """[tokens, tokens]: true where the column is the row itself or comes before it in the tree."""
    follows = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents):
        if parent >= 0:
            follows[row] |= follows[parent]
    return follows
