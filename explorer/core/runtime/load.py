"""`load`: from a name to a model that is ready for streams."""

import os
from functools import lru_cache, partial
from typing import Any

import torch

from explorer import checks
from explorer.core.model.anatomy import UnsupportedModelError
from explorer.core.model.finding import find
from explorer.core.model.loading import (
    half_precision,
    load_config,
    load_tokenizer,
    load_weights,
    pick_device,
    require_weights,
)
from explorer.core.runtime.model import Model

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load(
    name: str | os.PathLike[str],
    device: str = "auto",
    dtype: str | torch.dtype = "auto",
    *,
    compile: bool | str = "auto",
    **options: Any,
) -> Model:
    """Load a model, or a PEFT adapter with its base model, from the Hugging Face Hub or a folder.

    device: "auto" takes CUDA, then MPS, then the CPU.
    dtype: "auto" is float32 on the CPU, and half precision on a GPU if that passes the self-check.
    compile: on the CPU, True compiles the one-token step when it first runs, and "auto" once
        steps have taken long enough to repay it. On CUDA, both replay it as a graph.
    options: go to transformers' `from_pretrained`, such as `revision` or `device_map`.
    """
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise ValueError(f"name must be a model's name or folder, not {name!r}")
    checks.one_of("compile", compile, ("auto", True, False))
    name, target = os.fspath(name), pick_device(device)
    dtype = options.pop("torch_dtype", dtype)
    if not isinstance(dtype, torch.dtype):
        checks.one_of("dtype", dtype, ("auto", *_DTYPES))
    source = find(name, options)
    config = load_config(source, options)
    require_weights(source.base())
    tokenizer = load_tokenizer(
        source, {"trust_remote_code": bool(options.get("trust_remote_code"))}
    )

    def build(precision: torch.dtype) -> Model:
        given = {"device_map": target, **options, "dtype": precision}
        model = Model(load_weights(source, given), tokenizer, compile)
        model.travel_by_name(
            partial(_load_once, name, device, precision, compile, _Options(options))
        )
        return model

    if dtype != "auto":
        return build(dtype if isinstance(dtype, torch.dtype) else _DTYPES[dtype])
    if target.type == "cpu" or options.get("device_map") == "cpu":
        return build(torch.float32)
    try:
        return build(half_precision(target, config))
    except UnsupportedModelError:
        pass  # outside the handler, the first copy's weights are free again
    return build(torch.float32)


class _Options(dict[str, Any]):
    """`from_pretrained` arguments that can be part of a cache's key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


@lru_cache(maxsize=1)
def _load_once(
    name: str, device: str, dtype: torch.dtype, compile: bool | str, options: _Options
) -> Model:
    """A pickled model travels as its name, and a worker loads it once for all its tasks."""
    return load(name, device, dtype, compile=compile, **options)
