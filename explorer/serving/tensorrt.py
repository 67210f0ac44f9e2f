from dataclasses import replace
from typing import Any

from explorer.policies import Pinned, Policy, TriAttention
from explorer.policies.pinned import PROMPT
from explorer.serving.base import CannotRunError, Lengths, Serving, ServingEngine


class TensorRtLlm(ServingEngine):
    name, version = "TensorRT-LLM", "commit 5962b08"
    can = "keep everything, or the prompt and what TriAttention keeps of the reply"

    def nearest(self, policy: Policy) -> Policy:
        inner = policy.policy if type(policy) is Pinned else policy
        if type(inner) is not TriAttention:
            return super().nearest(policy)
        # It cuts at multiples of its period, and we at the capacity plus those.
        capacity = max(inner.every, inner.capacity - inner.capacity % inner.every)
        return Pinned(replace(inner, capacity=capacity), PROMPT)

    def fill(self, serving: Serving, model: Any, lengths: Lengths) -> None:
        if type(inner := serving.policy.unwrapped) is not TriAttention:
            return
        if model and not _has_kernel_for(model.anatomy):
            raise CannotRunError(
                "its TriAttention needs layers that are all alike and have no window, with 4 or 8 "
                "query heads to a key-value head, of 64 or 128 channels"
            )
        serving.flags.extend(
            [
                "kv_cache_config=KvCacheConfig(use_kv_cache_manager_v2=True),",
                "kv_cache_compression_config=TriAttentionKvCacheCompressionConfig("
                f"budget={inner.capacity}, beta={inner.every}, "
                'eviction_mode="per_layer_perhead", calibration_path="calibration.pt")',
            ]
        )
        text = "ex.sample_text('essay')" if inner.calibration is None else "your calibration text"
        serving.notes.append(
            "These are arguments of LLM(), for an SM100 or SM103 GPU in bfloat16. Make "
            f"calibration.pt with the TriAttention authors' scripts/calibrate.py, on {text}."
        )


def _has_kernel_for(anatomy: Any) -> bool:
    shapes = {(anatomy.heads // layer.groups, layer.key_channels) for layer in anatomy.layers}
    is_plain = not (anatomy.state_bytes or anatomy.latent_bytes or anatomy.native_window)
    return is_plain and len(shapes) == 1 and shapes <= {(4, 64), (4, 128), (8, 64), (8, 128)}
