"""Engines that keep every token, in pages."""

from typing import Any

from explorer.serving.base import Lengths, Serving, ServingEngine


class Vllm(ServingEngine):
    name, version, can = "vLLM", "0.36.0", "keep everything"

    def fill(self, serving: Serving, model: Any, lengths: Lengths) -> None:
        if stored := serving.policy.rules.format:
            serving.flags.extend(["--kv-cache-dtype", stored.name])
            if stored.spares_ends:
                serving.notes.append(
                    "A prompt's first chunk attends to unrounded keys, and so loses less."
                )


class Sglang(Vllm):
    name, version = "SGLang", "1.0.1"
