from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from explorer import checks
from explorer.policies.base import Head, ModelHeads, Policy, Rules
from explorer.policies.dense import Dense
from explorer.policies.numbering import Array
from explorer.settings import knob

_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples, modulo 1, spread most evenly


class FullHeads(NamedTuple):
    """The heads that keep everything."""

    heads: list[Head]
    entries: list[list[int]]  # where they show in an array of [layers, groups]
    scores: np.ndarray | None = None  # [layers, groups], if the heads were chosen by these


@dataclass(frozen=True)
class DuoAttention(Policy):
    """DuoAttention (arXiv 2410.10819): a few heads keep everything, the rest sinks and a window.

    `full_heads` lists (layer, group) pairs. A share, such as 0.25, stands for
    `retrieval_heads(model).top(0.25)`. Positions stay original.
    """

    picker_group = "By head"
    summary = "The heads that copy from far back keep everything; the rest keep sinks and a window."

    full_heads: Any = knob(0.25, "Share of the heads that keep everything", most=1, step=0.01)
    sinks: int = knob(4, "First tokens that are never evicted", slider=16)
    window: int = knob(252, "Newest tokens that the other heads see", least=1, slider=1024)

    def __post_init__(self) -> None:
        heads = self.full_heads
        listed = None if isinstance(heads, Real) else _pairs(heads)
        # The knob checks a share, so a list is kept out of its sight.
        object.__setattr__(self, "full_heads", heads if listed is None else 0)
        super().__post_init__()
        if listed is not None:
            object.__setattr__(self, "full_heads", listed)

    @classmethod
    def sized(cls, tokens: int) -> Self:
        sinks = min(4, tokens - 1)
        return cls(sinks=sinks, window=tokens - sinks)

    @classmethod
    def sized_for(cls, tokens: int, length: int) -> Self:
        """Return settings that spend a quarter of `tokens` on windows, the rest on full heads."""
        small = cls.sized(max(2, tokens // 4))
        share = max(0, tokens - small.size) / max(1, length - small.size)
        return replace(small, full_heads=round(min(share, 1), 2))

    @property
    def size(self) -> int:
        return self.sinks + self.window

    @property
    def budget(self) -> int | None:
        return None if self.full_heads else self.size

    @property
    def rules(self) -> Rules:
        return replace(super().rules, sinks=self.sinks, by_head=self._by_head)

    @property
    def label(self) -> str:
        heads = self.full_heads
        full = f"{len(heads)} heads" if isinstance(heads, tuple) else f"{100 * heads:g}%"
        return f"{type(self).__name__}({full}, {self.sinks}, {self.window})"

    def slider_value(self, name: str, groups: int) -> float:
        if name == "full_heads" and isinstance(self.full_heads, tuple):
            return len(self.full_heads) / groups if groups else 0
        return super().slider_value(name, groups)

    def sees(self, index: Array, origins: Array) -> Array:
        return (origins < self.sinks) | (origins >= index - self.window)

    def _by_head(self, model: ModelHeads) -> dict[Head, Policy]:
        every_head = (head for layer in model.head_grid for head in layer)
        policies: dict[Head, Policy] = dict.fromkeys(every_head, replace(self, full_heads=0))
        return policies | dict.fromkeys(self.full_heads_in(model).heads, Dense())

    def full_heads_in(self, model: ModelHeads) -> FullHeads:
        grid = model.head_grid
        scores = None
        heads = self.full_heads
        if not isinstance(heads, tuple):
            scores = model.copying_scores
            heads = top_heads(scores, grid, heads)
        sizes = {layer: group + 1 for in_layer in grid for layer, group in in_layer}
        for layer, group in heads:
            if group >= sizes.get(layer, 0):
                there = f"{len(sizes)} layers of {len(grid[0])} key-value heads"
                if sizes != dict.fromkeys(range(len(grid)), len(grid[0])):
                    there = f"these numbers of key-value heads by layer: {sizes}"
                raise ValueError(
                    f"full_heads lists ({layer}, {group}), but the model has {there}, "
                    "counted from 0"
                )
        entries = np.argwhere([[head in heads for head in in_layer] for in_layer in grid])
        return FullHeads(list(heads), entries.tolist(), scores)


def top_heads(scores: np.ndarray, grid: list[list[Head]], share: float) -> list[Head]:
    """Return the best `share` of the heads in `grid`, rounded to a whole number, best first.

    Trained patterns have many equal scores. Among those, the layers take turns, in an order that
    is spread over the model's depth.
    """
    turn = np.tril(scores[:, :, None] == scores[:, None, :]).sum(-1)
    spread = np.indices(scores.shape)[0] * _GOLDEN_RATIO % 1
    best_first = np.lexsort((spread.ravel(), turn.ravel(), -scores.ravel())).tolist()
    heads = [head for in_layer in grid for head in in_layer]
    ranked = list(dict.fromkeys(heads[index] for index in best_first))
    return ranked[: round(share * len(ranked))]


def _pairs(heads: Any) -> tuple[Head, ...]:
    try:
        pairs = {(checks.whole("", a, 0), checks.whole("", b, 0)) for a, b in heads}
    except (TypeError, ValueError):
        raise ValueError(
            f"full_heads must be a list of (layer, group) pairs or a share, not {heads!r:.80}"
        ) from None
    return tuple(sorted(pairs))
