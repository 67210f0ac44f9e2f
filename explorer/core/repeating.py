"""Has the model repeat a prompt, to find how much attention each of the prompt's keys gets.

The repetitions run on copies of the cache, so they leave nothing behind in the stream.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core import chunks
from explorer.core.cache.cache import Cache
from explorer.core.cache.columns import Arrivals
from explorer.core.cache.spec import Spec
from explorer.core.forward import Checkpoint, Outcome, Run, decided, forward
from explorer.core.model.network import LayerAttention
from explorer.core.plan import LayerPlan, Needs, Past, Plan
from explorer.core.results import LayerResult
from explorer.core.tried import Pass
from explorer.policies.base import Repetition
from explorer.policies.tokens import Tokens


def cut_after_repeating(
    uncut: Outcome, repetitions: Sequence[Repetition], run: Run, checkpoint: Checkpoint
) -> Outcome:
    """Return the outcome of a prompt's last pass with its cut, given that pass without it."""
    plan = uncut.plan
    most_attention = []  # by layer: [groups, heads of a group, prompt]
    for layer in plan.anatomy.layers:
        shape = layer.groups, plan.anatomy.heads // layer.groups, plan.spec.prompt
        most_attention.append(torch.zeros(shape, dtype=torch.float32, device=layer.device))
    for repetition in repetitions:
        _repeat(uncut, repetition, most_attention, run, checkpoint)
    pairs = zip(uncut.output.results, most_attention, strict=True)
    results = [result._replace(repeated=attention) for result, attention in pairs]
    return decided(plan, uncut.output._replace(results=results))


def _repeat(
    uncut: Outcome,
    repetition: Repetition,
    most_attention: list[Tensor],
    run: Run,
    checkpoint: Checkpoint,
) -> None:
    """Read one repetition after the whole prompt, and raise `most_attention` on its piece."""
    prompt = uncut.plan
    cache = prompt.cache.copy(_while_repeating(prompt.spec))
    _enter(cache, uncut)
    read = [*prompt.past.tokens, *prompt.arrivals.tokens.tolist()]
    left = repetition.tokens
    while left:
        size = min(len(left), chunks.longest_weighed(cache, len(read)))
        arrivals = Arrivals(len(read), torch.tensor(left[:size]))
        plan = Plan(Past(cache, read, prompt.past.logits), arrivals, Needs(slice(0, size), 1))
        watched = partial(_run_watched, run, plan, repetition, most_attention)
        [outcome] = forward(watched, [plan], checkpoint)
        _enter(cache, outcome)
        read += left[:size]
        left = left[size:]


def _enter(cache: Cache, outcome: Outcome) -> None:
    tried = Pass(outcome.plan.arrivals.first, outcome)
    tried.check()
    state = outcome.output.state
    held = [by_token[:, -1] for by_token in tried.held]
    cache.apply(outcome.edits, held, None if state is None else state.copy())


def _while_repeating(spec: Spec) -> Spec:
    """Repetitions come between two tokens of the stream, so only knock-outs that span both apply.

    Their own tokens are never knocked out, although they borrow the indices of later tokens.
    """
    knocks = []
    for knock in spec.knocks:
        if knock.first_query < spec.prompt and knock.reaches(spec.prompt, spec.prompt + 1):
            of_prompt = tuple(token for token in range(spec.prompt) if knock.tokens.has(token))
            knocks.append(knock._replace(tokens=Tokens(of_prompt), stop=None))
    return replace(spec, knocks=tuple(knocks))


def _run_watched(
    run: Run,
    plan: Plan,
    repetition: Repetition,
    most_attention: list[Tensor],
    ids: Tensor,
    layers: Sequence[LayerAttention],
    *options: Any,
) -> tuple[Tensor, Tensor, list[Any]]:
    by_layer = zip(layers, plan.layers, most_attention, strict=True)
    return run(ids, [_Watched(*each, repetition) for each in by_layer], *options)


class _Watched(NamedTuple):
    """One layer's attention. Its logits are dropped at once, so that only one layer's are alive."""

    attention: LayerAttention
    layer: LayerPlan
    most_attention: Tensor
    repetition: Repetition

    def attend(self, *operands: Any) -> tuple[Tensor, LayerResult]:
        output, result = self.attention.attend(*operands)
        self._note(result.logits)
        return output, result._replace(logits=torch.empty(0))

    def _note(self, logits: Tensor) -> None:
        """`logits` are [groups, heads of a group, tokens, columns], and then any learned sink's."""
        piece = self.repetition.piece
        prompt = self.most_attention.shape[-1]
        origins = self.layer.own(self.layer.columns.origins)[:, None]
        in_piece = (origins >= piece.start) & (origins < piece.stop)
        is_covered = in_piece | (origins < self.repetition.sinks) | (origins >= prompt)
        columns = origins.shape[-1]
        is_covered = pad(is_covered, (0, logits.shape[-1] - columns), value=True)
        shares = logits.masked_fill_(~is_covered[:, :, None], -torch.inf).softmax(-1)
        most = shares.amax(2)[..., :columns].where(in_piece, 0)
        targets = origins.where(in_piece, 0).expand_as(most)
        self.most_attention.scatter_reduce_(2, targets, most, "amax")
