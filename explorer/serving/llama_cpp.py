from typing import Any

from explorer.policies import Pinned, Policy, Sink, Window
from explorer.serving.base import CannotRunError, Lengths, Serving, ServingEngine, rounded_up

_UNIT = 256  # its context is a multiple of this
_SPARE = 2  # places of the context that a full cache leaves free
_BATCH = 512  # tokens that a layer with a window holds beyond it


class LlamaCpp(ServingEngine):
    name, version = "llama.cpp", "build 9222"
    can = "keep everything, or the first tokens and a window with shifted positions"

    def nearest(self, policy: Policy) -> Policy:
        inner: Any = policy.policy if type(policy) is Pinned else policy
        rules = policy.as_run(shiftable=True).rules
        is_shifted = type(inner) in (Sink, Window) and rules.positions == "shifted"
        if not is_shifted or rules.pins_prompt or (rules.extra_pins() and not rules.leading):
            return super().nearest(policy)
        # It keeps at most all but 4 of its context.
        wanted, kept = rules.leading + inner.window + _SPARE, rules.leading
        window = _UNIT * max(round(wanted / _UNIT), (kept + 4) // _UNIT + 1) - kept - _SPARE
        near = Window(window) if type(inner) is Window else Sink(inner.sinks, window)
        return Pinned(near, policy.tokens) if type(policy) is Pinned else near

    def places(self, policy: Policy, model: Any, length: int, window: int | None) -> int:
        needed = min(length + 1, (model and model.trained_length) or length + 1)
        context = policy.budget + _SPARE if policy.budget else rounded_up(needed, _UNIT)
        return min(context, rounded_up(window + _BATCH, _UNIT)) if window else context

    def fill(self, serving: Serving, model: Any, lengths: Lengths) -> None:
        policy, flags, notes = serving.policy, serving.flags, serving.notes
        needed = policy.budget + _SPARE if policy.budget else lengths.text
        if model and model.trained_length and needed > model.trained_length:
            raise CannotRunError(
                f"it caps its context at the model's trained length of {model.trained_length:,}"
            )
        if needed:
            flags += ["-c", str(self.places(policy, model, lengths.text, None)), "-np", "1"]
        else:
            notes.append("Set -c above the longest text, since it allocates all of that at once.")
        if policy.budget:
            self._shift(serving, model, lengths)
        if stored := policy.rules.format:
            keys, _, values = stored.name.partition("/")
            flags += ["-ctk", keys, "-ctv", values or keys]
            if values or keys == "q5_0":
                notes.append(
                    "A CUDA build runs this format on the CPU, 8 to 45 times slower, unless it is "
                    "built with GGML_CUDA_FA_ALL_QUANTS."
                )

    def _shift(self, serving: Serving, model: Any, lengths: Lengths) -> None:
        policy, context = serving.policy, self.places(serving.policy, model, 0, None)
        if policy.rules.format:
            raise CannotRunError(
                "it rounds the window's keys again at every eviction, which loses more than was "
                "measured, so evict or round, but not both"
            )
        if model and model.anatomy.state_bytes:
            raise CannotRunError("it turns --context-shift off for a hybrid model")
        if model and (model.anatomy.native_window or model.anatomy.learned_positions):
            raise CannotRunError(
                "it cannot shift a model with its own window, or learned positions"
            )
        if lengths.prompt >= context:
            raise CannotRunError(
                f"it evicts only while it generates, so with -c {context} it would refuse a prompt "
                f"of {lengths.prompt:,} tokens"
            )
        keep = policy.rules.leading - _adds_start_token(model)  # it keeps that one by itself
        if keep < 0:
            raise CannotRunError("it always keeps this model's start-of-text token")
        serving.flags.extend(["--context-shift", "--keep", str(keep)])
        serving.request.update(n_keep=keep, n_discard=1)
        serving.notes.append(
            f"It evicts only while it generates, so a prompt must be shorter than {context} "
            "tokens. Without n_discard, it drops half the window at a time."
        )
        if model is None:
            serving.notes.append("If the model adds a start-of-text token, keep one fewer.")


def _adds_start_token(model: Any) -> bool:
    tokenizer = model and model.tokenizer
    return bool(tokenizer) and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
