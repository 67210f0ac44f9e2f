"""Connects a transformers model to our attention function, through public extension points.

The user's model is never touched. A twin shares its weights, and the twin's layers call us.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface

from explorer.core.model.anatomy import Anatomy, UnsupportedModelError, trained_length
from explorer.core.model.changes import has_users_hooks
from explorer.core.model.families import Family, family_of
from explorer.core.model.products import ThreadedLinear, speed_up
from explorer.core.model.rotary import is_rotary
from explorer.core.model.state_cache import StateCache, cache_keyword
from explorer.core.model.twin import twin_of

_NAME = "sink_explorer"
_MASKED = "sink_explorer_masked"  # the same function, but transformers makes masks for it


class Probed(NamedTuple):
    """What a layer handed to attention in a probe. Tensors are [heads or groups, tokens, …]."""

    query: Tensor
    key: Tensor
    value: Tensor
    options: dict[str, Any]
    calls: int  # how often the layer attended


class LayerAttention(Protocol):
    """What to run in place of one layer's attention. It gives the output, and any result."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        softcap: float | None,
        sink_logit: Tensor | None,
    ) -> tuple[Tensor, Any]: ...


class AttentionHook:
    """Where one layer finds the attention to run, and leaves its result.

    It hangs on the layer's module, because some families drop extra arguments on the way down
    and torch.compile cannot read a ContextVar.
    """

    def __init__(self) -> None:
        self.lender: torch.device | None = None  # where the keys lie that it borrows
        self.probed: Probed | None = None
        # For one pass:
        self.layer: LayerAttention | None = None
        self.checkpoint: Callable[[], None] | None = None
        self.result: Any = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if self.layer is None:
            # This is a probe. Each token sees only itself, so its position does not matter.
            calls = self.probed.calls + 1 if self.probed else 1
            self.probed = Probed(query, key, value, options, calls)
            newest = value[:, -query.shape[1] :]
            return newest.repeat_interleave(len(query) // len(value), 0).transpose(0, 1)
        if self.checkpoint:
            self.checkpoint()
        home = query.device
        scaling = options.get("scaling") or query.shape[-1] ** -0.5
        if self.lender not in (None, home):
            query, key, value = (each.to(self.lender) for each in (query, key, value))
        output, self.result = self.layer.attend(
            query, key, value, scaling, options.get("softcap"), options.get("s_aux")
        )
        return output if output.device == home else output.to(home)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not hasattr(module, "sink_explorer_hook"):
        raise UnsupportedModelError(f"its {type(module).__name__} attends outside of any layer")
    output = module.sink_explorer_hook(query[0], key[0], value[0], mask=attention_mask, **options)
    return output[None], None


def _tap(module: nn.Module, hook: AttentionHook, family: Family, heads: int) -> None:
    """Make `hook` attend for a module that lacks the attention interface: see families.py."""
    projected: dict[nn.Module, Tensor] = {}
    projections = [module.get_submodule(name) for name in family.projections]

    def catch(projection: nn.Module, _: Any, output: Tensor) -> None:
        projected[projection] = output

    def replace(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        fused = torch.cat([projected.pop(projection) for projection in projections], -1)
        fused = fused.flatten(0, 1)
        if family.clip:
            fused = fused.clamp(-family.clip, family.clip)
        shares = [count // family.blocks for count in (heads, family.groups, family.groups)]
        packed = fused.view(len(fused), family.blocks, sum(shares), -1)
        query, second, third = (x.flatten(1, 2).transpose(0, 1) for x in packed.split(shares, 2))
        key = third if family.values_first else second
        value = second if family.values_first else third
        output = hook(query, key, value, scaling=family.scaling)
        return (output.reshape(inputs[0].shape),)

    for projection in projections:
        projection.register_forward_hook(catch)
    module.get_submodule(family.output).register_forward_pre_hook(replace, prepend=True)


def _at_zero(_: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    """Set to 0 the positions that a rotary module is given."""

    def zeroed(value: Any) -> Any:
        is_positions = isinstance(value, Tensor) and value.dtype == torch.long
        return torch.zeros_like(value) if is_positions else value

    return tuple(map(zeroed, args)), {name: zeroed(value) for name, value in options.items()}


class _HeadHook:
    """Catches the last hidden states, and hands on only those whose logits are needed."""

    def __init__(self) -> None:
        self.states: Any = None
        self.wanted: int | Tensor | None = None  # as `logits` in `Network.run`

    def __call__(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self.states = inputs[0]
        if self.wanted is None:
            return inputs
        tokens = self.wanted if isinstance(self.wanted, Tensor) else slice(-self.wanted, None)
        return (inputs[0].flatten(0, 1)[tokens][None],)


class Network:
    """A twin of a model, with a hook in each layer. It runs one pass at a time."""

    def __init__(self, model: Any, differentiable: bool = False) -> None:
        self.twin = twin_of(model)
        self._differentiable = differentiable
        if not differentiable:  # the faster products have no backward pass
            speed_up(self.twin, ThreadedLinear)
        self.config = config = self.twin.config.get_text_config()
        self.family = family_of(config)
        self._by_number: dict[int, AttentionHook] = defaultdict(AttentionHook)
        self.hooks: list[AttentionHook] = []  # by attention layer
        self._head = _HeadHook()
        self._cache_keyword = cache_keyword(self.twin)
        self._counter: StateCache | None = None
        self._longest_sequence = 0.0  # that a `Family` is given as such: see `_call`
        if has_users_hooks(model):
            self._longest_sequence = trained_length(config) or math.inf

        if self.family is None:
            for name in (_NAME, _MASKED):
                AttentionInterface.register(name, _attention)
            AttentionMaskInterface.register(_MASKED, AttentionMaskInterface()["eager"])
            self.twin.set_attn_implementation(_NAME)
        for module in self.twin.modules():
            number = getattr(module, "layer_idx", getattr(module, "layer_id", None))
            if number is None:
                continue
            hook = self._by_number[number]
            if self.family is None:
                module.sink_explorer_hook = hook
            elif hasattr(module, self.family.output):
                _tap(module, hook, self.family, config.num_attention_heads)
        self.twin.get_output_embeddings().register_forward_pre_hook(self._head)

    def probe(
        self, position: int, state_cache: StateCache, tokens: Sequence[int] = (0,)
    ) -> dict[int, Probed]:
        """Return what each attention layer, by its number, hands over for tokens at `position`.

        `tokens` are counted from the middle of the vocabulary, where none is special.
        """
        ids = [self.config.vocab_size // 2 + token for token in tokens]
        try:
            self._call(torch.tensor([ids, [position] * len(ids)]), state_cache)
            return {at: hook.probed for at, hook in sorted(self._by_number.items()) if hook.probed}
        finally:
            for hook in self._by_number.values():
                hook.probed = None

    def masks(self, index: int) -> dict[int, Tensor | None]:
        """Return by layer number the mask that stock transformers makes for token `index`."""
        self.twin.set_attn_implementation(_MASKED)
        try:
            probed = self.probe(0, StateCache(self.config, index, hidden=0))
        finally:
            self.twin.set_attn_implementation(_NAME)
        return {number: seen.options["mask"] for number, seen in probed.items()}

    def hold_rotation(self) -> list[RemovableHandle]:
        """Keep the rotation at position 0, whatever position the rest of the model is told."""
        rotaries = filter(is_rotary, self.twin.modules())
        return [each.register_forward_pre_hook(_at_zero, with_kwargs=True) for each in rotaries]

    def attend_in(self, anatomy: Anatomy) -> None:
        """Get ready to `run`."""
        self.hooks = [self._by_number[layer.number] for layer in anatomy.layers]
        for hook, layer in zip(self.hooks, anatomy.layers, strict=True):
            hook.lender = None if layer.borrows_from is None else layer.device
        if anatomy.scales_queries_by:
            self.hold_rotation()
        if anatomy.scales_queries_by == "cache":
            self._counter = StateCache(self.config)

    def run(
        self,
        ids: Tensor,
        layers: Sequence[LayerAttention],
        checkpoint: Callable[[], None] | None = None,
        logits: int | Tensor | None = None,
        state: StateCache | None = None,
    ) -> tuple[Tensor, Tensor, list[Any]]:
        """Return logits [tokens, vocabulary], last hidden states, and each layer's result.

        `ids` is [2, tokens]: the tokens, and their positions. `logits` says whose are worked out:
        those of so many of the last tokens, of the tokens at some indices, or by default of all.
        `checkpoint` is called in every layer, and may raise to stop. A hybrid's `state` is
        overwritten.
        """
        try:
            self._head.wanted = logits
            ids = ids.to(input_device(self.twin))
            if self._counter is not None:  # the model adds each token's index in the pass to this
                self._counter.start = ids[1] - torch.arange(ids.shape[1], device=ids.device)
            for hook, layer in zip(self.hooks, layers, strict=True):
                hook.layer = layer
                hook.checkpoint = checkpoint
            output = self._call(ids, self._counter if state is None else state)
            return output, self._head.states.flatten(0, 1), [hook.result for hook in self.hooks]
        finally:
            self._head.wanted = None
            self._head.states = None
            for hook in self.hooks:
                hook.layer = None
                hook.result = None
                hook.checkpoint = None

    def _call(self, given: Tensor, state_cache: StateCache | None) -> Tensor:
        ids, positions = given.to(input_device(self.twin))
        options: dict[str, Any] = {"use_cache": False}
        if self.family:
            # As a batch of single tokens, the layer's own attention, whose output is thrown away,
            # costs nothing and meets no limit of length. But users' hooks expect one sequence.
            shape = (1, -1) if len(ids) <= self._longest_sequence else (-1, 1)
            options["input_ids"] = ids.view(shape)
            if self.family.has_position_table:
                options["position_ids"] = positions.view(shape)
        else:
            options |= {"input_ids": ids[None], "position_ids": positions[None]}
            if state_cache is not None:
                options |= {"use_cache": True, self._cache_keyword: state_cache}
        with torch.inference_mode(not self._differentiable):
            return self.twin(**options).logits.flatten(0, 1).float()


def input_device(model: Any) -> torch.device:
    device = model.get_input_embeddings().weight.device
    is_offloaded = device.type == "meta"  # then Accelerate moves the input
    return torch.device("cpu") if is_offloaded else device
