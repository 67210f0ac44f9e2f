"""A transformers model, examined and checked, ready for streams."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from explorer import checks
from explorer.core.model.anatomy import UnsupportedModelError, examine
from explorer.core.model.guards import TURN, memory_advice
from explorer.core.model.loading import SUPPORTED_TRANSFORMERS, check_kind, check_version
from explorer.core.model.network import Network
from explorer.core.model.selfcheck import self_check
from explorer.core.policies import Dense
from explorer.core.runtime.copying import copying_scores
from explorer.core.runtime.engine import Engine
from explorer.core.runtime.passes import Passes
from explorer.core.text.vocabulary import Vocabulary


class Model:
    """What `load` and `wrap` return; use those to make one.

    It can be pickled, for executors in other processes.
    """

    def __init__(self, hf_model: Any, tokenizer: Any = None, compile: bool | str = "auto") -> None:
        checks.one_of("compile", compile, ("auto", True, False))
        if not isinstance(hf_model, transformers.PreTrainedModel):
            raise ValueError(
                f"hf_model must be a transformers model, not {type(hf_model).__name__}"
            )
        self.hf_model, self.tokenizer = hf_model, tokenizer
        self.name: str = hf_model.name_or_path or type(hf_model).__name__
        check_version()
        check_kind(self.name, hf_model.config)
        if hf_model.get_output_embeddings() is None:
            raise ValueError(f"{self.name} predicts no tokens; load it with AutoModelForCausalLM")
        self.config = hf_model.config.get_text_config()
        self.vocabulary = Vocabulary(tokenizer, hf_model.get_input_embeddings().num_embeddings)
        self.rebuild: Callable[[], Model] = partial(Model, hf_model, tokenizer, compile)
        try:
            with TURN, memory_advice():
                self.passes = Passes(Network(hf_model))
                self.anatomy = anatomy = examine(self.passes.network)
                self.device = "+".join(dict.fromkeys(str(x.device) for x in anatomy.layers))
                self.dtype = str(anatomy.dtype).removeprefix("torch.")
                self.trained_length = anatomy.trained_length
                self.self_check = self_check(hf_model, anatomy, self.vocabulary, self._read_densely)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{self.name} cannot be run: {error}") from None
        except (RuntimeError, TypeError, AttributeError, LookupError, ValueError) as error:
            raise UnsupportedModelError(
                f"{self.name} cannot be run: its attention does not fit ours on transformers "
                f"{transformers.__version__} (supported: {SUPPORTED_TRANSFORMERS}). {error!r}"
            ) from error
        if compile:
            self.passes.speed_up(hf_model, self.anatomy, at_once=compile != "auto")

    def __repr__(self) -> str:
        return f"Model({self.name}, {self.device}, {self.dtype})"

    def __reduce__(self) -> tuple[Callable[[], "Model"], tuple[()]]:
        return self.rebuild, ()

    @property
    def cache_shape(self) -> tuple[int, int]:
        return len(self.anatomy.layers), self.anatomy.groups

    @cached_property
    def copying_scores(self) -> np.ndarray:
        with TURN:
            return copying_scores(self, self.vocabulary)

    def _read_densely(self, first: list[int], second: list[int]) -> tuple[Tensor, Tensor]:
        """Through each form of attention: fused, for a lone token, and with its weights."""
        engine = Engine(self, Dense())
        parts = (first[:-1], first[-1:])
        logits = [tried.logits for part in parts for tried in engine.read(part, logits=len(part))]
        self.logits_device = engine.logits.device
        tried, layers = engine.attempt(second), []
        for layer in range(len(tried.results)):
            by_column = tried.attention(layer).flatten(0, 1)
            by_index = by_column.new_zeros(*by_column.shape[:2], len(first) + len(second))
            layers.append(
                by_index.index_add(2, tried.origins(layer)[0].clamp(min=0), by_column).cpu()
            )
        return torch.cat([*logits, tried.logits]).cpu(), torch.stack(layers)


@checks.known_keywords
def wrap(hf_model: Any, tokenizer: Any = None, *, compile: bool | str = "auto") -> Model:
    """Use a transformers model that is already loaded. It is not changed, and no weight is copied.

    Wrap it again after moving it to another device or precision.
    """
    return Model(hf_model, tokenizer, compile)


def require_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise ValueError(f"model must come from load() or wrap(), not be a {type(model).__name__}")
    return model
