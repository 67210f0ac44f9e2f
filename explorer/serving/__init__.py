"""How to run a policy on a serving engine. docs/serving.md says what was checked, and how."""

from typing import Any

from explorer import checks
from explorer.policies import Policy
from explorer.serving.base import Lengths, Serving, ServingEngine
from explorer.serving.kvpress import Kvpress
from explorer.serving.llama_cpp import LlamaCpp
from explorer.serving.mlx_lm import MlxLm
from explorer.serving.paged import Sglang, Vllm
from explorer.serving.tensorrt import TensorRtLlm

ENGINES: dict[str, ServingEngine] = {
    engine.name: engine
    for engine in (LlamaCpp(), MlxLm(), Vllm(), Sglang(), TensorRtLlm(), Kvpress())
}


def engine_named(name: str) -> ServingEngine:
    """However it is written: "mlx_lm" and "llamacpp" will do."""
    found = (x for x in ENGINES if _letters(x) == _letters(str(name)))
    return ENGINES[checks.one_of("engine", next(found, name), ENGINES)]


@checks.known_keywords
def serving_options(
    policy: Policy, engine: str, model: Any = None, *, tokens: int | None = None
) -> Serving:
    """The flags that run `policy` on llama.cpp, MLX-LM, vLLM, SGLang, TensorRT-LLM or kvpress.

    If the engine cannot run just that, a ValueError names the nearest policy that it can. The
    flags are fitted to the `model`, and to the `tokens` of the longest text with its reply.
    """
    if not isinstance(policy, Policy):
        raise ValueError(f"policy must be a cache policy such as Sink(4, 250), not {policy!r}")
    if model is not None and not hasattr(model, "anatomy"):
        raise ValueError(f"model must come from load() or wrap(), not be a {type(model).__name__}")
    lengths = Lengths() if tokens is None else Lengths(checks.whole("tokens", tokens, 1))
    return engine_named(engine).options(policy, model, lengths)


def _letters(name: str) -> str:
    return "".join(filter(str.isalpha, name.lower()))
