"""Reads a text once, and then again under knock-outs, computing only what follows each.

That is the tokens from the first that changes, in the blocks from the first that changes.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from explorer.core.cache.memory import free_memory
from explorer.core.checked_model import Model
from explorer.core.divergence import Predictions
from explorer.core.engine import Engine, Runnable
from explorer.core.model.guards import TENSOR_LOCK, on_device
from explorer.core.model.network import AttentionHook, LayerAttention
from explorer.core.own_twin import OwnTwin
from explorer.core.plan import Needs
from explorer.policies import Knockout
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


class Rereader:
    def __init__(self, model: Model, untouched: Knockout, ids: list[int], prompt: int) -> None:
        """`untouched` has the tokens that will be knocked out, but in no layer."""
        self._ids, self._prompt = ids, prompt
        self.first_changed = untouched.rules.knocks[-1].first_query
        with TENSOR_LOCK:
            self._twin = twin = OwnTwin(model)
        self._engine = engine = Engine(cast(Runnable, twin), untouched)
        engine.expect(len(ids))
        engine.check_room(len(ids))
        _check_memory(model, len(ids) - self.first_changed)
        anatomy, hooks = model.anatomy, twin.runner.network.hooks
        # Otherwise a block leaves more behind than its output, or a pass holds other passes.
        is_plain = not anatomy.state_bytes and len(anatomy.owners) == len(hooks)
        self._skips = is_plain and not engine.rules.rereads
        self._skips &= [len(stack) for stack in twin.stacks] == [len(hooks)]
        pairs = zip(twin.stacks[0], hooks, strict=True) if self._skips else ()
        self._blocks = [_Block(*pair, scores=bool(engine.rules.scorer)) for pair in pairs]
        self._reads: list[_Read] = []
        self._start = engine.snapshot()

    def read(self, note: Callable[[int], None]) -> None:
        """The untouched run. `note` is told how many tokens each pass had."""
        engine, ids = self._engine, self._ids
        split = self._prompt if engine.rules.needs_prompt else self.first_changed
        for part in filter(None, (ids[:split], ids[split:])):
            for tried in engine.read(part, logits=len(part)):
                if len(engine) <= self.first_changed:
                    self._start = engine.snapshot()
                else:
                    calls = [block.last_call for block in self._blocks]
                    with on_device():
                        fused, made = tried.outcome.plan.needs.fused, Predictions(tried.logits)
                    self._reads.append(_Read(tried.tokens, fused, calls, made))
                note(len(tried.tokens))
        for block in self._blocks:
            block.notes = False
        if self._skips:  # a model may hand things from block to block in ways of its own
            first = next(self._divergences(engine.policy, len(self._blocks) - 1))
            self._skips = bool(first.max() < 1e-5)

    def divergence(self, changed: Knockout, row: int, note: Callable[[int], None]) -> float:
        """The mean from step `first_changed` on. The layers before `row` must be untouched."""
        parts = []
        for part in self._divergences(changed, row if self._skips else 0):
            parts.append(part)
            note(len(part))
        with TENSOR_LOCK:
            return float(torch.cat(parts)[self.first_changed - self._start.length :].mean())

    def _divergences(self, policy: Any, skipped: int) -> Iterator[Tensor]:
        engine = Engine(cast(Runnable, self._twin), policy)
        engine.pin_prompt(self._prompt)
        engine.resume(self._engine, self._start)
        for tokens, is_fused, calls, predictions in self._reads:
            for at, block in enumerate(self._blocks):
                block.repeats = calls[at] if at < skipped else None
            count = len(tokens)
            tried = engine.attempt(tokens, needs=Needs(slice(count - 1, count), count, is_fused))
            engine.accept(tried)
            with on_device():
                divergences = predictions.divergence(tried.logits)
            yield divergences


class _Block:
    """Takes the place of a block's `forward` in the twin. It notes a call, or `repeats` one."""

    last_call: _Call

    def __init__(self, module: nn.Module, hook: AttentionHook, scores: bool) -> None:
        self._forward, self._hook, self._scores = module.forward, hook, scores
        self.notes = True
        self.repeats: _Call | None = None
        module.forward = self

    def __call__(self, *args: Any, **options: Any) -> Any:
        hook = self._hook
        self._attention = cast(LayerAttention, hook.layer)
        if call := self.repeats:
            # A scorer evicts as its layer attends, and so that much must run.
            hook.result = self._attention.attend(*call.operands)[1] if self._scores else call.result
            return _copied(call.output)
        hook.layer = self
        output = self._forward(*args, **options)
        if self.notes:
            self.last_call = _Call(_copied(output), self._operands, hook.result)
        return output

    def attend(self, *operands: Any) -> tuple[Tensor, Any]:
        self._operands = operands if self._scores else ()
        return self._attention.attend(*operands)


def _copied(output: Any) -> Any:
    """The next block may change it in place."""
    return tree_map_only(Tensor, Tensor.clone, output)


def _check_memory(model: Model, tokens: int) -> None:
    anatomy, config = model.anatomy, model.config
    width = 5 * anatomy.heads * anatomy.layers[0].key_channels * anatomy.dtype.itemsize
    needed = tokens * (4 * config.vocab_size + len(anatomy.layers) * width)
    if needed > 0.5 * (free := free_memory(model.logits_device)):
        raise ValueError(
            f"the untouched run of {tokens:,} tokens would take about {size_text(needed)}, and "
            f"{size_text(free)} is free; lower max_tokens"
        )
