"""`AutoModelForCausalLM`, whose models stream through a bounded cache."""

import copy
import os
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer
from transformers.modeling_outputs import CausalLMOutputWithPast

from explorer import checks
from explorer.compat import generation
from explorer.compat.batch import BatchCache, rows_of, take_cache
from explorer.core.model import loading
from explorer.core.model.guards import in_turn
from explorer.core.policies import Policy, Sink
from explorer.core.runtime.engine import Engine
from explorer.core.runtime.model import Model, wrap

__all__ = ["AutoModelForCausalLM", "AutoTokenizer"]


class AutoModelForCausalLM:
    @staticmethod
    def from_pretrained(
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        attention_sink_size: int = 4,
        attention_sink_window_size: int = 1020,
        compile: bool = False,
        **options: Any,
    ) -> Any:
        """A transformers model of the usual class, with `forward` and `generate` overridden."""
        policy = Sink(
            checks.whole("attention_sink_size", attention_sink_size, 0),
            checks.whole("attention_sink_window_size", attention_sink_window_size, 1),
        )
        name = os.fspath(pretrained_model_name_or_path)
        if "torch_dtype" in options:
            options["dtype"] = options.pop("torch_dtype")
        _, source = loading.find(name, options)
        checks.one_of("compile", compile, (False, True))
        return streaming(loading.pretrained(name, **options | source), policy, compile)


def streaming(stock: Any, policy: Policy, compile: bool = False) -> Any:
    """A second face on the same submodules. The stock one stays, for the core to wrap."""
    model = copy.copy(stock)
    model.__class__ = _streaming_class(stock.__class__)
    vars(model).pop("forward", None)  # Accelerate's, which is bound to the stock face
    model.sink_backend = _Backend(stock, policy, compile)
    Engine(model.sink_backend.model(), policy)  # so that a refusal or a warning comes now
    return model


class _Backend:
    def __init__(self, stock: Any, policy: Policy, compile: bool) -> None:
        self._stock, self.policy, self._compile = stock, policy, compile
        self._wrapped: tuple[Any, Model] | None = None

    def model(self) -> Model:
        """The wrapped model, made again after `.to()` or `resize_token_embeddings()`."""
        weight = self._stock.get_input_embeddings().weight
        state = (weight.device, weight.dtype, weight.shape)
        if self._wrapped is None or self._wrapped[0] != state:
            self._wrapped = state, wrap(self._stock, compile=self._compile)
        return self._wrapped[1]


class _Streaming:
    sink_backend: _Backend
    config: Any
    generation_config: Any
    loss_function: Any

    @torch.no_grad()
    @in_turn
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        """Read `input_ids` after the cache given as `past_key_values=` or `cache=`, if any."""
        past = take_cache(options)
        options.pop("token_type_ids", None)  # some tokenizers return them; no decoder needs them
        for name, value in options.items():
            if value is not None and value is not False:
                raise ValueError(f"{name} is not supported with a sink cache")
        model = self.sink_backend.model()
        ids, mask, rows = rows_of(model, input_ids, attention_mask)
        past = BatchCache.resume(past, model, self.sink_backend.policy, len(rows))

        kept = min(logits_to_keep or ids.shape[1], ids.shape[1])
        logits = None
        for number, row in enumerate(rows):
            places = mask[number].nonzero()[:, 0] - (ids.shape[1] - kept)
            for done, chunk in past.read(number, row, kept):
                if logits is None:
                    logits = torch.zeros(len(rows), kept, chunk.shape[1], device=ids.device)
                here = places[done - len(chunk) : done]
                logits[number, here[here >= 0]] = chunk.to(ids.device)[here >= 0]
        if logits is None:
            raise ValueError("attention_mask hides every token of input_ids")
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1])
        fields = {"loss": loss, "logits": logits}
        if use_cache is not False:
            fields[generation.cache_field(CausalLMOutputWithPast)] = past
        output = CausalLMOutputWithPast(**fields)
        return output.to_tuple() if return_dict is False else output

    def generate(
        self, inputs: Tensor | None = None, generation_config: Any = None, **options: Any
    ) -> Any:
        """As in transformers, and also with `policy=` and `decoder=`. See docs/moving.md."""
        backend = self.sink_backend
        return generation.generate(
            backend.model(),
            backend.policy,
            self.generation_config,
            options.pop("input_ids", inputs),
            generation_config,
            options,
        )


@cache
def _streaming_class(stock: type) -> type:
    # The name stays, because save_pretrained writes it into the config.
    return type(stock.__name__, (_Streaming, stock), {"__module__": stock.__module__})
