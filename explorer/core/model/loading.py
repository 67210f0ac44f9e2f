"""Loading a model by name, with an error that says which thing went wrong."""

import os
import threading
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from explorer import checks
from explorer.core.model.anatomy import UnsupportedModelError
from explorer.core.model.guards import memory_advice
from explorer.core.runtime.model import Model, check_kind, check_version

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Arguments that say where files come from, so the config and the tokenizer need them too.
_SOURCE_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_LOADING = threading.Lock()  # from_pretrained changes torch's defaults while it runs


def load(
    name: str | os.PathLike[str],
    device: str = "auto",
    dtype: str | torch.dtype = "auto",
    *,
    compile: bool | str = "auto",
    **options: Any,
) -> Model:
    """Load a model from the Hugging Face Hub or a folder.

    device: "auto" takes CUDA, then MPS, then the CPU.
    dtype: "auto" is float32 on the CPU, and half precision on a GPU if that passes the self-check.
    compile: True compiles the one-token step when it first runs. "auto" does so once
        steps have taken long enough to repay it.
    options: go to transformers' `from_pretrained`, such as `revision` or `device_map`.
    """
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise ValueError(f"name must be a model's name or folder, not {name!r}")
    checks.one_of("compile", compile, ("auto", True, False))
    name, target = os.fspath(name), pick_device(device)
    dtype = options.pop("torch_dtype", dtype)
    if not isinstance(dtype, torch.dtype):
        checks.one_of("dtype", dtype, ("auto", *_DTYPES))
    config, source = find(name, options)
    tokenizer = _tokenizer(name, source)

    def build(precision: torch.dtype) -> Model:
        given = {"device_map": target, **options, **source, "dtype": precision}
        model = Model(pretrained(name, **given), tokenizer, compile)
        model._rebuild = partial(_load_once, name, device, precision, compile, _Options(options))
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


def pick_device(device: Any) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if device == "auto":
        return torch.device(next(kind for kind, there in available.items() if there))
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or not available.get(chosen.type):
        here = ", ".join(repr(kind) for kind, there in available.items() if there)
        raise ValueError(f"device {device!r} is not available; this machine has 'auto', {here}")
    return chosen


def half_precision(device: torch.device, config: Any) -> torch.dtype:
    """bfloat16 where the GPU has it, unless the weights were saved in float16."""
    has_bfloat = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat and config.dtype != torch.float16 else torch.float16


def find(name: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A model's config, and the arguments with which to fetch its other files."""
    check_version()
    source = {key: options[key] for key in _SOURCE_OPTIONS if key in options}
    if not Path(name).is_dir():
        if source.get("local_files_only") or not _hub_answers(name):
            source["local_files_only"] = True  # or each file would be tried for half a minute
        _reach(name, source)
    elif not Path(name, source.get("subfolder", ""), "config.json").is_file():
        raise ValueError(f"the folder {name} holds no model: it has no config.json")
    source["trust_remote_code"] = options.get("trust_remote_code", False)  # None would prompt
    try:
        config = AutoConfig.from_pretrained(name, **source)
    except (ValueError, OSError) as error:
        if "trust_remote_code" not in str(error):
            raise ValueError(f"cannot read the config of {name}: {error}") from error
        raise ValueError(
            f"{name} needs its own remote code, which is not run here. Use a model that "
            "transformers implements: for first-generation Qwen, that is Qwen2 or later"
        ) from error
    check_kind(name, config)
    return config, source


def _hub_answers(name: str) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except (hub.HfHubHTTPError, hub.HFValidationError):
        pass  # `_reach` will say what is wrong
    except Exception:  # the HTTP client and its errors differ between versions
        return False
    return True


def _reach(name: str, source: dict[str, Any]) -> None:
    try:
        hf_hub_download(name, "config.json", **source)
    except hub.HFValidationError as error:
        raise ValueError(f"{name!r} is neither a folder nor a name like 'owner/model'") from error
    except hub.GatedRepoError as error:
        raise ValueError(
            f"{name} is gated: accept its licence on huggingface.co, then run `hf auth login`"
        ) from error
    except hub.RevisionNotFoundError as error:
        raise ValueError(f"{name} has no revision {source.get('revision')!r}") from error
    except (hub.HfHubHTTPError, hub.LocalEntryNotFoundError) as error:
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if answer is None:
            raise ValueError(
                f"{name} has not been downloaded, and huggingface.co cannot be reached. "
                "Connect to the network, or use a model that is on this machine"
            ) from error
        if answer.status_code not in (401, 403, 404):
            raise ValueError(f"huggingface.co failed to serve {name}; try again later") from error
        raise ValueError(
            f"huggingface.co has no model {name} that you can read. Check the spelling; "
            "for a private model, run `hf auth login`"
        ) from error


def pretrained(name: str, **options: Any) -> Any:
    try:
        with _LOADING, memory_advice():
            return AutoModelForCausalLM.from_pretrained(name, **options)
    except (OSError, TypeError, ImportError) as error:
        raise ValueError(f"cannot load {name}: {error}") from error


def _tokenizer(name: str, source: dict[str, Any]) -> Any:
    """None for a folder of bare weights, which can still be fed token ids."""
    folder = Path(name, source.get("subfolder", ""))
    if folder.is_dir() and not [*folder.glob("tokenizer*"), *folder.glob("vocab*")]:
        return None
    try:
        return AutoTokenizer.from_pretrained(name, **source)
    except (OSError, ValueError, ImportError) as error:
        raise ValueError(f"cannot load the tokenizer of {name}: {error}") from error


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
