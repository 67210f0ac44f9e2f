"""The one attention function, which every policy, decoder and model family goes through.

It changes nothing. `columns` are the cache's slots followed by the tokens of the pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from explorer.core.rotary import Turn


class Job(NamedTuple):
    """What one layer needs for one pass. Axes of length 1 broadcast."""

    keys: Tensor  # [groups, slots, channels], already rotated
    values: Tensor  # [groups, slots, channels]
    turn: Turn
    sink_turn: Turn | None  # the queries' rotation towards the sinks, where it differs
    is_sink: Tensor  # [groups, 1, 1, columns], bool
    bias: Tensor  # [groups, heads of a group, tokens, columns]: -inf hides a key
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

    # Shifting moves the window towards the sinks. Turning the query back by as much has the
    # same effect on the sinks' scores, so that no cached key is ever rotated again.
    turns = [job.turn] if job.sink_turn is None else [job.turn, job.sink_turn]
    turned = torch.cat([t.apply(query).reshape(groups, -1, query.shape[-1]) for t in turns], 1)
    products = torch.cat([turned @ job.keys.float().mT, turned @ key.float().mT], -1)
    views = products.view(groups, len(turns), heads // groups, tokens, slots + tokens).unbind(1)
    scores = views[0] if job.sink_turn is None else torch.where(job.is_sink, views[1], views[0])

    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + job.bias
    if sink_logit is not None:
        learned = sink_logit.float().view(groups, -1, 1, 1).expand(-1, -1, tokens, 1)
        scores = torch.cat([scores, learned], -1)
    if job.sift:
        scores = scores.masked_fill(job.sift(scores), -torch.inf)
    shares = scores.softmax(-1)
    attention = shares[..., : slots + tokens]

    weights = attention.to(value.dtype).flatten(1, 2)
    output = torch.baddbmm(weights[..., slots:] @ value, weights[..., :slots], job.values)

    recorded = slice(job.first_recorded, None)
    normalizer = scores[:, :, recorded].amax(-1) - shares[:, :, recorded].amax(-1).log()
    sink_mass = (attention * job.is_sink).sum(-1)
    if job.first_recorded:
        attention = attention[:, :, recorded].clone()  # a view would keep the rest alive
    output = output.view(heads, tokens, -1).transpose(0, 1).contiguous()
    return output, Result(key, value, attention, normalizer, sink_mass)
