"""PEFT's wrappers. An adapter that lives in a model's own modules needs nothing from us."""

from typing import Any

from explorer.core.model.anatomy import UnsupportedModelError
from explorer.core.model.faults import fault_in
from explorer.core.model.finding import Source
from explorer.core.model.twin import HOOKS


def without_wrapper(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, with the adapter's layers still in it."""
    for name, config in getattr(model, "peft_config", {}).items():
        by_call = config.peft_type in ("XLORA", "POLY")
        if by_call or config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedModelError(
                f"the adapter {name!r} ({config.peft_type.value}) cannot be run: it changes the "
                "model's inputs on each call. Those that only change layers, such as LoRA, work"
            )
    if not hasattr(model, "get_base_model"):
        return model
    if any(vars(each)[field] for each in (model, model.base_model) for field in HOOKS):
        raise UnsupportedModelError(
            "a hook on the PeftModel itself would not run; put it on model.get_base_model()"
        )
    return model.get_base_model()


def with_adapter(model: Any, adapter: Source) -> Any:
    try:
        from peft import PeftModel
    except ImportError:
        raise ValueError(f"{adapter.name} is an adapter, which needs: pip install peft") from None
    if not any(adapter.file(f"adapter_model.{kind}").is_file() for kind in ("safetensors", "bin")):
        raise ValueError(f"{adapter.folder / 'adapter_model.safetensors'} is missing")
    if fault := fault_in(adapter.folder, "adapter_model.*"):
        raise ValueError(fault)
    try:
        model = without_wrapper(PeftModel.from_pretrained(model, adapter.name, **adapter.options))
    except RuntimeError as error:
        raise ValueError(f"{adapter.name} does not fit its base model: {error}") from error
    model.name_or_path = adapter.name
    return model
