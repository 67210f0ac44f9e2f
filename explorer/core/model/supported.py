"""Refuses the libraries, kinds of model and adapters that cannot be run at all."""

from typing import Any

import transformers
from packaging.specifiers import SpecifierSet

from explorer.core.model.anatomy import UnsupportedModelError
from explorer.core.model.twin import HOOKS

SUPPORTED_TRANSFORMERS = ">=5.17,<6"
_WRITERS = (
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)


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
    elif hasattr(config, "decoder_layers") and hasattr(config, "encoder_layers"):
        kind = "one half of an encoder-decoder model"
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        kind = "an encoder, which reads a whole text at once"
    elif not hasattr(text, "num_attention_heads") or hasattr(text, "state_size"):
        kind = "a state-space or recurrent model, which has no key-value cache"
    elif not any(type(config) in each for each in _WRITERS):
        kind = "not a language model that writes text"
    else:
        return
    raise UnsupportedModelError(
        f"{name} is {kind}. Sink Explorer runs decoder-only attention models, "
        "such as HuggingFaceTB/SmolLM2-135M"
    )


def without_wrapper(model: Any) -> Any:
    """Return the transformers model inside a `PeftModel`, with the adapter's layers still in it."""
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
