"""Engines that keep every token, in pages."""

from typing import Any

from explorer.serving.base import CannotRunError, Lengths, Serving, ServingEngine


class Vllm(ServingEngine):
    name, version, can = "vLLM", "0.36.0", "keep everything"

    def fill(self, serving: Serving, model: Any, lengths: Lengths) -> None:
        if stored := serving.policy.rules.format:
            serving.flags.extend(["--kv-cache-dtype", stored.name])
            if stored.name.startswith("turboquant"):
                if model and (model.anatomy.native_window or model.anatomy.learned_sink):
                    raise CannotRunError(
                        "its attention for TurboQuant takes no sliding window and no learned sinks"
                    )
                serving.notes.append(
                    "A prompt's first chunk attends to unrounded keys, and so loses less."
                )
                if model is None:
                    serving.notes.append(
                        "It does not start on a model with a sliding window or learned sinks."
                    )


class Sglang(Vllm):
    name, version = "SGLang", "1.0.1"
