"""The attention of a chunk or a tree, with its weights, for every policy and model family.

It changes nothing. `columns` are a segment's places followed by the tokens of the pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.attention.kernels import mixed, products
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
    evict: Callable[[Tensor, Tensor, Tensor, list[Tensor]], list[Tensor]] | None = None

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

    def stored(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The pass's keys and values, as the cache would hold them."""
        rotated = self.rotation.apply(key.float()).to(value.dtype)
        return self.key_storage.pack(rotated), self.value_storage.pack(value)

    def columns(self, segment: SegmentInputs, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A segment's keys and values [groups, columns, channels], given the pass's as stored."""
        keys = torch.cat([segment.keys, own(segment.picks, key)], 1)
        values = torch.cat([segment.values, own(segment.picks, value)], 1)
        return self.key_storage.unpack(keys), self.value_storage.unpack(values)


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
    key, value = inputs.stored(key, value)
    turned = inputs.query_rotations.apply(query.float() * scaling)
    learned = None if sink_logit is None else sink_logit.float().view(len(key), -1, 1, 1)
    logits, values = [], []
    for segment in inputs.segments:
        own_keys, own_values = inputs.columns(segment, key, value)
        raw = raw_logits(segment, turned, own_keys)
        logits.append(finished(raw, segment.bias, softcap, learned, segment.picks))
        values.append(own_values)
    if inputs.evict:
        for each, seen in zip(logits, inputs.evict(query, key, value, logits), strict=True):
            each[..., : seen.shape[-1]].add_(torch.where(seen, 0.0, -torch.inf)[:, None])

    parts = [_mix(inputs, *each) for each in zip(inputs.segments, logits, values, strict=True)]
    return layer_outputs(inputs, (query, key, value), parts)


def raw_logits(segment: SegmentInputs, turned: Tensor, keys: Tensor) -> Tensor:
    """Queries [rotations, groups, heads of a group, tokens, channels] → the last two by columns."""

    def of(rotation: int, some: Tensor) -> Tensor:
        queries = own(segment.picks, turned[rotation])
        return products(queries.flatten(1, 2), some).view(*queries.shape[:3], -1)

    logits = of(0, keys)
    if len(turned) > 1:
        # Shifting moves the window towards the sinks. Turning the query back by as much has the
        # same effect on the sinks' logits, so that no cached key is ever rotated again.
        span = segment.is_sink.shape[-1]
        front = logits[..., :span]
        front.copy_(torch.where(segment.is_sink, of(1, keys[:, :span]), front))
    return logits


def finished(
    logits: Tensor,
    bias: Tensor,
    softcap: float | None,
    learned: Tensor | None,
    picks: Tensor | None,
) -> Tensor:
    """Capped and masked, and followed by the logit of a model's `learned` sink."""
    if softcap:
        logits = torch.tanh(logits / softcap) * softcap
    logits += bias
    if learned is None:
        return logits
    return torch.cat([logits, own(picks, learned).expand(*logits.shape[:-1], 1)], -1)


def layer_outputs(
    inputs: LayerInputs, new: tuple[Tensor, Tensor, Tensor], parts: Sequence[tuple[Tensor, ...]]
) -> tuple[Tensor, LayerResult]:
    """`parts` has each segment's logits, its output, and the last three fields of the result."""
    picks = [segment.picks for segment in inputs.segments]
    logits, *others = zip(*parts, strict=True)
    output, top_logit, top_share, sink_mass = (joined(picks, each) for each in others)
    result = LayerResult(*new, logits, top_logit, top_share, sink_mass)
    return output.flatten(0, 1).transpose(0, 1).contiguous(), result


def own(picks: Tensor | None, by_group: Tensor) -> Tensor:
    return by_group if picks is None else by_group[picks]


def joined(picks: list[Tensor | None], parts: Sequence[Tensor]) -> Tensor:
    """The segments' tensors, as one over all of the layer's groups."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts))[torch.cat([each for each in picks if each is not None]).argsort()]


def _mix(
    inputs: LayerInputs, segment: SegmentInputs, logits: Tensor, values: Tensor
) -> tuple[Tensor, ...]:
    shares = logits.softmax(-1)
    output = mixed(shares[..., : values.shape[1]].flatten(1, 2), values).view(*shares.shape[:3], -1)
    sink_mass = (shares[..., : segment.is_sink.shape[-1]] * segment.is_sink).sum(-1)
    if inputs.recorded:
        shares = shares[:, :, inputs.recorded]
        logits = logits[:, :, inputs.recorded].clone()  # a view would keep the rest alive
    return logits, output, logits.amax(-1), shares.amax(-1), sink_mass
