"""Reads a text once, and then again under knock-outs, computing only what follows each.

That is the tokens from the first that changes, in the blocks from the first that changes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from explorer.core import batching, passes
from explorer.core.attention.packed import Packed
from explorer.core.cache.memory import free_memory
from explorer.core.checked_model import Model
from explorer.core.divergence import Predictions
from explorer.core.engine import Engine
from explorer.core.model.guards import TENSOR_LOCK, on_device
from explorer.core.model.network import AttentionHook, LayerAttention
from explorer.core.own_twin import OwnTwin
from explorer.core.plan import Needs
from explorer.core.preparation import Runnable
from explorer.policies import Knockout, Policy
from explorer.words import size_text


class _Call(NamedTuple):
    """What one block did in one pass."""

    output: Any
    operands: tuple[Any, ...]  # of its attention
    result: Any


class _Read(NamedTuple):
    tokens: list[int]
    is_fused: bool
    calls: list[_Call]
    predictions: Predictions

    @property
    def needs(self) -> Needs:
        count = len(self.tokens)
        return Needs(slice(count - 1, count), count, self.is_fused)


class Rereader:
    def __init__(self, model: Model, untouched: Knockout, ids: list[int], prompt: int) -> None:
        """`untouched` has the tokens that will be knocked out, but in no layer.

        `prompt` is the length of the first feed if that matters to the policy, and else 0.
        """
        self._ids = ids
        self._prompt = prompt
        with TENSOR_LOCK:
            self._twin = twin = OwnTwin(model)
        self._engine = engine = Engine(cast(Runnable, twin), untouched)
        self.first_changed = engine.spec.knocks[-1].first_query
        engine.expect(len(ids))
        engine.check_room(len(ids))
        _check_memory(model, len(ids) - self.first_changed)
        self._reads: list[_Read] = []
        self._start = engine.snapshot()

        anatomy = model.anatomy
        hooks = twin.runner.network.hooks
        # Otherwise a block leaves more behind than its output, or a pass holds other passes.
        is_plain = not anatomy.state_bytes and len(anatomy.owners) == len(hooks)
        has_one_stack = [len(stack) for stack in twin.stacks] == [len(hooks)]
        has_inner_passes = engine.spec.rereads or engine.spec.repeats_prompt
        self._skips = is_plain and has_one_stack and not has_inner_passes
        pairs = zip(twin.stacks[0], hooks, strict=True) if self._skips else ()
        self._blocks = [_Block(*pair, scores=bool(engine.spec.scorer)) for pair in pairs]

    def read(self, note: Callable[[int], None]) -> None:
        """Make the untouched run. `note` is told how many tokens each pass had."""
        engine = self._engine
        ids = self._ids
        split = self._prompt or self.first_changed
        for part in filter(None, (ids[:split], ids[split:])):
            for tried in engine.read(part, logits=len(part)):
                if len(engine) <= self.first_changed:
                    self._start = engine.snapshot()
                else:
                    calls = [block.last_call for block in self._blocks]
                    with on_device():
                        predictions = Predictions(tried.logits)
                    is_fused = tried.outcome.plan.needs.fused
                    self._reads.append(_Read(tried.tokens, is_fused, calls, predictions))
                note(len(tried.tokens))
        for block in self._blocks:
            block.notes = False
        if self._skips:  # a model may hand things from block to block in ways of its own
            policies = [engine.policy] * min(2, self.pack_size())
            first = next(self._divergences(policies, len(self._blocks) - 1))
            self._skips = bool(first.max() < 1e-5)

    def pack_size(self) -> int:
        """Return how many knock-outs are worth giving to `divergences` at a time."""
        longest = max(self._reads, key=lambda read: len(read.tokens))
        request = self._resumed(self._engine.policy).request(longest.tokens, longest.needs)
        return batching.how_many_fit(replace(request, to_come=len(self._ids)))

    def divergences(
        self, changed: Sequence[Knockout], layer: int, note: Callable[[int], None]
    ) -> list[float]:
        """Return each one's mean from step `first_changed` on.

        They must all leave the layers before index `layer` untouched.
        """
        parts = []
        for part in self._divergences(changed, layer if self._skips else 0):
            parts.append(part)
            note(part.numel())
        with TENSOR_LOCK:
            return (
                torch.cat(parts, 1)[:, self.first_changed - self._start.length :].mean(1).tolist()
            )

    def _resumed(self, policy: Policy) -> Engine:
        engine = Engine(cast(Runnable, self._twin), policy)
        engine.pin_prompt(self._prompt)
        engine.resume(self._engine, self._start)
        return engine

    def _divergences(self, policies: Sequence[Policy], skipped: int) -> Iterator[Tensor]:
        """Yield [policies, tokens] for each pass. The streams keep in step, to skip the same."""
        engines = [self._resumed(policy) for policy in policies]
        for read in self._reads:
            for number, block in enumerate(self._blocks):
                block.repeats = read.calls[number] if number < skipped else None
            requests = [engine.request(read.tokens, read.needs) for engine in engines]
            found = []
            for engine, tried in zip(engines, passes.attempt(requests), strict=True):
                engine.accept(tried)
                with on_device():
                    found.append(read.predictions.divergence(tried.logits))
            with on_device():
                divergences = torch.stack(found)
            yield divergences


class _Block:
    """Takes the place of a block's `forward` in the twin. It notes a call, or `repeats` one."""

    last_call: _Call

    def __init__(self, module: nn.Module, hook: AttentionHook, scores: bool) -> None:
        self._forward = module.forward
        self._hook = hook
        self._scores = scores
        self.notes = True
        self.repeats: _Call | None = None
        module.forward = self

    def __call__(self, *args: Any, **options: Any) -> Any:
        hook = self._hook
        self._attention = cast(LayerAttention, hook.layer)
        if self.repeats:
            return self._repeat(self.repeats)
        hook.layer = self
        output = self._forward(*args, **options)
        if self.notes:
            self.last_call = _Call(_copied(output), self._operands, hook.result)
        return output

    def attend(self, *operands: Any) -> tuple[Tensor, Any]:
        self._operands = operands if self._scores else ()
        return self._attention.attend(*operands)

    def _repeat(self, call: _Call) -> Any:
        attention = self._attention
        streams = attention.parts if isinstance(attention, Packed) else [attention]
        # A scorer evicts as its layer attends, and so that much must run.
        results = [x.attend(*call.operands)[1] if self._scores else call.result for x in streams]
        if not isinstance(attention, Packed):
            self._hook.result = results[0]
            return _copied(call.output)
        self._hook.result = results
        return tree_map_only(Tensor, partial(_repeated, attention.sizes), call.output)


def _repeated(sizes: list[int], output: Tensor) -> Tensor:
    """Return a block's output once for each stream, along its axis of tokens."""
    if sizes[0] not in output.shape:
        return output.clone()
    axis = 1 if output.shape[:2] == (1, sizes[0]) else output.shape.index(sizes[0])
    return torch.cat([output] * len(sizes), axis)


def _copied(output: Any) -> Any:
    """Return a copy of a block's output, which the next block may change in place."""
    return tree_map_only(Tensor, Tensor.clone, output)


def _check_memory(model: Model, tokens: int) -> None:
    anatomy = model.anatomy
    width = 5 * anatomy.heads * anatomy.layers[0].key_channels * anatomy.dtype.itemsize
    needed = tokens * (4 * model.config.vocab_size + len(anatomy.layers) * width)
    if needed > 0.5 * (free := free_memory(model.logits_device)):
        raise ValueError(
            f"the untouched run of {tokens:,} tokens would take about {size_text(needed)}, and "
            f"{size_text(free)} is free; lower max_tokens"
        )
