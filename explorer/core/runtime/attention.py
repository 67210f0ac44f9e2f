"""The one attention function, which every policy, decoder and model family goes through.

It changes nothing. `columns` are the cache's slots followed by the tokens of the pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.model.rotary import Rotation


class Job(NamedTuple):
    """What one layer needs for one pass. Axes of length 1 broadcast."""

    keys: Tensor  # [groups, slots, channels], already rotated
    values: Tensor  # [groups, slots, channels]
    turn: Rotation
    sink_turn: Rotation  # the queries' rotation towards the sinks
    is_sink: Tensor  # [groups, 1, 1, columns], bool
    bias: Tensor  # [groups, heads of a group, tokens, columns]: -inf hides a key
    sink_span: int  # the sinks lie in this many first columns; 0 if they need no turn of their own
    first_recorded: int  # attention is returned from this token on
    sift: Callable[[Tensor], Tensor] | None = None  # scores → which keys are evicted by then


class Result(NamedTuple):
    keys: Tensor  # [groups, tokens, channels], rotated
    values: Tensor  # [groups, tokens, channels]
    attention: Tensor  # [groups, heads of a group, recorded tokens, columns]
    normalizer: Tensor  # [groups, heads of a group, recorded tokens]
    sink_mass: Tensor  # [groups, heads of a group, tokens]


def attend(
    job: Job,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scaling: float,
    softcap: float | None = None,
    sink_logit: Tensor | None = None,
) -> tuple[Tensor, Result]:
    """Unrotated [heads or groups, tokens, channels] → output [tokens, heads, channels]."""
    heads, tokens, _ = query.shape
    groups, slots, _ = job.keys.shape
    # Scores are float32 whatever the model's precision: some models' overflow or lose all
    # their digits in half precision.
    query = query.float() * scaling
    key = job.turn.apply(key.float()).to(value.dtype)

    def products(turn: Rotation, *keys: Tensor) -> Tensor:
        turned = turn.apply(query).reshape(groups, -1, query.shape[-1])
        parts = [torch.bmm(turned, part.float().mT) for part in keys]
        return torch.cat(parts, -1).view(groups, heads // groups, tokens, -1)

    scores = products(job.turn, job.keys, key)
    if job.sink_span:
        # Shifting moves the window towards the sinks. Turning the query back by as much has the
        # same effect on the sinks' scores, so that no cached key is ever rotated again.
        span = job.sink_span
        start = (job.keys[:, :span],) if span <= slots else (job.keys, key[:, : span - slots])
        to_sinks = products(job.sink_turn, *start)
        scores[..., :span] = torch.where(job.is_sink[..., :span], to_sinks, scores[..., :span])

    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores += job.bias
    if sink_logit is not None:
        learned = sink_logit.float().view(groups, -1, 1, 1).expand(-1, -1, tokens, 1)
        scores = torch.cat([scores, learned], -1)
    if job.sift:
        scores = scores.masked_fill(job.sift(scores), -torch.inf)
    shares = scores.softmax(-1)
    attention = shares[..., : slots + tokens]

    weights = attention.to(value.dtype).flatten(1, 2)
    to_held, to_new = weights.split([slots, tokens], -1)
    output = torch.bmm(to_new, value).baddbmm_(to_held, job.values)

    sink_mass = (attention * job.is_sink).sum(-1)
    if first := job.first_recorded:
        scores, shares = scores[:, :, first:], shares[:, :, first:]
        attention = attention[:, :, first:].clone()  # a view would keep the rest alive
    normalizer = scores.amax(-1) - shares.amax(-1).log()
    output = output.view(heads, tokens, -1).transpose(0, 1).contiguous()
    return output, Result(key, value, attention, normalizer, sink_mass)
