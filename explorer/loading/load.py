"""`load`: from a name to a model that is ready for streams."""

import os
import uuid
from functools import partial
from typing import Any, NamedTuple

import torch

from explorer import checks
from explorer.core.checked_model import Model
from explorer.core.model.guards import TENSOR_LOCK
from explorer.loading.finding import find
from explorer.loading.parts import (
    load_config,
    load_tokenizer,
    load_weights,
    pick_device,
    require_weights,
)
from explorer.loading.precision import most_exact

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
    dtype: "auto" is float32, unless a GPU lacks room for that. It is then the half precision that
        the card runs natively, and that is nearest to float32 on this model.
    compile: on the CPU, True compiles the one-token step when it first runs, and "auto" in the
        background once steps have taken a few seconds. On CUDA, both replay it as a graph.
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
        public = _without_secrets(options)
        recipe = _Recipe(name, device, precision, compile, public, uuid.uuid4().hex)
        model.travel_by_name(partial(_load_in_worker, recipe))
        return model

    if dtype != "auto":
        return build(dtype if isinstance(dtype, torch.dtype) else _DTYPES[dtype])
    if target.type == "cpu" or options.get("device_map") == "cpu":
        return build(torch.float32)
    asked = (options.get(name) for name in ("quantization_config", "load_in_4bit", "load_in_8bit"))
    is_quantized = any(asked) or hasattr(config, "quantization_config")
    return most_exact(build, target, config, is_quantized)


class _Recipe(NamedTuple):
    """What a pickled model holds in place of its weights."""

    name: str
    device: str
    dtype: torch.dtype
    compile: bool | str
    options: dict[str, Any]
    call: str  # differs for each call of `load`, since the files may have changed in between


_WORKERS_MODEL: dict[str, tuple[Model, object]] = {}  # the last one, with its revision, by call


def _load_in_worker(recipe: _Recipe, fingerprint: str) -> Model:
    """Load a model once for all of a worker's tasks, and check that it is the caller's."""
    with TENSOR_LOCK:
        model, revision = _WORKERS_MODEL.get(recipe.call, (None, None))
        if model is None or model.revision() != revision:
            model = None  # or two sets of weights would be in memory
            _WORKERS_MODEL.clear()
            name, device, dtype, compile, options, _ = recipe
            model = load(name, device, dtype, compile=compile, **options)
            if model.fingerprint() != fingerprint:
                raise ValueError(
                    f"{name} now holds other weights or settings than when it was loaded, or "
                    "does so on this worker; load it again, and give all workers the same files"
                )
            _WORKERS_MODEL[recipe.call] = model, model.revision()
        return model


def _without_secrets(options: dict[str, Any]) -> dict[str, Any]:
    """Leave out Hub tokens, and proxies, which may name a password. Workers use their own."""
    return {
        name: _without_secrets(value) if type(value) is dict else value
        for name, value in options.items()
        if name not in ("token", "use_auth_token", "proxies") or isinstance(value, bool)
    }
