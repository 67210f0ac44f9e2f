"""What `dtype="auto"` comes to on a GPU."""

from collections.abc import Callable
from copy import deepcopy
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from explorer.bundle import sample_text
from explorer.core.cache.memory import free_memory
from explorer.core.checked_model import Model
from explorer.core.model.anatomy import UnsupportedModelError, setting, trained_length
from explorer.core.model.guards import on_device
from explorer.core.model.network import input_device
from explorer.core.model.twin import twin_of
from explorer.loading.parts import LOADING, auto_class
from explorer.words import size_text

_SHARE = 0.6  # of the free memory, which the weights and the cache may take in float32
_CACHE_TOKENS = 16_384  # or the trained length
_TRIAL_TOKENS = 48


def native_halves(device: torch.device) -> list[torch.dtype]:
    """Before Ampere, CUDA only emulates bfloat16."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return [torch.float16]
    return [torch.float16, torch.bfloat16]


def most_exact(
    build: Callable[[torch.dtype], Model], device: torch.device, config: Any, is_quantized: bool
) -> Model:
    """float32 if that fits with room to spare, and else the nearest half precision."""
    reason = "its weights are quantized"
    if not is_quantized:
        needed, free = float32_bytes(config), free_memory(device)
        if needed <= _SHARE * free:
            return build(torch.float32)
        reason = f"float32 would take {size_text(needed)} of the {size_text(free)} that are free"
    first, *others = native_halves(device)
    model = _if_it_passes(build, first)
    for other in others:
        if model is None or (not is_quantized and _nearest(model, other) == other):
            model = None  # or two sets of weights would be in memory
            model = _if_it_passes(build, other)
    if model is None:
        return build(torch.float32)
    model.notes.append(f"It runs in {model.dtype}, since {reason}.")
    return model


def float32_bytes(config: Any) -> int:
    """Of the weights, and of a full cache."""
    with LOADING, torch.device("meta"):
        weights = auto_class(config).from_config(deepcopy(config)).num_parameters()
    text = config.get_text_config()
    heads = setting(text, "num_attention_heads") or 1
    channels = setting(text, "head_dim") or text.hidden_size // heads
    token = 2 * text.num_hidden_layers * (setting(text, "num_key_value_heads") or heads) * channels
    return 4 * (weights + token * min(trained_length(text) or _CACHE_TOKENS, _CACHE_TOKENS))


def _if_it_passes(build: Callable[[torch.dtype], Model], dtype: torch.dtype) -> Model | None:
    try:
        return build(dtype)
    except UnsupportedModelError:
        return None


def _nearest(model: Model, other: torch.dtype) -> torch.dtype:
    """The model's own precision or the `other`, by their predictions on a short text."""
    most, own = min(_TRIAL_TOKENS, model.trained_length or _TRIAL_TOKENS), model.anatomy.dtype
    ids = list(range(most))
    if model.tokenizer:
        ids = model.vocabulary.ids(sample_text(), most=most)
    twin = twin_of(model.hf_model)

    def log_chances(dtype: torch.dtype) -> Tensor:
        with on_device(), _Casting(own, dtype):
            given = torch.tensor([ids], device=input_device(twin)) % model.vocabulary.size
            return twin(given, use_cache=False).logits.float().log_softmax(-1).cpu()

    exact = log_chances(torch.float32)
    errors = {x: (exact.exp() * (log_chances(x) - exact).abs()).sum() for x in (own, other)}
    return min(errors, key=lambda dtype: float(errors[dtype].nan_to_num(inf)))


class _Casting(TorchDispatchMode):
    """Runs a model in another precision, casting a weight only for as long as it is used."""

    def __init__(self, stored: torch.dtype, wanted: torch.dtype) -> None:
        super().__init__()
        self._stored, self._wanted = stored, wanted

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def cast(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype == self._stored:
                return value.to(self._wanted)
            return self._wanted if value is self._stored else value

        return func(*tree_map(cast, args), **tree_map(cast, kwargs or {}))
