from dataclasses import replace
from typing import Any

from explorer.policies import (
    AdaKV,
    Dense,
    ExpectedAttention,
    KeyDiff,
    Knorm,
    KVzip,
    Policy,
    PyramidKV,
    SnapKV,
)
from explorer.serving.base import CannotRunError, Lengths, Serving, ServingEngine

_TYPES = {"llama", "mistral", "phi3", "qwen2", "qwen3"}


class Kvpress(ServingEngine):
    name, version = "kvpress", "0.5.5"
    can = (
        "cut a prompt once, by SnapKV, PyramidKV, AdaKV, Knorm, KeyDiff, ExpectedAttention or "
        "KVzip, with one capacity for all layers"
    )
    holds_half = False
    masks = AdaKV, KVzip

    def nearest(self, policy: Policy) -> Policy:
        own: Any = policy
        if type(policy) in (SnapKV, PyramidKV, AdaKV):
            if all(isinstance(each, int) for each in (own.capacity, own.window, own.kernel)):
                if type(policy) is PyramidKV:
                    own = replace(own, beta=min(own.beta, _steepest(own.capacity, own.window)))
                return replace(own, pooling="avg")
        elif type(policy) in (ExpectedAttention, KVzip):
            return policy
        elif type(policy) in (Knorm, KeyDiff) and policy.rules.cuts_prompt:
            return replace(own, protected=0)
        return super().nearest(policy)

    def holds_latents(self, model: Any) -> bool:
        return False

    def fill(self, serving: Serving, model: Any, lengths: Lengths) -> None:
        policy, notes = serving.policy, serving.notes
        if type(policy) is Dense:
            return
        if model and (model.config.model_type not in _TYPES or model.anatomy.native_window):
            raise CannotRunError(
                "it cuts all layers only of Llama, Mistral, Phi-3, Qwen2 and Qwen3 with no window"
            )
        kind, settings = type(policy).__name__, f"compression_ratio=max(0, 1 - {policy.size} / n)"
        notes.append("n is the prompt's length in tokens. Its rounding may keep one key fewer.")
        notes.append(
            "Its pipeline cuts after the context, and before any question. To cut after a "
            "question, put that into the context."
        )
        if isinstance(policy, SnapKV):
            settings += f", window_size={policy.window}, kernel_size={policy.kernel}"
        press = f"{kind}Press({settings})"
        loading = []
        if isinstance(policy, PyramidKV):
            press = f"PyramidKVPress({settings}, beta={policy.beta}),"
            loading = ['attn_implementation="flash_attention_2"']
            notes.append(
                "Load the model with that attention: any other gives all layers one mask, and "
                "fails on layers of unequal length."
            )
        if isinstance(policy, AdaKV):
            press = f"AdaKVPress(SnapKVPress({settings}), alpha_safeguard={policy.safeguard:g})"
        if isinstance(policy, KVzip):
            notes.append(
                "It needs any attention but eager, and a prompt that begins with the chat "
                "template's opening, as its pipeline builds one."
            )
        if self.only_masks(policy):
            notes.append("It masks the keys that lose and does not free them: no memory is saved.")
        serving.flags.extend([press, *loading])
        notes.append(
            "kvpress 0.5.5 needs transformers below 5.3, and so an environment of its own."
        )


def _steepest(capacity: int, window: int) -> float:
    """Return the largest β, in hundredths, with which the last layer holds more than the window.

    kvpress runs flat SnapKV if that layer would hold less. It works the capacity out of a ratio,
    so a β that lies exactly on the limit can fall beyond it by rounding.
    """
    return (100 * capacity - 1) // window / 100
