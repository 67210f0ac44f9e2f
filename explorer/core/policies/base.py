"""What a cache policy can decide. Policies hold no state, and work on numpy arrays.

`index` is the stream index of a query and `origins` those of keys; the two broadcast.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from explorer.core.settings import Settings
from explorer.record.parts import Selection

STAND_IN_SINKS = 4  # sink mass is measured on this many first tokens where a policy has no sinks


@dataclass(frozen=True)
class Policy(Settings):
    """The defaults keep every token, at its original position."""

    # Why tokens cannot be tried out ahead of their turn, or "" if they can.
    no_guessing: ClassVar[str] = ""

    @classmethod
    def sized(cls, tokens: int) -> Self:
        """Usual settings for a cache of about `tokens`, to compare policies at one size."""
        return cls()

    @property
    def size(self) -> int | None:
        """The size that `sized` would be given for these settings."""
        return self.budget

    @property
    def budget(self) -> int | None:
        """The most tokens that the cache holds between steps."""
        return None

    @property
    def sink_count(self) -> int:
        return 0

    def as_run(self, shiftable: bool) -> "Policy":
        """The policy that does the work, on a model whose keys can or cannot change position."""
        return self

    def sees(self, index: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Which earlier tokens a query may attend to. What the next one may not is evicted."""
        return origins <= index

    def arrival(self, index: np.ndarray) -> np.ndarray:
        """The position by which a token's key is rotated, once, as it enters the cache."""
        return index

    def position_ids(self, index: np.ndarray, origins: np.ndarray) -> np.ndarray:
        return origins

    def distances(self, index: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """How far back each key lies, as a model's own sliding window counts it."""
        return index - origins

    def reach(self, tokens: int) -> int:
        """How many position ids a stream of this length uses."""
        return tokens


@dataclass(frozen=True)
class ScoringPolicy(Policy, ABC):
    """Evicts the key with the lowest score after every step, and the oldest among equals."""

    no_guessing = "what it evicts depends on the attention of each token before"
    score_name: ClassVar[str]

    @property
    def protected(self) -> int:
        """How many of the newest keys stay whatever their score."""
        return 0

    @abstractmethod
    def score(self, scores: np.ndarray, attention: np.ndarray) -> np.ndarray:
        """One layer's new scores [groups, keys], from the old and the newest query's attention.

        `attention` is [groups, heads of a group, keys].
        """


@dataclass(frozen=True)
class PromptPolicy(Policy, ABC):
    """Evicts once, after the first feed."""

    @abstractmethod
    def voters(self, prompt: int, layers: int) -> np.ndarray:
        """[layers]: how many of the prompt's last queries vote; zeros if it is kept whole."""

    @abstractmethod
    def select(self, votes: np.ndarray, groups: int) -> Selection:
        """Choose from the voters' summed attention, [layers, heads, prompt]."""
