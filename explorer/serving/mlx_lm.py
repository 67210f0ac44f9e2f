from typing import Any

from explorer.policies import Policy, Sink
from explorer.serving.base import CannotRunError, Lengths, Serving, ServingEngine, rounded_up

_STEP = 256  # tokens by which a cache grows
# The types whose code leaves the cache to the engine. Others ignore --max-kv-size.
_PLAIN_CACHE = {
    *("cohere", "gemma", "glm", "glm4", "gpt_neox", "gptj", "granite", "mixtral", "olmo", "olmo2"),
    *("olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "stablelm"),
}


class MlxLm(ServingEngine):
    name, version = "MLX-LM", "0.32.2"
    can = "keep everything, or 4 sinks and a window at their original positions"

    def nearest(self, policy: Policy) -> Policy:
        if type(policy) is not Sink or not policy.sinks:
            return super().nearest(policy)
        return Sink(4, max(1, policy.budget - 4), "original")

    def places(self, policy: Policy, model: Any, length: int, window: int | None) -> int:
        most = policy.budget + 1 if policy.budget else window
        return min(filter(None, (most, rounded_up(length, _STEP))))

    def holds_latents(self, model: Any) -> bool:
        return bool(model.config.model_type != "deepseek_v2")

    def fill(self, serving: Serving, model: Any, lengths: Lengths) -> None:
        policy, flags, notes = serving.policy, serving.flags, serving.notes
        anatomy = model and model.anatomy
        if model and model.dtype == "float32":
            notes.append(
                "Its cache has the checkpoint's precision, and bytes are counted in half: convert "
                "a float32 one with mlx_lm.convert --dtype float16."
            )
        if stored := policy.rules.format:
            if policy.budget or (anatomy and anatomy.native_window):
                cache = "--max-kv-size" if policy.budget else "this model's own window"
                raise CannotRunError(f"--kv-bits raises an error on the rotating cache of {cache}")
            if anatomy and anatomy.learned_sink:
                raise CannotRunError("its rounded attention has no learned sink")
            flags += ["--kv-bits", str(stored.keys.bits), "--quantized-kv-start", "0"]
            notes.append("A prompt's first chunk attends to unrounded keys, and so loses less.")
        if policy.budget:
            if model and (model.config.model_type not in _PLAIN_CACHE or anatomy.native_window):
                raise CannotRunError("it ignores --max-kv-size for a model of this type")
            flags += ["--max-kv-size", str(policy.budget + 1), "--prefill-step-size", "1"]
            notes.append(
                "This is for mlx_lm.generate. It evicts only between a prompt's chunks, and so is "
                "told to read one token at a time."
            )
            if model is None:
                notes.append(
                    "It ignores the size for Llama, Mistral, Gemma 3, gpt-oss and hybrids."
                )
