"""Keeps transformers and bitsandbytes from fetching kernels, which are code, from the Hub."""

import logging
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import transformers

from explorer.loading.finding import ADAPTER, Source

# Quantization methods whose packed weights need such kernels, each with the class that unpacks it.
_UNPACKED_BY = {
    "mxfp4": "Mxfp4Config",
    "fp8": "FineGrainedFP8Config",
    "mxfp8": "FineGrainedFP8Config",
    "metal": "MetalConfig",
}
# Those for which transformers fetches none. Any other method is taken to need one, a new one too.
_NEED_NO_KERNEL = (
    *("aqlm", "auto-round", "awq", "bitnet", "bitsandbytes", "compressed-tensors", "fouroversix"),
    *("fp_quant", "gemma", "gptq", "higgs", "hqq", "quanto", "quark", "sinq", "spqr", "torchao"),
    "vptq",
)
_BUILT_IN = (None, "eager", "sdpa", "grouped_mm", "batched_mm")  # attention, and experts


def without_hub_kernels(source: Source, config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return `from_pretrained`'s options such that no checkpoint's settings can fetch a kernel.

    What the caller has asked for by name stays. A checkpoint that needs a kernel is refused.
    """
    options = dict(options)
    for name in ("attn_implementation", "experts_implementation"):
        if getattr(config, f"_{name}") not in _BUILT_IN:
            options.setdefault(name, "eager")

    parts = config, config.get_text_config()
    saved: Any = next(filter(None, (getattr(x, "quantization_config", None) for x in parts)), {})
    method = saved.get("quant_method")
    if method in _UNPACKED_BY and options.get("quantization_config") is None:
        options["quantization_config"] = getattr(transformers, _UNPACKED_BY[method])(
            dequantize=True
        )
    is_safe = method is None or method in _UNPACKED_BY or method in _NEED_NO_KERNEL
    if not is_safe or (source.gguf and _gguf_takes_kernels(source, source.gguf)):
        raise ValueError(
            f"to load {source.name} ({method or source.gguf}), transformers may fetch kernel code "
            "from huggingface.co and run it. To allow that, give load() trust_remote_code=True"
        )

    is_bitsandbytes = method == "bitsandbytes" or any(name.startswith("load_in") for name in saved)
    is_asked_for = isinstance(options.get("quantization_config"), transformers.BitsAndBytesConfig)
    if is_bitsandbytes or is_asked_for or (source.folder / ADAPTER).is_file():  # peft imports it
        _import_bitsandbytes()
    return options


def _gguf_takes_kernels(source: Source, file: str) -> bool:
    """transformers unpacks most architectures by itself, and has kernels for a few."""
    from transformers.integrations.gguf.reader import read_gguf_metadata
    from transformers.integrations.gguf.utils import is_gguf_arch_supported

    metadata, _ = read_gguf_metadata(str(source.file(file)))
    return bool(is_gguf_arch_supported(metadata["general.architecture"]))


def _import_bitsandbytes() -> None:
    """On a CPU with AVX512-BF16, its first import fetches a kernel if it can import `kernels`."""
    if "bitsandbytes" in sys.modules:
        return
    modules: dict[str, Any] = sys.modules
    kernels, log = modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    modules["kernels"], log.disabled = None, True  # it would advise installing that package
    try:
        with suppress(ImportError):
            import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        log.disabled = False
        if kernels:
            modules["kernels"] = kernels
