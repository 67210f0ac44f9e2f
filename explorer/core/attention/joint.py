"""One attention for the single tokens of several streams, whose caches lie side by side.

To `Single`, the key-value heads of further streams are just further groups. So a layer's attention
takes as many operations for a whole cohort of streams as for one.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.attention.single import Single, single_layers
from explorer.core.cache.store import Vectors
from explorer.core.plan import Plan
from explorer.core.results import LayerResult


class Joint(NamedTuple):
    """One layer's attention for a cohort. Its result is a list of the streams' own."""

    single: Single
    streams: int

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        softcap: float | None,
        sink_logit: Tensor | None,
    ) -> tuple[Tensor, list[LayerResult]]:
        """Unrotated [heads or groups, streams, channels] → output [streams, heads, channels]."""
        query, key, value = (x.transpose(0, 1).flatten(0, 1)[:, None] for x in (query, key, value))
        if sink_logit is not None:
            sink_logit = sink_logit.flatten().repeat(self.streams)
        output, result = self.single.attend(query, key, value, scaling, softcap, sink_logit)
        return output.view(self.streams, -1, output.shape[-1]), self._split(result)

    def _split(self, result: LayerResult) -> list[LayerResult]:
        def by_stream(vectors: Vectors) -> list[Vectors]:
            return list(map(Vectors, *(each.chunk(self.streams) for each in vectors)))

        unrounded = by_stream(result.unrounded) if result.unrounded else [None] * self.streams
        queries = result.queries.chunk(self.streams)
        logits = result.logits.chunk(self.streams)
        return list(map(LayerResult, queries, by_stream(result.stored), unrounded, logits))


def joint_layers(plans: Sequence[Plan], vectors: Sequence[Vectors]) -> list[Joint]:
    """`plans` are those of a cohort's members, and `vectors` the cohort's."""
    # Most layers have the very same tensors, which are then joined only once.
    join = functools.cache(lambda *by_stream: torch.cat(by_stream))
    spread = functools.cache(lambda groups, *turns: torch.stack(turns).repeat_interleave(groups, 0))
    count = functools.cache(lambda groups, device: torch.arange(groups, device=device)[:, None])

    layers = []
    by_layer = zip(*map(single_layers, plans), strict=True)
    for singles, cached in zip(by_layer, vectors, strict=True):
        groups = len(singles[0].cached.keys)
        every_group = count(len(cached.keys), cached.keys.device)
        single = singles[0]._replace(
            cached=cached,
            free=(every_group, join(*(each.free[1] for each in singles))),
            is_anchor=join(*(each.is_anchor for each in singles)),
            bias=join(*(each.bias for each in singles)),
            key_turn=spread(groups, *(each.key_turn for each in singles)),
            query_turns=spread(groups, *(each.query_turns for each in singles)),
        )
        layers.append(Joint(single, len(plans)))
    return layers
