"""What a decoder does: it chooses each next token, and may try out guesses to do so.

Logits and hidden states lie on the model's device, and the work on them is done there.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from explorer.policies import Policy
from explorer.record.detail import Guesses
from explorer.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class Pass(Protocol):
    """A forward pass that has been tried out. See core/tried.py."""

    guesses: Guesses | None

    @property
    def tokens(self) -> list[int]: ...
    @property
    def logits(self) -> "Tensor": ...
    @property
    def states(self) -> "Tensor": ...
    @property
    def index(self) -> np.ndarray: ...


class Engine(Protocol):
    """The stream as a decoder sees it. See core/engine.py."""

    tokens: Any

    def __len__(self) -> int: ...
    @property
    def policy(self) -> Policy: ...
    @property
    def no_trees(self) -> str: ...
    def attempt(self, tokens: list[int], parents: list[int] | None = None) -> Pass: ...
    def has_positions_for(self, more: int) -> bool: ...
    def cached_hidden_states(self) -> "Tensor": ...


class Guessed(NamedTuple):
    """A token that has been through the model already, in a tree of guesses."""

    tree: Any  # a `Pass`
    node: int  # its index among the tree's tokens


# From the next token's scores [vocabulary] to that token. -1 says that none could be chosen. It is
# called once for each token, and the stream accepts that token before the next call.
Choose = Callable[["Tensor"], "int | Tensor | Guessed"]


@dataclass(frozen=True)
class Decoder(Settings, ABC):
    def check(self, policy: Policy) -> None:
        """Raise ValueError if this decoder cannot be exact under `policy`."""
        return

    def check_model(self, engine: Engine) -> None:
        """Raise ValueError if this decoder cannot be exact on the engine's model."""
        return

    def for_sample(self, number: int) -> "Decoder":
        """Return the decoder that writes one of several samples, counted from 0."""
        return self

    @abstractmethod
    def begin(self, engine: Engine) -> Choose:
        """Return what chooses the tokens of one stream."""


def require_decoder(decoder: object, policy: Policy, engine: Engine) -> Decoder:
    if not isinstance(decoder, Decoder):
        raise ValueError(f"decoder must be a decoder such as Greedy(), not {decoder!r}")
    decoder.check(policy)
    decoder.check_model(engine)
    return decoder


def lineage(parents: list[int]) -> np.ndarray:
    """Return [nodes, nodes], true where the second node is the first or one of its ancestors."""
    follows = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            follows[node] |= follows[parent]
    return follows
