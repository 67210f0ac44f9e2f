"""Loading for the page, where a visitor may type the name: no folders, pickles or remote code."""

import re
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from huggingface_hub import get_hf_file_metadata, hf_hub_url

from explorer.app.serve.audience import others_can_reach
from explorer.app.serve.weights import download_weights
from explorer.app.state.setup import MODELS
from explorer.app.state.worker import Report
from explorer.core.checked_model import Model
from explorer.loading import parts as loading
from explorer.loading.finding import ADAPTER, CONFIG, Source, find
from explorer.loading.load import load

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_IN_USE: WeakValueDictionary[tuple[str, str, str], Model] = WeakValueDictionary()


def open_model(name: str, device: str, dtype: str, trusted: bool, report: Report) -> Model:
    """`trusted` names came from whoever started the page, and may be folders or private."""
    is_visitors = not trusted and name not in MODELS and others_can_reach()
    if not trusted:
        _require_hub_name(name, is_visitors)
    if (model := _IN_USE.get((name, device, dtype))) is not None:
        return model  # a notebook's cell was run again
    source = base = find(name, {"token": False} if is_visitors else {})
    if source.is_adapter:
        if not trusted:
            named = str(source.settings(ADAPTER).get("base_model_name_or_path"))
            _require_hub_name(named, is_visitors)
        if not source.file("adapter_model.safetensors").is_file():
            raise _no_safetensors(source)
        base = source.base()
    loading.load_config(base, {})  # so that nothing is downloaded for a model that cannot run
    if not Path(base.name).is_dir():
        if not download_weights(base, report):
            raise _no_safetensors(base)
    elif not any(base.folder.glob("*.safetensors")):
        raise _no_safetensors(base)
    report(f"Loading and checking {name}", None)
    options = {"use_safetensors": True, "attn_implementation": "eager", **base.options}
    model = load(name, device, dtype, **options)
    if model.tokenizer is None:
        raise ValueError(f"{name} has no tokenizer (no tokenizer.json), so it cannot read a text")
    _IN_USE[name, device, dtype] = model
    return model


def _require_hub_name(name: str, public: bool) -> None:
    if not _HUB_NAME.fullmatch(name) or Path(name).exists():
        raise ValueError(
            f"{name!r} is not a model's name on huggingface.co, such as EleutherAI/pythia-70m. "
            "To use a folder, give it at launch: sink-explorer --model FOLDER"
        )
    if public and not _is_public(name):
        raise ValueError(
            f"huggingface.co shows no public model {name}, or cannot be reached. Others can reach "
            "this page, so it loads only public models, and the one given at launch with --model"
        )


def _is_public(name: str) -> bool:
    """Ask the Hub itself, since a download that it refuses falls back to the owner's cache."""
    for file in (CONFIG, ADAPTER):
        with suppress(Exception):  # the HTTP client and its errors differ between versions
            get_hf_file_metadata(hf_hub_url(name, file), token=False)
            return True
    return False


def _no_safetensors(source: Source) -> ValueError:
    if source.is_offline and not any(source.folder.glob("*.bin")):
        return loading.not_downloaded(source.name)
    return ValueError(
        f"No safetensors weights of {source.name} can be found. Pickled weights can run code, so "
        "the page does not load them; if you trust them, use ex.Explorer(model=ex.load(name))"
    )
