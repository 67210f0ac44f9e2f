"""The attention of a single token, in as few operations as can be.

Its key and value go into a free column of the cache. Whatever can wait is left until all layers
have run, and is then done for all of them at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.attention.biases import slope_bias
from explorer.core.attention.kernels import cast, finished, mixed, products
from explorer.core.cache.columns import Columns
from explorer.core.cache.storage import Storage
from explorer.core.cache.store import PAGE, Pages, Vectors
from explorer.core.plan import LayerPlan, Plan
from explorer.core.results import LayerResult
from explorer.core.shift import Shift


class Single(NamedTuple):
    """One layer's attention in one step. It holds nothing that compiled code could not be given."""

    cached: Vectors  # as in `Store`
    pages: Pages | None
    key_storage: Storage
    value_storage: Storage
    free: tuple[Tensor, Tensor]  # each [groups, 1]: where the token goes in `cached`
    is_anchor: Tensor  # [groups, 1, columns]: where the shifted query's logit counts
    bias: Tensor  # [groups, 1 or heads of a group, columns]: -inf hides a key
    key_turn: Tensor  # [channels, channels]: the rotation, as a matrix
    query_turns: Tensor  # the same, and beside it the shifted query's if there is a shift

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        softcap: float | None,
        sink_logit: Tensor | None,
    ) -> tuple[Tensor, LayerResult]:
        """Unrotated [heads or groups, 1, channels] → output [1, heads, channels]."""
        groups, _, channels = key.shape
        unrounded = Vectors(cast(cast(key) @ self.key_turn, value.dtype), value)
        stored = Vectors(self.key_storage.pack(unrounded.keys), self.value_storage.pack(value))
        self.cached.keys.index_put_(self.free, stored.keys)
        self.cached.values.index_put_(self.free, stored.values)

        query = query.reshape(groups, -1, channels)
        queries = cast(query) @ self.query_turns
        is_shifted = queries.shape[-1] > channels
        if is_shifted:  # each head's two queries become neighbours
            queries = queries.view(groups, -1, channels)
        logits = self._products(self.key_storage.queries_for(queries).mul_(scaling))
        if is_shifted:
            plain, shifted = logits.view(groups, -1, 2, logits.shape[2]).unbind(2)
            logits = torch.where(self.is_anchor, shifted, plain)
        logits = finished(logits, self.bias, softcap, sink_logit)

        shares = logits.softmax(-1)
        output = self._mixed(shares if sink_logit is None else shares[..., :-1])
        is_rounded = stored.keys is not unrounded.keys
        result = LayerResult(query, stored, unrounded if is_rounded else None, logits)
        return output.view(1, -1, value.shape[-1]), result

    def _products(self, queries: Tensor) -> Tensor:
        """[groups, queries, channels] → [groups, queries, columns]"""
        keys = self.key_storage.unpack(self.cached.keys)
        if self.pages is None:
            return products(queries, keys)
        by_page = products(queries[self.pages.head], keys)
        return by_page[self.pages.of_head].transpose(1, 2).flatten(2)

    def _mixed(self, shares: Tensor) -> Tensor:
        """Return the heads' outputs, given their `shares` [groups, heads of a group, columns]."""
        values = self.value_storage.unpack(self.cached.values)
        pages = self.pages
        if pages is None:
            return mixed(shares, values)
        by_page = mixed(shares.unflatten(2, (-1, PAGE))[pages.head, :, pages.number], values)
        # A product sums each head's pages in a fixed order, which `index_add` does not on CUDA.
        return mixed(pages.membership[None], by_page.view(1, len(by_page), -1))


class _ByLayer(NamedTuple):
    """A table's tensors, which are made once and then split between its stores."""

    groups: Tensor  # [groups, 1]: 0, 1, 2…
    free: list[Tensor]
    is_anchor: list[Tensor]
    bias: list[Tensor]

    @classmethod
    def of(cls, columns: Columns, shift: Shift | None) -> "_ByLayer":
        stores, groups = columns.retention.head_rows.shape

        def split(by_row: Tensor) -> list[Tensor]:
            if len(by_row) == 1:
                return [by_row.expand(groups, *by_row.shape[1:]).contiguous()] * stores
            return list(columns.retention.of_heads(by_row).contiguous().split(groups))

        is_free = (columns.expiry == 0)[:, None]  # what the token may not see has been evicted
        return cls(
            groups=torch.arange(groups, device=is_free.device)[:, None],
            free=split(columns.free),
            is_anchor=split(is_free if shift is None else shift.is_anchor),  # unread with no shift
            bias=split(torch.where(is_free, -torch.inf, 0.0)),
        )


def single_layers(plan: Plan) -> list[Single]:
    tables = [_ByLayer.of(*pair) for pair in zip(plan.columns, plan.shifts, strict=True)]
    turns: dict[object, tuple[Tensor, Tensor]] = {}
    layers = []
    for layer, home in zip(plan.layers, plan.cache.homes, strict=True):
        table = tables[home.table]
        store = layer.store
        kind = layer.layer.rotary, layer.layer.device
        if kind not in turns:
            turns[kind] = _turns(plan, layer)
        key_turn, query_turns = turns[kind]
        bias = table.bias[home.place]
        if (slopes := slope_bias(layer)) is not None:
            bias = bias + slopes[:, :, 0]
        single = Single(
            cached=store.vectors,
            pages=store.pages,
            key_storage=store.key_storage,
            value_storage=store.value_storage,
            free=store.locate(table.free[home.place], table.groups),
            is_anchor=table.is_anchor[home.place],
            bias=bias,
            key_turn=key_turn,
            query_turns=query_turns,
        )
        layers.append(single)
    return layers


def _turns(plan: Plan, layer: LayerPlan) -> tuple[Tensor, Tensor]:
    """Return a layer's `key_turn` and `query_turns`."""
    ids = plan.stored_at.to(layer.layer.device)
    if layer.shift is not None:
        ids = torch.cat([ids, layer.shift.query_ids[0]])
    matrices = layer.layer.rotary.rotation(ids[:, None]).matrices().unbind()
    return matrices[0], torch.cat(matrices, 1)
