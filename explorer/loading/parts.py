"""Loads a model's config, weights and tokenizer, and refuses those that do not belong together."""

import threading
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from explorer.core.model.guards import TENSOR_LOCK, memory_advice
from explorer.core.model.supported import check_kind, check_version
from explorer.loading import qwen1
from explorer.loading.adapters import require_whole_adapter, with_adapter
from explorer.loading.bars import DownloadBar, hub_bars_hidden, transformers_bars_as_text
from explorer.loading.faults import INDEX, READ_ERRORS, fault_in, misfit, weight_files
from explorer.loading.finding import ADAPTER, CONFIG, SOURCE_OPTIONS, Source
from explorer.loading.hub_kernels import without_hub_kernels

_WEIGHT_FILES = ("*.safetensors", "*.index.json", "pytorch_model*.bin", "*.gguf")
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "tekken.json", qwen1.VOCABULARY)
# from_pretrained changes torch's defaults while it runs. Only on MPS must streams wait for it too.
LOADING = TENSOR_LOCK if torch.mps.is_available() else threading.Lock()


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


def auto_class(config: Any) -> Any:
    reads_only_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if reads_only_text else transformers.AutoModelForImageTextToText


@hub_bars_hidden()
def load_config(source: Source, options: dict[str, Any]) -> Any:
    check_version()
    source, trusted = source.base(), options.get("trust_remote_code") or False  # None would prompt
    given = source.settings(CONFIG)
    try:
        if given.get("model_type") == qwen1.MODEL_TYPE:
            return qwen1.config_of(given)
        config = AutoConfig.from_pretrained(
            source.name, trust_remote_code=trusted, **source.arguments
        )
    except Exception as error:  # a config's own checks raise errors of their own
        if "trust_remote_code" not in str(error):
            file = source.folder / (source.gguf or CONFIG)
            fault = fault_in(file.parent, file.name)
            raise ValueError(fault or f"cannot read {file}: {error!r}") from error
        raise ValueError(
            f"{source.name} needs its own remote code, which is not run here. Use a model that "
            "transformers implements"
        ) from error
    check_kind(source.name, config)
    return config


@hub_bars_hidden()
def load_weights(source: Source, options: dict[str, Any], needs_head: bool = True) -> Any:
    """The transformers model. `options` go to `from_pretrained`."""
    base, config = source.base(), load_config(source, options)
    options = {
        key: value for key, value in _modernised(options).items() if key not in SOURCE_OPTIONS
    }
    asked_for_random, trusted = map(options.get, ("ignore_mismatched_sizes", "trust_remote_code"))
    options.setdefault("use_kernels", False)  # or on a GPU some layers come from the Hub, as code
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with LOADING, memory_advice(), transformers_bars_as_text():
            safe = options if trusted else without_hub_kernels(source, config, options)
            model, report = _from_pretrained(base, config, dict(safe))
    except (*READ_ERRORS, TypeError, ImportError) as error:
        fault = fault_in(base.folder, *_WEIGHT_FILES)
        if not fault and base.is_offline and isinstance(error, OSError):
            raise not_downloaded(base.name) from error
        raise ValueError(f"cannot load {base.name}: {fault or error}") from error
    if (base.folder / ADAPTER).is_file():  # transformers has loaded it too, and reports on it
        require_whole_adapter(model, base, report)
    shortened = "config" in options or any(hasattr(config, x) for x in options if "layer" in x)
    if not asked_for_random and (fault := misfit(model, report, shortened, needs_head)):
        raise ValueError(
            f"{base.folder / (base.gguf or CONFIG)} does not fit the weights beside it: {fault}"
        )
    return with_adapter(model, source) if source.is_adapter else model


def require_weights(source: Source) -> None:
    """Say so before the tokenizer is blamed, if a download never got that far."""
    if source.is_offline and not any(x for kind in _WEIGHT_FILES for x in source.folder.glob(kind)):
        raise not_downloaded(source.name)


def _from_pretrained(source: Source, config: Any, options: dict[str, Any]) -> Any:
    if source.settings(CONFIG).get("model_type") == qwen1.MODEL_TYPE:
        return _first_qwen(source, options)
    usual: dict[str, Any] = {"trust_remote_code": False, "tqdm_class": DownloadBar}
    if source.is_offline:  # with peft installed, it would still ask the Hub for an adapter
        usual["adapter_kwargs"] = {"local_files_only": True}
    return auto_class(config).from_pretrained(source.name, **usual | options | source.arguments)


