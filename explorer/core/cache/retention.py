"""Which keys the rows of a table keep as they age, and how many they are expected to hold.

A *row* stands for the key-value heads that always hold the same tokens. Under a policy that scores
keys, each head has a row. Otherwise all heads that follow the same policy share one.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from explorer.core.cache import user_code
from explorer.core.cache.spec import HeadRule, Spec, Timing
from explorer.core.model.anatomy import Layer
from explorer.policies.base import ENDLESS


class Retention:
    """The part of a table that never changes. Arrays are by row."""

    def __init__(self, spec: Spec, layers: list[int], start: int) -> None:
        """`layers` are the indices of the table's layers. Stream index `start` has position 0."""
        self.spec = spec
        self.layers = layers
        self.start = start
        self.layer: Layer = spec.anatomy.layers[layers[0]]  # the others are of its kind
        self.window = own_window(spec, layers[0])

        heads = [head for layer in layers for head in spec.heads[layer]]
        if spec.timing is Timing.NEVER:
            by_policy = {id(head.policy): head for head in heads}
            row_of = {name: row for row, name in enumerate(by_policy)}
            self.rules: list[HeadRule] = list(by_policy.values())
            rows = np.array([row_of[id(head.policy)] for head in heads])
        else:
            self.rules = heads
            rows = np.arange(len(heads))
        self.head_rows = rows.reshape(len(layers), -1)  # [layers, groups]

        self._reach = self.window - 1 if self.window else ENDLESS
        self.limit = np.minimum([rule.limit for rule in self.rules], self._reach)

    @property
    def expires(self) -> bool:
        """Whether keys leave as they age."""
        return self.window is not None or self.spec.expires

    @property
    def competes(self) -> bool:
        return self.rules[0].competes

    @cached_property
    def follows_one_policy(self) -> bool:
        return all(rule.policy is self.rules[0].policy for rule in self.rules)

    @cached_property
    def whole_tokens(self) -> int:
        """How many tokens of a stream are sure to see all those before them."""
        return 0 if self.spec.has_users_sees else int(self.limit.min()) + 1

    @cached_property
    def capacities(self) -> Tensor:
        return self._on_device([rule.capacity for rule in self.rules])

    @cached_property
    def floors(self) -> Tensor:
        return self._on_device([rule.floor for rule in self.rules])

    @cached_property
    def protected(self) -> Tensor:
        return self._on_device([rule.protected for rule in self.rules])

    def of_layer(self, by_row: Tensor, place: int) -> Tensor:
        """Return the rows of the heads of `layers[place]`. One row stands for all, and stays."""
        if by_row.shape[0] == 1:
            return by_row
        if self.spec.timing is Timing.NEVER:
            return by_row[self._head_rows[place]]
        groups = self.layer.groups
        return by_row[place * groups : (place + 1) * groups]

    def of_heads(self, by_row: Tensor) -> Tensor:
        """Return a tensor by row as one with an entry for each head of each layer."""
        if by_row.shape[0] == 1:
            return by_row.expand(self.head_rows.size, *by_row.shape[1:])
        return by_row[self._head_rows.flatten()] if self.spec.timing is Timing.NEVER else by_row

    def policy_sees(self, index: Tensor, origins: Tensor) -> Tensor:
        """Return whether the policy lets queries see keys. `origins` is by row, or has one."""
        if self.follows_one_policy or not self.spec.expires:
            seen = user_code.sees(self.rules[0].policy, index, origins)
        else:
            by_row = origins.expand(len(self.rules), *origins.shape[1:]).split(1)
            pairs = zip(self.rules, by_row, strict=True)
            seen = torch.cat([user_code.sees(rule.policy, index, own) for rule, own in pairs])
        return seen | self.spec.pins.has(origins) if self.spec.pins else seen

    def sees(self, index: Tensor, origins: Tensor) -> Tensor:
        """Return whether both the policy and the model's own window let queries see keys."""
        seen = self.policy_sees(index, origins)
        if not self.window:
            return seen
        distances = self.spec.numbering.distances
        span: int | Tensor = self.window
        if self.layer.chunked:
            position = distances(index, torch.zeros_like(index)) - self.start
            span = position % self.window + 1
        return seen & (distances(index, origins) < span)

    def most(self, length: int = ENDLESS) -> np.ndarray:
        """Return `limit`, with the pinned tokens of a stream of this length."""
        return np.minimum(self.limit + self.spec.extra_pins(length), self._reach)

    @cached_property
    def ceiling(self) -> np.ndarray:
        """The most tokens that each row can hold. One that competes can pass its limit."""
        return np.full(len(self.rules), self._reach) if self.competes else self.most()

    def most_held(self, length: int) -> np.ndarray:
        """Return how many tokens each row is expected to hold at most, in a stream so long."""
        most = self.most(length)
        if self.spec.has_users_sees and (most >= ENDLESS).any():
            origins = torch.arange(length, device=self.layer.device)
            queries = origins[-512:, None] + 1  # a rule may hold more just before the end
            seen = self.sees(queries, origins[None, None]) & (origins < queries)
            most = np.minimum(most, seen.sum(-1).amax(-1).numpy(force=True))
        return np.minimum(most, length)

    def pinned(self, length: int) -> int:
        """Return how many pinned tokens each row holds after `length` tokens."""
        if not self.spec.pins:
            return 0
        reach = int(self.dense_count(np.array(length - 1))) if self.window else length
        return self.spec.pins.between(length - reach, length)

    def dense_count(self, index: np.ndarray) -> np.ndarray:
        """Return how many tokens a row would hold after each step, if the policy evicted none."""
        window = self.layer.native_window
        if not window:
            return index + 1
        return (index + 1) % window if self.layer.chunked else np.minimum(index + 1, window - 1)

    @cached_property
    def _head_rows(self) -> Tensor:
        return self._on_device(self.head_rows)

    def _on_device(self, numbers: list[int] | np.ndarray) -> Tensor:
        return torch.tensor(numbers, device=self.layer.device)


def own_window(spec: Spec, index: int) -> int | None:
    """Return a layer's own window, in stream indices.

    Where the ids count a head's keys, the model's window counts keys too. That can be followed
    only if either the window or the policy does all the evicting.
    """
    layer = spec.anatomy.layers[index]
    window = layer.native_window
    if not (window and spec.numbering.moves_keys and spec.numbering.is_bounded):
        return window
    heads = spec.heads[index]
    if widest(heads) + spec.extra_pins() < window:
        return None  # no id gets that far
    scores_again = spec.timing in (Timing.EACH_TOKEN, Timing.PERIOD)
    if scores_again and min(head.capacity for head in heads) >= window - 1 and not layer.chunked:
        return window  # no key is ever evicted by its score
    raise ValueError(
        f"Shifted cannot number the keys of {spec.policy.unwrapped.label} in layer {layer.number}, "
        f"where the model has a window of its own of {window} tokens; use a cache that fits in "
        'that, or original position ids (for a Sink of your own, positions="original")'
    )


def widest(heads: list[HeadRule]) -> int:
    """Return the most keys that any of a layer's heads can hold, beside the pinned ones."""
    limits = [head.limit for head in heads]
    return min(ENDLESS, sum(limits) if heads[0].competes else max(limits))
