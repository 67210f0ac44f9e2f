"""What a cache policy can decide. Policies hold no state.

`index` is the stream index of a query and `origins` those of keys; the two broadcast. The cache
gives them as tensors on the device. The built-in policies use only operators that numpy has too,
so that the screen can ask them about a saved run without torch.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from explorer.policies.files import save_policy
from explorer.policies.formats import Format
from explorer.policies.numbering import Array, CacheOrder, Numbering, OwnIds, SinkNumbering
from explorer.policies.tokens import Indices, Tokens
from explorer.policies.view import View
from explorer.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from explorer.text.vocabulary import Vocabulary

ENDLESS = 2**62  # a stream length that no budget reaches
STAND_IN_SINKS = 4  # sink mass is measured on this many first tokens where a policy has no sinks
DEFINED: WeakValueDictionary[str, type["Policy"]] = WeakValueDictionary()  # users', by name
_OURS = "explorer.policies."

Head: TypeAlias = tuple[int, int]  # a layer's number in the model, and one of its key-value heads


class ModelHeads(Protocol):
    """What a policy may ask about the model that it runs on."""

    @property
    def head_grid(self) -> list[list[Head]]:
        """[layers, groups]: the head whose keys lie behind each entry of an array."""

    @property
    def copying_scores(self) -> np.ndarray:
        """[layers, groups]: how well each copies from far back."""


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


class Repetition(NamedTuple):
    """What the model reads after a prompt in order to repeat a piece of it. It is then dropped."""

    tokens: list[int]
    piece: range  # the stream indices that it repeats, and so scores
    sinks: int  # its attention is taken over so many first tokens, the piece and itself


class Knock(NamedTuple):
    """One `Knockout`. None stands for all layers, all heads or no end."""

    tokens: Tokens
    layers: Indices | None
    heads: Tokens | None
    start: int
    stop: int | None
    part: str

    @property
    def first_query(self) -> int:
        return max(self.start, self.tokens.indices[0] + 1) if self.tokens else ENDLESS

    def reaches(self, start: int, stop: int) -> bool:
        """Whether it may change any of the queries from `start` to before `stop`."""
        end = stop if self.stop is None else min(stop, self.stop)
        return max(start, self.first_query) < end


@dataclass(frozen=True)
class Policy(Settings):
    """The defaults keep every token, at its original position."""

    picker_group: ClassVar[str] = "By position"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.is_built_in():
            DEFINED[cls.__name__] = cls  # a notebook's cell that is run again replaces its class

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith(_OURS)

    @classmethod
    def sized(cls, tokens: int) -> Self:
        """Return usual settings for a cache of about `tokens`, to compare policies at one size."""
        return cls()

    @property
    def size(self) -> int | None:
        """The size that `sized` would be given for these settings."""
        return self.budget

    @property
    def budget(self) -> int | None:
        """The most tokens that a head holds between steps, on average. None if that grows."""
        return None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a built-in policy to a JSON file, for `open_policy`."""
        save_policy(self, path)

    def sees(self, index: Array, origins: Array) -> Array:
        """Return which tokens a query may attend to. Those that the next may not are evicted."""
        return origins <= index

    def arrival(self, index: Array) -> Array:
        """Return the position id that a token gets as it arrives."""
        return index

    def position_ids(self, index: Array, origins: Array) -> Array:
        """Return the ids at which a query sees its keys and itself. By default none changes."""
        return self.arrival(origins)

    def as_run(self, shiftable: bool) -> "Policy":
        """Return the policy that does the work, on a model whose keys can or cannot be shifted."""
        return self

    @property
    def unwrapped(self) -> "Policy":
        """The policy inside any wrappers, such as `Quantized`."""
        return self

    @property
    def parts(self) -> list["Policy"]:
        """The policies whose methods run in the cache: this one, or those that it is made of."""
        return [self]

    @property
    def has_users_code(self) -> bool:
        return not all(part.is_built_in() for part in self.parts)

    @property
    def evicts_by_position(self) -> bool:
        return any(type(part).sees is not Policy.sees for part in self.parts)

    @property
    def has_users_sees(self) -> bool:
        return not all(_is_ours(part.sees) for part in self.parts)

    @property
    def rules(self) -> "Rules":
        if _is_ours(self.position_ids) and _is_ours(self.arrival):
            return Rules(self)
        return Rules(self, numbering=OwnIds(self.position_ids))


