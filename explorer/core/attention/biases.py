"""What changes a layer's logits beside its mask: ALiBi's slopes, and knock-outs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from explorer.core.plan import LayerPlan
from explorer.core.shift import seen_ids
from explorer.policies.base import Knock


def slope_bias(layer: LayerPlan) -> Tensor | None:
    """Return ALiBi's [groups, heads of a group, queries, columns], if the model has it."""
    if layer.store.slopes is None:
        return None
    columns = layer.columns
    if layer.shift is None:
        query_ids = columns.retention.spec.numbering.stored_at(columns.index)[None]
    else:
        query_ids = layer.own(layer.shift.query_ids)
    distances = layer.own(seen_ids(columns, layer.shift)) - query_ids[:, :, None]
    return layer.store.slopes * distances[:, None]


def knocked_out(knocks: Sequence[Knock], part: str, layer: LayerPlan, heads: int) -> Tensor | None:
    """Return which queries lose the `part` ("key" or "value") of which keys, if any do.

    The result is [groups or 1, heads of a group or 1, queries, columns].
    """
    columns = layer.columns
    found = None
    for knock in knocks:
        if knock.part != part:
            continue
        index = columns.index[:, None]
        origins = layer.own(columns.distinct(columns.origins))[:, None, None]
        hit = knock.tokens.has(origins) & (origins < index) & (index >= knock.start)
        if knock.stop is not None:
            hit &= index < knock.stop
        if knock.heads is not None:
            every_head = torch.arange(heads, device=index.device).view(layer.layer.groups, -1, 1, 1)
            hit = hit & knock.heads.has(every_head)
        found = hit if found is None else found | hit
    return found
