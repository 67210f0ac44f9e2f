"""Reads the state of a model that the user holds, and so can change at any time."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from explorer.app.state.setup import Fingerprint
from explorer.core.checked_model import Model
from explorer.core.model.twin import HOOKS
from explorer.text import chat

_LIBRARIES = {"torch", "transformers", "kernels", "accelerate", "peft", "bitsandbytes", "explorer"}


def fingerprint_of(model: Model) -> Fingerprint:
    """Return what the model's results depend on, but for a user's code. It reads each weight."""
    revision, tokenizer = model.revision(), model.tokenizer
    text = tokenizer and (
        len(tokenizer),
        tokenizer.chat_template,
        chat.stop_tokens(model.hf_model, tokenizer),
    )
    contents = weakref.ref(model), model.weights_checksum(), text
    return Fingerprint(revision, contents, not all(map(_is_from_a_library, _code_in(model))))


def _code_in(model: Model) -> Iterator[Any]:
    """Yield the classes, functions and hooks that a forward pass may call."""
    for name in HOOKS:
        yield from getattr(nn.modules.module, f"_global{name}").values()
    for module in model.hf_model.modules():
        yield from (type(module), module.forward, *filter(callable, vars(module).values()))
        for name in HOOKS:
            yield from vars(module)[name].values()


def _is_from_a_library(code: Any) -> bool:
    if isinstance(code, partial):
        return _is_from_a_library(code.func)
    # A function's globals say where it was written, even if it took the name of one that it wraps.
    home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    return str(home).partition(".")[0] in _LIBRARIES
