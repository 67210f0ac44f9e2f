"""Shows a scorer the living keys of some heads, and checks what it makes of them."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from explorer.core.cache.spec import HeadRule
from explorer.core.cache.store import Vectors
from explorer.core.cache.user_code import call_policy
from explorer.core.plan import LayerPlan, Plan

_NEVER = torch.iinfo(torch.int64).max  # a stream index that sorts last


class Candidates:
    """All that the views of one layer in one pass may show: [groups, columns, …], in float32."""

    def __init__(
        self,
        plan: Plan,
        layer: LayerPlan,
        queries: Tensor,
        new: Vectors,
        totals: Tensor | None = None,
    ) -> None:
        """`queries` and `new` are the pass's, as in `LayerResult`. `totals` are the prompt's."""
        self.plan = plan
        self.layer = layer
        self.origins = layer.own(layer.columns.origins)
        calibration = plan.spec.calibration
        self.totals = calibration[layer.index] if calibration else totals
        self._new_queries = queries
        self._new = new

    @cached_property
    def queries(self) -> Tensor:
        """[groups, heads of a group, tokens, channels], rotated: some earlier ones, and the new."""
        queries = rotated(self._new_queries, self.layer)
        recent = self.plan.cache.recent.get(self.layer.index)
        if recent and recent.queries is not None:
            return torch.cat([recent.queries, queries], 2)
        return queries

    @cached_property
    def token_ids(self) -> Tensor:
        return self.plan.tokens_at(self.origins)

    @cached_property
    def stored(self) -> Vectors:
        return self.layer.columns.vectors(self.layer.store, self._new)

    @cached_property
    def keys(self) -> Tensor:
        return self.layer.store.key_storage.unpack(self.stored.keys).float()

    @cached_property
    def values(self) -> Tensor:
        return self.layer.store.value_storage.unpack(self.stored.values).float()

    @cached_property
    def unrotated_keys(self) -> Tensor:
        return self.layer.layer.rotary.rotation(-self.origins).apply(self.keys)

    def views(
        self,
        is_living: Tensor,
        parts: Sequence[tuple[slice, int]],
        token: int,
        previous: Tensor,
        attention: Callable[["KeyView"], Tensor],
    ) -> list["KeyView"]:
        """Return a view for each of `parts`: some heads, and how many living keys each holds.

        `is_living` and `previous` are [groups, columns]. `token` counts from the pass's first.
        """
        oldest_first = self.origins.where(is_living, _NEVER).argsort()
        return [
            KeyView(self, heads, oldest_first[heads, :count], token, previous, attention)
            for heads, count in parts
            if count
        ]


def level_heads(rules: list[HeadRule], counts: list[int]) -> list[tuple[slice, int]]:
    """Split a layer's heads into those that can share a view: all of them, or else each alone."""
    follow_one_policy = all(rule.policy is rules[0].policy for rule in rules)
    if follow_one_policy and len(set(counts)) == 1:
        return [(slice(0, len(counts)), counts[0])]
    return each_head(counts)


def each_head(counts: list[int]) -> list[tuple[slice, int]]:
    return [(slice(head, head + 1), count) for head, count in enumerate(counts)]


def rotated(queries: Tensor, layer: LayerPlan, last: int | None = None) -> Tensor:
    """Return a pass's queries, or its `last` few: [groups, heads of a group, tokens, channels]."""
    index = layer.columns.index
    by_token = queries.reshape(*queries.shape[:2], len(index), -1)
    tokens = slice(-last if last else 0, None)
    return layer.layer.rotary.rotation(index[tokens]).apply(by_token[:, :, tokens].float())


