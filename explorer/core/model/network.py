"""Connects a transformers model to our attention function, through public extension points.

The user's model is never touched. A twin shares its weights, and the twin's layers call us.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from explorer.core.model.families import Family, family_of
from explorer.core.model.products import ThreadedLinear, speed_up

_NAME = "sink_explorer"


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


def twin_of(model: Any) -> Any:
    """A copy of the modules and the config that shares the weights, offloaded ones included."""
    shared: list[Any] = list(chain(model.parameters(), model.buffers()))
    for module in model.modules():
        offloading = getattr(module, "_hf_hook", None)
        for part in getattr(offloading, "hooks", [offloading]):
            shared += [getattr(part, name, None) for name in ("weights_map", "tied_params_map")]
    return copy.deepcopy(model, {id(item): item for item in shared}).eval()


class AttentionHook:
    """Where one layer finds the attention to run, and leaves its result.

    It hangs on the layer's module, because some families drop extra arguments on the way down
    and torch.compile cannot read a ContextVar.
    """

    def __init__(self) -> None:
        self.layer: LayerAttention | None = None
        self.result: Any = None
        self.probed: dict[str, Any] = {}
        self.checkpoint: Callable[[], None] | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if self.layer is None:  # a probe: one token, whose output does not depend on its position
            self.probed = {"query": query, "key": key, "value": value, **options}
            return value.repeat_interleave(len(query) // len(value), 0).transpose(0, 1)
        if self.checkpoint:
            self.checkpoint()
        scaling = options.get("scaling") or query.shape[-1] ** -0.5
        output, self.result = self.layer.attend(
            query, key, value, scaling, options.get("softcap"), options.get("s_aux")
        )
        return output


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return module.sink_explorer_hook(query[0], key[0], value[0], **options)[None], None


def _tap(module: nn.Module, hook: AttentionHook, family: Family, heads: int) -> None:
    projected: dict[nn.Module, Tensor] = {}
    projections = [module.get_submodule(name) for name in family.projections]

    def catch(projection: nn.Module, _: Any, output: Tensor) -> None:
        projected[projection] = output

    def replace(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        fused = torch.cat([projected.pop(projection) for projection in projections], -1)
        if family.clip:
            fused = fused.clamp(-family.clip, family.clip)
        tokens, groups = len(fused), family.groups
        if family.by_group:
            packed = fused.view(tokens, groups, heads // groups + 2, -1)
            parts = [packed[:, :, :-2].flatten(1, 2), packed[:, :, -2], packed[:, :, -1]]
        else:
            parts = list(fused.view(tokens, 3, heads, -1).unbind(1))
        output = hook(*(part.transpose(0, 1) for part in parts), scaling=family.scaling)
        return (output.reshape(inputs[0].shape),)

    for projection in projections:
        projection.register_forward_hook(catch)
    module.get_submodule(family.output).register_forward_pre_hook(replace)


class _HeadHook:
    """Catches the last hidden states, and hands on only those whose logits are needed."""

    def __init__(self) -> None:
        self.states: Any = None
        self.last: int | None = None

    def __call__(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self.states = inputs[0]
        return inputs if self.last is None else (inputs[0].flatten(0, 1)[None, -self.last :],)


class Network:
    """A twin of a model, with a hook in each layer. It runs one pass at a time."""

    def __init__(self, model: Any) -> None:
        self.twin = twin_of(model)
        speed_up(self.twin, ThreadedLinear)
        config = self.twin.config.get_text_config()
        self.family = family_of(config)
        self.hooks = [AttentionHook() for _ in range(config.num_hidden_layers)]
        self._head = _HeadHook()

        if self.family is None:
            AttentionInterface.register(_NAME, _attention)
            self.twin.set_attn_implementation(_NAME)
        for module in self.twin.modules():
            layer = getattr(module, "layer_idx", None)
            if layer is None:
                continue
            if self.family is None:
                module.sink_explorer_hook = self.hooks[layer]
            elif hasattr(module, self.family.output):
                _tap(module, self.hooks[layer], self.family, config.num_attention_heads)
        self.twin.get_output_embeddings().register_forward_pre_hook(self._head)

    def probe(self, token: int, position: int) -> list[dict[str, Any]]:
        """What each layer hands to attention for a lone token at `position`."""
        self._call(torch.tensor([[token], [position]]))
        return [hook.probed for hook in self.hooks]

    def run(
        self,
        ids: Tensor,
        layers: Sequence[LayerAttention],
        checkpoint: Callable[[], None] | None = None,
        logits: int | None = None,
    ) -> tuple[Tensor, Tensor, list[Any]]:
        """Logits [tokens, vocabulary], last hidden states [tokens, width], and layers' results.

        `ids` is [2, tokens]: the tokens, and their positions. `logits` is for how many of the last
        those are worked out. `checkpoint` is called in every layer, and may raise to stop.
        """
        try:
            self._head.last = logits
            for hook, layer in zip(self.hooks, layers, strict=True):
                hook.layer, hook.checkpoint = layer, checkpoint
            output = self._call(ids)
            results = [hook.result for hook in self.hooks if hook.result is not None]
            return output, self._head.states.flatten(0, 1), results
        finally:
            self._head.last = self._head.states = None
            for hook in self.hooks:
                hook.layer = hook.result = hook.checkpoint = None

    @torch.inference_mode()
    def _call(self, given: Tensor) -> Tensor:
        ids, position_ids = given.to(input_device(self.twin))
        if self.family:
            # As a batch of lone tokens, the layer's own attention, whose output is thrown away,
            # costs nothing and meets no limit of length.
            output = self.twin(input_ids=ids[:, None], use_cache=False)
        else:
            output = self.twin(
                input_ids=ids[None], position_ids=position_ids[None], use_cache=False
            )
        return output.logits.flatten(0, 1).float()


def input_device(model: Any) -> torch.device:
    device = model.get_input_embeddings().weight.device
    return (
        torch.device("cpu") if device.type == "meta" else device
    )  # offloaded: Accelerate moves it