def _first_qwen(source: Source, options: dict[str, Any]) -> Any:
    given = source.settings(CONFIG)
    given |= {name: options.pop(name) for name in list(options) if name in qwen1.SETTINGS}
    config = qwen1.config_of(given)
    for name in {*options} & {*config.to_dict()} - {"dtype"}:
        setattr(config, name, options.pop(name))
    generation = options.pop("generation_config", None)
    source.file(INDEX)
    weights = qwen1.weights_of(source.file(each.name) for each in weight_files(source.folder))
    options = {"config": config, "state_dict": weights, **options}
    model, report = transformers.Qwen2ForCausalLM.from_pretrained(None, **options)
    own = source.settings("generation_config.json")
    model.generation_config = generation or qwen1.generation_config_of(own)
    model.name_or_path = source.name
    return model, report


def _modernised(options: dict[str, Any]) -> dict[str, Any]:
    """With the arguments of transformers 4 and of Qwen's own code put into today's words."""
    # Attention is ours in any case, and gives what flash attention would.
    rest = {
        k: v for k, v in options.items() if k not in ("use_flash_attn", "use_flash_attention_2")
    }
    names = [name for name in rest if name.startswith(("load_in_", "bnb_4bit_", "llm_int8_"))]
    bits = {name: rest.pop(name) for name in names}
    if unknown := set(bits) - set(signature(transformers.BitsAndBytesConfig).parameters):
        raise ValueError(f"bitsandbytes has no setting {min(unknown)}")
    if bits.get("load_in_4bit") or bits.get("load_in_8bit"):
        if rest.get("quantization_config") is not None:
            raise ValueError("give load_in_4bit or load_in_8bit, or quantization_config: not both")
        rest["quantization_config"] = transformers.BitsAndBytesConfig(**bits)
    elif unused := [name for name in bits if not name.startswith("load_in_")]:
        raise ValueError(f"{unused[0]} needs load_in_4bit or load_in_8bit")
    return rest


def not_downloaded(name: str) -> ValueError:
    return ValueError(
        f"the weights of {name} are not downloaded, and huggingface.co cannot be reached. "
        "Connect to the network, or use a model that is on this machine"
    )


@hub_bars_hidden()
def load_tokenizer(source: Source, options: dict[str, Any]) -> Any:
    """None for bare weights, which can still be fed token ids. `options` go to the tokenizer."""
    source.file("tokenizer_config.json")
    files = (file for pattern in _TOKENIZER_FILES for file in source.folder.glob(pattern))
    if not source.gguf and not any(files):
        if source.is_adapter:
            return load_tokenizer(source.base(), options)
        if Path(source.name).is_dir():
            return None
    options = {key: value for key, value in options.items() if key not in SOURCE_OPTIONS}
    is_qwen = is_first_qwen(source)
    try:
        if is_qwen:
            own = {k: v for k, v in options.items() if k not in ("trust_remote_code", "use_fast")}
            return qwen1.tokenizer_of(source.file(qwen1.VOCABULARY), own)
        given = {"trust_remote_code": False} | options | source.arguments
        tokenizer = AutoTokenizer.from_pretrained(source.name, **given)
    except Exception as error:  # `tokenizers` raises plain ones
        fault = fault_in(source.folder, *_TOKENIZER_FILES)
        if (
            not fault
            and not (source.gguf or is_qwen)
            and not (source.folder / "tokenizer.json").is_file()
        ):
            fault = f"tokenizer.json is missing, and without it: {error}"
        raise ValueError(f"cannot load the tokenizer of {source.name}: {fault or error}") from error
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:  # transformers made up an empty one
        raise ValueError(
            f"{source.folder / 'tokenizer.json'} is missing, so there is no vocabulary"
        )
    return tokenizer


def is_first_qwen(source: Source) -> bool:
    return source.settings("tokenizer_config.json").get("tokenizer_class") == qwen1.TOKENIZER or (
        not source.is_adapter and source.settings(CONFIG).get("model_type") == qwen1.MODEL_TYPE
    )
