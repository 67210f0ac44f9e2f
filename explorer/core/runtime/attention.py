"""The one attention function, which every policy, decoder and model family goes through.

It changes nothing. `columns` are a segment's places followed by the tokens of the pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.cache.storage import Storage
from explorer.core.model.rotary import Rotation


class SegmentInputs(NamedTuple):
    """The cache of some of a layer's key-value heads. Axes of length 1 broadcast."""

    keys: Tensor  # [groups, places, width], rotated, as stored
    values: Tensor  # [groups, places, width], as stored
    is_sink: Tensor  # [groups, 1, 1, the first few columns], bool: no sink lies beyond these
    bias: Tensor  # [groups, heads of a group, tokens, columns]: -inf hides a key
    picks: Tensor | None  # which of the layer's groups these are; None is all


class LayerResult(NamedTuple):
    queries: Tensor  # [groups, heads of a group, tokens, channels], unrotated
    keys: Tensor  # [groups, tokens, width], rotated, as stored
    values: Tensor  # [groups, tokens, width], as stored
    # Per segment, [groups, heads of a group, recorded tokens, columns]. A learned sink comes last.
    logits: tuple[Tensor, ...]
    top_logit: Tensor  # [groups, heads of a group, recorded tokens]
    top_share: Tensor  # like `top_logit`: the attention that it gets
    sink_mass: Tensor  # [groups, heads of a group, tokens]


class LayerInputs(NamedTuple):
    """What one layer needs for one pass."""

    segments: tuple[SegmentInputs, ...]
    key_storage: Storage
    value_storage: Storage
    rotation: Rotation
    # [rotations, 1, 1, tokens, channels]: `rotation`, then that towards the sinks if it differs.
    query_rotations: Rotation
    recorded: slice | None  # the tokens whose logits are returned; None is all
    # Queries, new keys and values, and each segment's logits → which columns each token sees.
    evict: Callable[[Tensor, Tensor, Tensor, list[Tensor]], list[Tensor | None]] | None = None

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        softcap: float | None,
        sink_logit: Tensor | None,
    ) -> tuple[Tensor, LayerResult]:
        return attend(self, query, key, value, scaling, softcap, sink_logit)


def attend(
    inputs: LayerInputs,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scaling: float,
    softcap: float | None = None,
    sink_logit: Tensor | None = None,
) -> tuple[Tensor, LayerResult]:
    """Unrotated [heads or groups, tokens, channels] → output [tokens, heads, channels]."""
    query = query.view(key.shape[0], -1, *query.shape[1:])
    stored_key = inputs.key_storage.pack(inputs.rotation.apply(key.float()).to(value.dtype))
    stored_value = inputs.value_storage.pack(value)
    key, value = inputs.key_storage.unpack(stored_key), inputs.value_storage.unpack(stored_value)
    # Logits are float32 whatever the model's precision: some models' overflow or lose all
    # their digits in half precision.
    turned = inputs.query_rotations.apply(query.float() * scaling).unbind()
    logits = [_logits(inputs, part, turned, key, softcap, sink_logit) for part in inputs.segments]
    if inputs.evict:
        seen = inputs.evict(query, stored_key, stored_value, logits)
        for own, visible in zip(logits, seen, strict=True):
            if visible is not None:
                own[..., : visible.shape[-1]].masked_fill_(~visible[:, None], -torch.inf)

    parts = [_mix(inputs, *each, value) for each in zip(inputs.segments, logits, strict=True)]
    output, top_logit, top_share, sink_mass = _joined(inputs.segments, [p[1:] for p in parts])
    recorded = tuple(part[0] for part in parts)
    result = LayerResult(query, stored_key, stored_value, recorded, top_logit, top_share, sink_mass)
    return output.view(-1, *value.shape[1:]).transpose(0, 1).contiguous(), result


def _own(segment: SegmentInputs, by_group: Tensor) -> Tensor:
    return by_group if segment.picks is None else by_group[segment.picks]


def _logits(
    inputs: LayerInputs,
    segment: SegmentInputs,
    queries: tuple[Tensor, ...],
    key: Tensor,
    softcap: float | None,
    sink_logit: Tensor | None,
) -> Tensor:
    """[groups, heads of a group, tokens, columns]"""
    learned = None if sink_logit is None else sink_logit.float().view(len(key), -1, 1, 1)
    key, held = _own(segment, key), inputs.key_storage.unpack(segment.keys)

    def products(query: Tensor, *keys: Tensor) -> Tensor:
        rows = _own(segment, query).flatten(1, 2)
        parts = [torch.bmm(rows, part.float().mT) for part in keys]
        joined = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        return joined.view(rows.shape[0], *query.shape[1:3], -1)

    logits = products(queries[0], held, key)
    if len(queries) > 1:
        # Shifting moves the window towards the sinks. Turning the query back by as much has the
        # same effect on the sinks' logits, so that no cached key is ever rotated again.
        span, places = segment.is_sink.shape[-1], held.shape[1]
        start = (held[:, :span],) if span <= places else (held, key[:, : span - places])
        front = logits[..., :span]
        front.copy_(torch.where(segment.is_sink, products(queries[1], *start), front))
    if softcap:
        logits = torch.tanh(logits / softcap) * softcap
    logits += segment.bias
    if learned is None:
        return logits
    return torch.cat([logits, _own(segment, learned).expand(*logits.shape[:3], 1)], -1)


def _mix(
    inputs: LayerInputs, segment: SegmentInputs, logits: Tensor, value: Tensor
) -> tuple[Tensor, ...]:
    """A segment's recorded logits, its output, and the last three fields of `LayerResult`."""
    places, tokens = segment.values.shape[1], value.shape[1]
    shares = logits.softmax(-1)
    attention = shares if shares.shape[-1] == places + tokens else shares[..., :-1]
    to_held, to_new = attention.to(value.dtype).flatten(1, 2).split_with_sizes([places, tokens], -1)
    output = torch.bmm(to_new, _own(segment, value))
    output.baddbmm_(to_held, inputs.value_storage.unpack(segment.values))
    sink_mass = (shares[..., : segment.is_sink.shape[-1]] * segment.is_sink).sum(-1)
    if inputs.recorded:
        shares = shares[:, :, inputs.recorded]
        logits = logits[:, :, inputs.recorded].clone()  # a view would keep the rest alive
    return logits, output, logits.amax(-1), shares.amax(-1), sink_mass


def _joined(
    segments: tuple[SegmentInputs, ...], parts: list[tuple[Tensor, ...]]
) -> tuple[Tensor, ...]:
    """The segments' tensors, as tensors over all of the layer's groups."""
    if len(segments) == 1:
        return parts[0]
    order = torch.cat([each.picks for each in segments if each.picks is not None]).argsort()
    return tuple(torch.cat(like)[order] for like in zip(*parts, strict=True))
