"""Shows a scorer the living keys of some heads, and checks what it makes of them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from explorer.core.cache.calling import call_policy
from explorer.core.cache.layer import LayerCache, Segment
from explorer.policies.base import ScoreBasedPolicy


class Candidates:
    """All the keys of one segment that its views may show: [groups, columns, …], in float32."""

    def __init__(
        self,
        cache: LayerCache,
        segment: Segment,
        origins: Tensor,
        queries: Tensor,
        index: Tensor,
        new: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`queries` [groups, heads of a group, tokens, channels] and `new` are the whole layer's.

        The queries are unrotated, and `index` [tokens] has their stream indices. `new` are the keys
        and values that are not in the cache yet, as stored.
        """
        self.number, self.rotary, self.origins = cache.layer.number, cache.layer.rotary, origins
        self._cache, self._segment, self._queries, self._new = cache, segment, queries, new
        self._index = index

    def query(self, token: int) -> Tensor:
        rotation = self.rotary.rotation(self._arrival(self._index[token, None]))
        by_token = self._queries.reshape(*self._queries.shape[:2], len(self._index), -1)
        return rotation.apply(self._segment.own(by_token[:, :, token]).float())

    @cached_property
    def keys(self) -> Tensor:
        return self._cache.key_storage.unpack(self._stored(0)).float()

    @cached_property
    def values(self) -> Tensor:
        return self._cache.value_storage.unpack(self._stored(1)).float()

    @cached_property
    def unrotated_keys(self) -> Tensor:
        return self.rotary.rotation(-self._arrival(self.origins)).apply(self.keys)

    def _arrival(self, index: Tensor) -> Tensor:
        table = self._segment.table
        return table.ask(table.rule.arrival, index)

    def _stored(self, part: int) -> Tensor:
        held = self._segment.stored()[part]
        return torch.cat([held, self._segment.own(self._new[part])], 1) if self._new else held


class KeyView:
    """What policies/view.py describes. Every tensor is the scorer's own copy."""

    query_totals: Tensor  # a prompt's view is given these
    owner: int  # and this: the layer's place among those that own keys

    def __init__(
        self,
        candidates: Candidates,
        columns: Tensor,
        index: int | Tensor,
        token: int,
        previous: Tensor,
        attention: Callable[[], Tensor],
    ) -> None:
        """`columns` [groups, keys] are the living ones, and `token` is the newest's in the pass."""
        self.layer, self._index, self.previous = candidates.number, index, previous
        self._candidates, self._columns = candidates, columns
        self._token, self._attention = token, attention

    @property
    def index(self) -> Any:
        return self._index if isinstance(self._index, int) else self._index.clone()

    @cached_property
    def origins(self) -> Tensor:
        return self._candidates.origins.gather(1, self._columns)

    @cached_property
    def keys(self) -> Tensor:
        return self._living(self._candidates.keys)

    @cached_property
    def unrotated_keys(self) -> Tensor:
        return self._living(self._candidates.unrotated_keys)

    @cached_property
    def values(self) -> Tensor:
        return self._living(self._candidates.values)

    @cached_property
    def queries(self) -> Tensor:
        return self._candidates.query(self._token)

    @cached_property
    def attention(self) -> Tensor:
        return self._attention()

    def mean_rotation(self, start: int, count: int) -> Tensor:
        positions = start + torch.arange(count, device=self._columns.device)
        return self._candidates.rotary.rotation(positions).mean_matrix()

    def _living(self, vectors: Tensor) -> Tensor:
        return vectors.gather(1, self._columns[..., None].expand(-1, -1, vectors.shape[-1]))


def scores_of(policy: ScoreBasedPolicy, view: KeyView) -> Tensor:
    """[groups, keys], in float32 unless the policy chose float64."""
    shape, device = view.previous.shape, view.previous.device
    scores = call_policy(lambda: where(policy, view.layer), policy.score, view)
    if not isinstance(scores, Tensor) or scores.shape != shape:
        found = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else repr(type(scores))
        raise ValueError(
            f"{where(policy, view.layer)} must return a tensor of shape [groups, keys], here "
            f"{list(shape)}, but returned {found}"
        )
    dtype = torch.float64 if scores.dtype == torch.float64 else torch.float32
    scores = scores if type(scores) is Tensor else scores.as_subclass(Tensor)
    return scores if (scores.dtype, scores.device) == (dtype, device) else scores.to(device, dtype)


def where(policy: ScoreBasedPolicy, layer: int) -> str:
    return f"{policy.label}, layer {layer}: score"


def not_a_number(policy: ScoreBasedPolicy, layer: int) -> ValueError:
    return ValueError(f"{where(policy, layer)} returned NaN, by which no key can be ranked")
