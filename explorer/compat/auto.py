"""transformers' `Auto` classes, whose models stream through a bounded cache."""

import os
import warnings
from contextlib import suppress
from typing import Any

import torch
import transformers

from explorer import checks
from explorer.compat.streaming import streaming, streaming_base
from explorer.core.model.anatomy import UnsupportedModelError
from explorer.core.model.guards import TRY_FLOAT32
from explorer.loading import parts
from explorer.loading.finding import find
from explorer.policies import Policy, Sink

__all__ = ["AutoModel", "AutoModelForCausalLM", "AutoTokenizer"]
Name = str | os.PathLike[str]
_QWEN_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class AutoModelForCausalLM:
    """`from_pretrained` gives the usual class, with `forward` and `generate` overridden."""

    _needs_head = True

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Name,
        *,
        attention_sink_size: int | None = None,
        attention_sink_window_size: int | None = None,
        policy: Policy | None = None,
        compile: bool | None = None,
        **options: Any,
    ) -> Any:
        """The cache is `policy`, or else sinks (4) and a window (1,020)."""
        chosen = _policy(policy, attention_sink_size, attention_sink_window_size)
        checks.one_of("compile", compile, (None, False, True))
        for name in ("output_attentions", "output_hidden_states", "output_loading_info"):
            if options.get(name):
                raise ValueError(f"{name} is not supported with a sink cache")
        dtypes = [dtype for name, dtype in _QWEN_DTYPES.items() if options.pop(name, False)]
        if dtype := options.pop("torch_dtype", None) or next(iter(dtypes), None):
            options["dtype"] = dtype
        source = find(os.fspath(pretrained_model_name_or_path), options)
        face = streaming if cls._needs_head else streaming_base

        stock = parts.load_weights(source, options, cls._needs_head)
        tokenizer = None
        with suppress(ValueError):  # only a policy that calibrates on a text needs one
            tokenizer = parts.load_tokenizer(source, {})
        try:
            return face(stock, chosen, compile, tokenizer)
        except UnsupportedModelError as error:
            if stock.dtype == torch.float32:
                raise
            failure = str(error).removesuffix(TRY_FLOAT32)
        del stock  # outside the handler, its weights are free again
        stock = parts.load_weights(source, options | {"dtype": torch.float32}, cls._needs_head)
        model = face(stock, chosen, compile, tokenizer)
        warnings.warn(f"Loaded in float32, since in half precision {failure}", stacklevel=2)
        return model


class AutoModel(AutoModelForCausalLM):
    """The same without the head: `forward` gives the last hidden states."""

    _needs_head = False


class AutoTokenizer(transformers.AutoTokenizer):
    """transformers' own, but first-generation Qwen's needs no remote code."""

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Name, *more: Any, **options: Any
    ) -> Any:
        try:
            source = find(os.fspath(pretrained_model_name_or_path), options)
        except ValueError:  # a tokenizer needs no model beside it
            source = None
        if source and parts.is_first_qwen(source):
            return parts.load_tokenizer(source, options)
        return super().from_pretrained(pretrained_model_name_or_path, *more, **options)


def _policy(given: Policy | None, sinks: int | None, window: int | None) -> Policy:
    if given is None:
        return Sink(
            checks.whole("attention_sink_size", 4 if sinks is None else sinks, 0),
            checks.whole("attention_sink_window_size", 1020 if window is None else window, 1),
        )
    if (sinks, window) != (None, None):
        raise ValueError("give policy, or attention_sink_size and its window size: not both")
    return given
