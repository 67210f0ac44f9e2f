"""PEFT's wrappers. An adapter that lives in a model's own modules needs nothing from us."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import torch
from packaging.version import Version

from explorer.core.model.supported import without_wrapper
from explorer.loading.faults import fault_in
from explorer.loading.finding import ADAPTER, Source

_OLDEST_PEFT = "0.22"  # which can refuse weights that it has no place for
_COMPILED = "_orig_mod."  # `torch.compile` puts this into the names of a model's weights


def with_adapter(model: Any, adapter: Source) -> Any:
    """Add the adapter to its base model. Each of its weights is used, or it is refused."""
    peft = _peft(adapter)
    if not any(adapter.file(f"adapter_model.{kind}").is_file() for kind in ("safetensors", "bin")):
        raise ValueError(f"{adapter.folder / 'adapter_model.safetensors'} is missing")
    if fault := fault_in(adapter.folder, "adapter_model.*"):
        raise ValueError(fault)
    try:
        with _with_plain_names(peft, adapter.folder) as folder:
            wrapper = peft.PeftModel.from_pretrained(model, folder, strict_adapter_check="error")
    except (RuntimeError, KeyError, ValueError) as error:
        raise ValueError(f"{adapter.name} does not fit its base model: {error}") from error
    model = without_wrapper(wrapper)
    model.name_or_path = adapter.name
    return model


def require_whole_adapter(model: Any, source: Source, report: dict[str, Any]) -> None:
    """Check an adapter that lies beside its model, given `from_pretrained`'s loading info."""
    _peft(source)  # without which transformers leaves the adapter out
    unfit = sorted({*report["unexpected_keys"], *report["missing_keys"]})
    if unfit or not hasattr(model, "peft_config"):
        raise ValueError(
            f"the adapter in {source.name} does not fit the model beside it: "
            f"{', '.join(unfit[:3]) or 'all of it'} would be unused or random. Put the adapter "
            "in a folder of its own"
        )


def _peft(adapter: Source) -> ModuleType:
    needs = f"{adapter.name} holds an adapter, which needs: pip install 'peft>={_OLDEST_PEFT}'"
    try:
        import peft
    except ImportError:
        raise ValueError(needs) from None
    if Version(peft.__version__) < Version(_OLDEST_PEFT):
        raise ValueError(needs)
    return peft


@contextmanager
def _with_plain_names(peft: ModuleType, folder: Path) -> Iterator[str]:
    """Yield the adapter's folder or, if it was saved from a compiled model, a renamed copy."""
    weights = peft.load_peft_weights(str(folder), "cpu")
    if not any(_COMPILED in name for name in weights):
        yield str(folder)
        return
    with TemporaryDirectory() as copy:
        renamed = {name.replace(_COMPILED, ""): weight for name, weight in weights.items()}
        torch.save(renamed, Path(copy, "adapter_model.bin"))
        settings = (folder / ADAPTER).read_bytes()
        Path(copy, ADAPTER).write_bytes(settings.replace(_COMPILED.encode(), b""))
        yield copy
