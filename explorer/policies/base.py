"""What a cache policy can decide. Policies hold no state.

`index` is the stream index of a query and `origins` those of keys; the two broadcast. The cache
gives them as tensors on the device. The built-in policies use only operators that numpy has too,
so that the screen can ask them about a saved run without torch.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from explorer.policies.view import View
from explorer.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

STAND_IN_SINKS = 4  # sink mass is measured on this many first tokens where a policy has no sinks
DEFINED: WeakValueDictionary[str, type["Policy"]] = WeakValueDictionary()  # users', by name

Array: TypeAlias = Any  # of torch or numpy
Head: TypeAlias = tuple[int, int]  # a layer's number in the model, and one of its key-value heads


class ModelHeads(Protocol):
    """What a policy may ask about the model that it runs on."""

    @property
    def head_grid(self) -> list[list[Head]]:
        """[layers, groups]: whose keys lie behind each place of an array."""

    @property
    def copying_scores(self) -> np.ndarray:
        """[layers, groups]: how well each copies from far back."""


class FullHeads(NamedTuple):
    """The heads that keep everything."""

    heads: list[Head]
    places: list[list[int]]  # where they show in an array of [layers, groups]
    scores: np.ndarray | None = None  # [layers, groups], if the heads were chosen by these


class Allowance(NamedTuple):
    """How many keys the heads of one layer hold under a scoring policy."""

    capacity: int  # on average
    protected: int  # the newest, which always stay
    safeguard: float = 1  # the share of the capacity that is each head's own
    least: int = 1  # the smallest capacity with which the policy keeps its own rules

    @property
    def floor(self) -> int:
        """The keys that each head keeps. The rest of the budget goes to the best of any head."""
        # Rounded first, since 0.29 × 100 is 28.999… in floating point.
        return max(self.protected, int(round(self.safeguard * self.capacity, 6)))

    @property
    def even(self) -> bool:
        return self.floor == self.capacity


@dataclass(frozen=True)
class Policy(Settings):
    """The defaults keep every token, at its original position."""

    picker_group: ClassVar[str] = "By position"
    is_slow: ClassVar[bool] = False  # too slow to read whole texts, unless that is asked for

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.is_built_in():
            DEFINED[cls.__name__] = cls  # a notebook's cell that is run again replaces its class

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("explorer.policies.")

    @classmethod
    def sized(cls, tokens: int) -> Self:
        """Usual settings for a cache of about `tokens`, to compare policies at one size."""
        return cls()

    @classmethod
    def sized_for(cls, tokens: int, length: int) -> Self:
        """As `sized`, for a kind whose best settings depend on the `length` of the texts."""
        return cls.sized(tokens)

    @property
    def size(self) -> int | None:
        """The size that `sized` would be given for these settings."""
        return self.budget

    @property
    def budget(self) -> int | None:
        """The most tokens that a head holds between steps, on average. None if that grows."""
        return None

    @property
    def sink_count(self) -> int:
        return 0

    @property
    def no_guessing(self) -> str:
        """Why tokens cannot be tried out ahead of their turn, or "" if they can."""
        return ""

    def as_run(self, shiftable: bool) -> "Policy":
        """The policy that does the work, on a model whose keys can or cannot change position."""
        return self

    def sees(self, index: Array, origins: Array) -> Array:
        """Which earlier tokens a query may attend to. What the next one may not is evicted."""
        return origins <= index

    def arrival(self, index: Array) -> Array:
        """The position by which a token's key is rotated, once, as it enters the cache."""
        return index

    def position_ids(self, index: Array, origins: Array) -> Array:
        return origins

    def distances(self, index: Array, origins: Array) -> Array:
        """How far back each key lies, as a model's own sliding window counts it."""
        return index - origins

    def reach(self, tokens: int) -> int:
        """How many position ids a stream of this length uses."""
        return tokens

    # The rest answers the package, so that it need not ask which kind a policy is.

    @property
    def unwrapped(self) -> "Policy":
        """The policy inside any wrappers, such as `Quantized`."""
        return self

    @property
    def storage_bits(self) -> int | None:
        return None

    @property
    def position_scheme(self) -> str | None:
        """The name of its way of giving out position ids, if it has a choice of them."""
        return None

    @property
    def rereads(self) -> int | None:
        """How many tokens are read afresh for every query, if any are."""
        return None

    @property
    def evicts_by_position(self) -> bool:
        return type(self).sees is not Policy.sees

    @property
    def foreseeable(self) -> bool:
        """Whether `sees` alone says what every head holds, and is safe to ask at any time."""
        return self.is_built_in() and self.scoring_policy is None

    @property
    def scoring_policy(self) -> "ScoreBasedPolicy | None":
        return None

    @property
    def cuts_prompt(self) -> bool:
        """Whether the first feed is a prompt, which is evicted from once."""
        return self.scoring_policy is not None and self.scoring_policy.when == "prompt"

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        """One per layer under a scoring policy. `prompt` is its length, if it is being cut."""
        return []

    def full_heads_in(self, model: ModelHeads) -> FullHeads | None:
        """The heads that are exempt from `sees`, if the policy treats heads differently."""
        return None


@dataclass(frozen=True)
class ScoreBasedPolicy(Policy, ABC):
    """Evicts the keys with the lowest scores, down to `size` in each head.

    It has no fields, since each published method names its own. Users subclass `Scorer`.
    """

    picker_group = "By score, at every step"
    score_name: ClassVar[str] = "what the policy's score method gave it"
    by_votes: ClassVar[bool] = False  # the scores are pooled attention, and ties favour the old
    shares_between: ClassVar[str] = ""  # "layers" or "heads", if its own allowances are uneven

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.evicts_by_position and self.when == "step":
            raise ValueError(
                f"{type(self).__name__} has both sees and score; to drop a key first, score it -inf"
            )

    @property
    def when(self) -> str:
        """It evicts after every "step", or once after the "prompt"."""
        return "step"

    @property
    def protected(self) -> int:
        """How many of the newest keys stay whatever their score."""
        return 0

    @property
    @abstractmethod
    def size(self) -> int:
        """How many keys a head holds after an eviction, on average."""

    @abstractmethod
    def score(self, view: View) -> "Tensor":
        """[groups, keys]. The lowest go, and the oldest among equals."""

    @property
    def budget(self) -> int | None:
        return None if self.cuts_prompt else self.size

    def query_total(self, queries: "Tensor", origins: "Tensor") -> "Tensor | None":
        """What to add up of a chunk's unrotated queries, for `view.query_totals`."""
        return None

    @property
    def no_guessing(self) -> str:
        return "" if self.cuts_prompt else "what it evicts depends on each token before"

    @property
    def scoring_policy(self) -> "ScoreBasedPolicy":
        return self

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        return [Allowance(self.size, self.protected)] * layers
