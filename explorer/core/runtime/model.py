"""A transformers model, examined and checked, ready for streams."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import transformers
from packaging.specifiers import SpecifierSet
from torch import Tensor

from explorer import checks
from explorer.core.model.anatomy import UnsupportedModelError, examine
from explorer.core.model.guards import memory_advice
from explorer.core.model.network import Network
from explorer.core.model.selfcheck import self_check
from explorer.core.runtime.attention import Job, Result
from explorer.core.runtime.compiled import CompiledStep
from explorer.core.text.vocabulary import Vocabulary

SUPPORTED_TRANSFORMERS = ">=5.17,<6"


class Model:
    """What `load` and `wrap` return. It can be pickled, for executors in other processes."""

    def __init__(self, hf_model: Any, tokenizer: Any, compile: bool | str) -> None:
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
        self._rebuild: Callable[[], Model] = partial(Model, hf_model, tokenizer, compile)
        self.compiled: CompiledStep | None = None
        try:
            with memory_advice():
                self._network = Network(hf_model)
                self.anatomy = anatomy = examine(self._network)
                self.device = "+".join(dict.fromkeys(str(x.device) for x in anatomy.layers))
                self.dtype = str(anatomy.dtype).removeprefix("torch.")
                self.trained_length = anatomy.trained_length
                self.self_check = self_check(self)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{self.name} cannot be run: {error}") from None
        except (RuntimeError, TypeError, AttributeError, LookupError, ValueError) as error:
            raise UnsupportedModelError(
                f"{self.name} cannot be run: its attention does not fit ours on transformers "
                f"{transformers.__version__} (supported: {SUPPORTED_TRANSFORMERS}). {error!r}"
            ) from error
        if compile:
            self.compiled = CompiledStep(hf_model, self.anatomy, at_once=compile != "auto")

    def __repr__(self) -> str:
        return f"Model({self.name}, {self.device}, {self.dtype})"

    def __reduce__(self) -> tuple[Callable[[], "Model"], tuple[()]]:
        return self._rebuild, ()

    def _run(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        jobs: Sequence[Job],
        checkpoint: Callable[[], None] | None,
    ) -> tuple[Tensor, Tensor, list[Result]]:
        plain = partial(self._network.run, tokens, positions, jobs, checkpoint)
        return self.compiled.run(tokens, positions, jobs, plain) if self.compiled else plain()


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