@dataclass(frozen=True)
class Rules:
    """What a policy and its wrappers ask for, on any model.

    core/cache/spec.py turns this into what each head of one model does.
    """

    inner: Policy  # without its wrappers
    numbering: Numbering = field(default_factory=Numbering)
    positions: str | None = None  # the name of one of Sink's schemes, if `numbering` is that
    sinks: int = 0
    rereads: int | None = None  # how many tokens are read afresh for every query
    format: Format | None = None
    scorer: "ScoreBasedPolicy | None" = None
    # Gives each layer's allowance from the number of layers and the length of any prompt that
    # is cut, where a wrapper shares out the budget.
    allowances: Callable[[int, int | None], list[Allowance]] | None = None
    # Gives the policy that each head follows, where they do not all follow `inner`.
    by_head: Callable[[ModelHeads], dict[Head, Policy]] | None = None
    pins: Tokens = field(default_factory=Tokens)
    pins_prompt: bool = False  # the first feed will be among the pins, once its length is known
    knocks: tuple[Knock, ...] = ()

    @property
    def cuts_prompt(self) -> bool:
        """Whether the first feed is a prompt, which is evicted from once."""
        return self.scorer is not None and self.scorer.when == "prompt"

    @property
    def repeats_prompt(self) -> bool:
        return self.scorer is not None and self.scorer.repeats_prompt

    @property
    def needs_prompt(self) -> bool:
        """Whether it matters where the first feed ends."""
        return self.cuts_prompt or self.pins_prompt

    @property
    def period(self) -> int | None:
        """How many tokens lie between two cuts."""
        return self.scorer.when if self.scorer and isinstance(self.scorer.when, int) else None

    @property
    def renumbers(self) -> bool:
        return isinstance(self.numbering, CacheOrder)

    @property
    def foreseeable(self) -> bool:
        """Whether `sees` alone says what every head holds, and is safe to ask at any time."""
        return self.inner.is_built_in() and not (self.scorer or self.by_head or self.pins_prompt)

    @property
    def no_guessing(self) -> str:
        """Why tokens cannot be tried out ahead of their turn, or "" if they can."""
        if self.rereads:
            return "every token needs a cache of its own"
        if self.scorer and not self.cuts_prompt:
            return "what it evicts depends on each token before"
        if self.scorer and self.scorer.merges:
            return "it merges keys"
        if self.numbering.moves_keys:
            return "its position ids can change with every token"
        return ""

    @property
    def leading(self) -> int:
        """How many of the first tokens are sinks or pinned, if no other is pinned."""
        return SinkNumbering(self.sinks, 0, pins=self.pins).leading or 0

    def extra_pins(self, length: int = ENDLESS) -> int:
        """Return how many tokens of a stream of this length are pinned, beside the sinks."""
        return self.pins.between(self.sinks, length)

    def reach(self, tokens: int) -> int:
        """Return about how many position ids a stream of this length uses."""
        budget = self.inner.budget
        if budget and (self.numbering.is_bounded or self.rereads):
            return min(tokens, budget + self.extra_pins(tokens) + 1)
        return tokens


@dataclass(frozen=True)
class ScoreBasedPolicy(Policy, ABC):
    """Evicts the keys with the lowest scores, down to `size` in each head.

    It has no fields, since each published method names its own. Users subclass `Scorer`.
    """

    picker_group = "By score, at every step"
    score_name: ClassVar[str] = "what the policy's score method gave it"
    by_votes: ClassVar[bool] = False  # the scores are pooled attention, and ties favour the old
    shares_between: ClassVar[str] = ""  # "layers" or "heads", if its own allowances are uneven
    shares_across_layers: ClassVar[bool] = False  # the heads of all layers compete at its cut
    repeats_prompt: ClassVar[bool] = False  # its view's attention is that of `repetitions`
    scores_whole_layer: ClassVar[bool] = False  # all heads of a layer get the same scores
    # If `score` is decay × the previous score + the mean attention, a compiled scan can run it.
    scan_decay: ClassVar[float | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not _is_ours(cls.score):
            cls.scan_decay = None  # that of a base class describes another `score`

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.evicts_by_position and self.when != "prompt":
            raise ValueError(
                f"{type(self).__name__} has both sees and score; to drop a key first, score it -inf"
            )

    @property
    def when(self) -> str | int:
        """It evicts after every "step", once after the "prompt", or every so many tokens."""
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
        """Return a score for each key, [groups, keys]. The lowest go, the oldest among equals."""

    @property
    def budget(self) -> int | None:
        return None if self.when == "prompt" else self.size + (self.rules.period or 1) - 1

    @property
    def merges(self) -> bool:
        return callable(getattr(self, "merge", None))

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        """Return each layer's allowance. `prompt` is the length of one that is to be cut."""
        return [Allowance(self.size, self.protected)] * layers

    def query_total(self, queries: "Tensor", origins: "Tensor", partners: "Tensor") -> Any:
        """Return what to add up of some unrotated queries, for `view.query_totals`."""
        return None

    def repetitions(self, prompt: Sequence[int], vocabulary: "Vocabulary") -> list[Repetition]:
        """Return what the model reads before the prompt is cut, if `repeats_prompt` is set."""
        return []

    def calibration_text(self) -> str | Sequence[int] | None:
        """Return the text whose queries `query_total` is given, in place of the prompt's."""
        return None

    @property
    def rules(self) -> Rules:
        return replace(super().rules, scorer=self)


def _is_ours(method: Any) -> bool:
    return str(method.__module__).startswith(_OURS)
