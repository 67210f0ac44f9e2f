"""Finding and loading a model's files, with an error that says which thing went wrong."""

import threading
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from packaging.specifiers import SpecifierSet
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from explorer.core.model.anatomy import UnsupportedModelError
from explorer.core.model.guards import TURN, memory_advice

SUPPORTED_TRANSFORMERS = ">=5.17,<6"
# Arguments that say where files come from, so the config and the tokenizer need them too.
_SOURCE_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
# from_pretrained changes torch's defaults while it runs. Only on MPS must streams wait for it too.
_LOADING = TURN if torch.mps.is_available() else threading.Lock()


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


def load_tokenizer(name: str, source: dict[str, Any]) -> Any:
    """None for a folder of bare weights, which can still be fed token ids."""
    folder = Path(name, source.get("subfolder", ""))
    if folder.is_dir() and not [*folder.glob("tokenizer*"), *folder.glob("vocab*")]:
        return None
    try:
        return AutoTokenizer.from_pretrained(name, **source)
    except (OSError, ValueError, ImportError) as error:
        raise ValueError(f"cannot load the tokenizer of {name}: {error}") from error


def check_version() -> None:
    if not SpecifierSet(SUPPORTED_TRANSFORMERS).contains(
        transformers.__version__, prereleases=True
    ):
        raise ValueError(
            f"transformers {transformers.__version__} is installed, but Sink Explorer supports "
            f"{SUPPORTED_TRANSFORMERS}: pip install 'transformers{SUPPORTED_TRANSFORMERS}'"
        )


def check_kind(name: str, config: Any) -> None:
    text = config.get_text_config()
    if config.is_encoder_decoder:
        kind = "an encoder-decoder model"
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        kind = "an encoder, which reads a whole text at once"
    elif not hasattr(text, "num_attention_heads") or hasattr(text, "state_size"):
        kind = "a state-space or recurrent model, which has no key-value cache"
    elif type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        kind = "not a language model that writes text"
    else:
        return
    raise UnsupportedModelError(
        f"{name} is {kind}. Sink Explorer runs decoder-only attention models, "
        "such as HuggingFaceTB/SmolLM2-135M"
    )