class KeyView:
    """What policies/view.py describes. Every tensor is the scorer's own copy."""

    def __init__(
        self,
        candidates: Candidates,
        heads: slice,
        living: Tensor,
        token: int,
        previous: Tensor,
        attention: Callable[["KeyView"], Tensor],
    ) -> None:
        """`living` [some groups, keys] are columns, and `previous` is by group and column."""
        self.heads = heads
        self.living = living
        self.rule = candidates.layer.rules[heads.start]
        self.layer = candidates.layer.layer.number
        self.groups = tuple(range(heads.start, heads.stop))
        self._candidates = candidates
        self._token = token
        self._previous = previous
        self._attention = attention

    def of_living(self, by_column: Tensor) -> Tensor:
        """[the layer's groups, columns] → [this view's groups, keys]"""
        return by_column[self.heads].gather(1, self.living)

    @property
    def owner(self) -> int:
        return self._candidates.plan.anatomy.owners.index(self._candidates.layer.index)

    @property
    def index(self) -> Any:
        return self._candidates.plan.arrivals.first + self._token

    @cached_property
    def previous(self) -> Tensor:
        return self.of_living(self._previous)

    @cached_property
    def origins(self) -> Tensor:
        return self.of_living(self._candidates.origins)

    @cached_property
    def token_ids(self) -> Tensor:
        return self.of_living(self._candidates.token_ids)

    @cached_property
    def keys(self) -> Tensor:
        return self._living_vectors(self._candidates.keys)

    @cached_property
    def unrotated_keys(self) -> Tensor:
        return self._living_vectors(self._candidates.unrotated_keys)

    @cached_property
    def values(self) -> Tensor:
        return self._living_vectors(self._candidates.values)

    @cached_property
    def queries(self) -> Tensor:
        return self._last_queries(1)[:, :, 0]

    @cached_property
    def recent_queries(self) -> Tensor:
        return self._last_queries(self.rule.voters)

    @cached_property
    def attention(self) -> Tensor:
        return self._attention(self)

    @cached_property
    def query_totals(self) -> Tensor:
        totals = self._candidates.totals
        if totals is None:
            raise ValueError(
                "query_totals needs a method query_total, and a prompt or a calibration"
            )
        return totals[self.heads].clone()

    @property
    def partners(self) -> Tensor:
        return self._candidates.layer.layer.rotary.partners(self.living.device).clone()

    def mean_rotation(self, positions: Iterable[int]) -> Tensor:
        rotary = self._candidates.layer.layer.rotary
        return rotary.rotation(self.living.new_tensor([*positions])).mean_matrix()

    def _last_queries(self, count: int) -> Tensor:
        queries = self._candidates.queries
        later_tokens = len(self._candidates.plan.arrivals) - self._token - 1
        end = queries.shape[2] - later_tokens
        return queries[self.heads, :, max(0, end - count) : end].clone()

    def _living_vectors(self, vectors: Tensor) -> Tensor:
        """[groups, columns, channels] → [this view's groups, keys, channels]"""
        # Whole vectors are copied several times faster than `gather` copies their channels.
        width = vectors.shape[1]
        heads = self.heads
        starts = torch.arange(heads.start * width, heads.stop * width, width, device=vectors.device)
        listed = vectors.flatten(0, 1).index_select(0, (self.living + starts[:, None]).flatten())
        return listed.view(*self.living.shape, -1)


def scores_of(view: KeyView) -> Tensor:
    """Ask the view's policy. The result is [groups, keys], in float32 unless that loses digits."""
    policy = view.rule.policy
    shape = view.living.shape
    device = view.living.device
    scores = call_policy(lambda: where(policy, view.layer), policy.score, view)
    if not isinstance(scores, Tensor) or scores.shape != shape:
        found = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else repr(type(scores))
        raise ValueError(
            f"{where(policy, view.layer)} must return a tensor of shape [groups, keys], here "
            f"{list(shape)}, but returned {found}"
        )
    if type(scores) is Tensor and scores.dtype is torch.float32 and scores.device == device:
        return scores
    is_wide = scores.dtype in (torch.float64, torch.int64, torch.int32)
    if scores.is_complex() or (is_wide and device.type == "mps" and scores.abs().max() > 2**19):
        raise ValueError(
            f"{where(policy, view.layer)} returned {scores.dtype}, which has no order here"
        )
    dtype = torch.float64 if is_wide and device.type != "mps" else torch.float32
    return scores.as_subclass(Tensor).to(device, dtype)


def updated(by_column: Tensor, views: Sequence[KeyView], scores: Sequence[Tensor]) -> Tensor:
    """Return a copy of a layer's scores [groups, columns], with each view's new ones."""
    dtype = by_column.dtype
    for own in scores:
        dtype = torch.promote_types(dtype, own.dtype)
    result = by_column.to(dtype, copy=True)
    for view, own in zip(views, scores, strict=True):
        result[view.heads].scatter_(1, view.living, own if own.dtype == dtype else own.to(dtype))
    return result


def where(policy: Any, layer: int, method: str = "score") -> str:
    return f"{policy.label}, layer {layer}: {method}"
