"""What the attention of a chunk or a tree is made of, and its logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.attention.kernels import products
from explorer.core.cache.store import Vectors
from explorer.core.model.rotary import Rotation
from explorer.core.plan import LayerPlan, Plan


class Operands(NamedTuple):
    unrotated: Tensor  # [groups, heads of a group, tokens, channels]: the queries as they came
    queries: Tensor  # the same, rotated like their own keys, in float32
    stored: Vectors  # the pass's keys and values, as the cache would hold them
    unrounded: Vectors | None  # the same before a format rounded them, if that is recorded
    keys: Tensor  # [groups, columns, channels]
    values: Tensor


def operands_of(
    plan: Plan, layer: LayerPlan, query: Tensor, key: Tensor, value: Tensor
) -> Operands:
    """Rotate and round a layer's unrotated vectors, each [heads or groups, tokens, channels]."""
    store = layer.store
    rotation = plan.rotation(layer.layer, plan.stored_at)
    unrotated = query.unflatten(0, (len(key), -1))
    queries = store.key_storage.queries_for(rotation.apply(unrotated.float()))
    unrounded = Vectors(rotation.apply(key.float()).to(value.dtype), value)
    stored = store.pack(*unrounded)
    keys, values = store.unpack(layer.columns.vectors(store, stored))
    notes_rounding = plan.spec.format is not None and plan.needs.recorded
    return Operands(unrotated, queries, stored, unrounded if notes_rounding else None, keys, values)


def logits_of(queries: Tensor, keys: Tensor, scaling: float) -> Tensor:
    """[groups, heads of a group, tokens, channels] → [groups, heads of a group, tokens, keys]."""
    scaled = queries.flatten(1, 2) * scaling
    return products(scaled, keys).view(*queries.shape[:3], -1)


def shifted_logits(plan: Plan, layer: LayerPlan, operands: Operands, scaling: float) -> Tensor:
    """Return the logits of all of a pass's queries, with the layer's shift if it has one."""
    logits = logits_of(operands.queries, operands.keys, scaling)
    shift = layer.shift
    if shift is None:
        return logits
    front = logits[..., : shift.is_anchor.shape[-1]]
    anchors = operands.keys[:, : front.shape[-1]]
    if shift.key_offsets is not None:
        anchors = _rotation(plan, layer, shift.key_offsets).apply(anchors.float())
    to_shifted_id = _rotation(plan, layer, shift.query_ids).for_heads()
    queries = layer.store.key_storage.queries_for(to_shifted_id.apply(operands.unrotated.float()))
    is_anchor = layer.own(shift.is_anchor)[:, None]
    front.copy_(torch.where(is_anchor, logits_of(queries, anchors, scaling), front))
    return logits


def by_token(output: Tensor) -> Tensor:
    """[groups, heads of a group, tokens, channels] → [tokens, heads, channels], for the model."""
    return output.flatten(0, 1).transpose(0, 1).contiguous()


def _rotation(plan: Plan, layer: LayerPlan, by_row: Tensor) -> Rotation:
    if len(by_row) == 1:
        return plan.rotation(layer.layer, by_row)
    return layer.layer.rotary.rotation(layer.own(by_row))
