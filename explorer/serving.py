"""How to run a policy on a serving engine. docs/serving.md says what was checked, and how."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from explorer import checks
from explorer.policies import (
    AdaKV,
    Dense,
    ExpectedAttention,
    KeyDiff,
    Knorm,
    Policy,
    PyramidKV,
    Quantized,
    Sink,
    SnapKV,
    Window,
)
from explorer.policies.wrapper import wrappers


@dataclass(frozen=True)
class Serving:
    engine: str
    policy: Policy  # what the engine then runs, in our terms
    flags: list[str]  # for kvpress, one Python expression
    request: dict[str, int] = field(default_factory=dict)  # fields that every request needs
    notes: list[str] = field(default_factory=list)  # where it departs from what was measured

    def __str__(self) -> str:
        line = f"On {self.engine}: {' '.join(self.flags) or 'no option is needed'}"
        fields = ", ".join(f'"{name}": {value}' for name, value in self.request.items())
        return " ".join(
            [line + (f", with {fields} in each request." if fields else "."), *self.notes]
        )


class ServingEngine:
    """`model` is a `Model`, or None where that is not known."""

    can: ClassVar[str]  # completes "it can only …"
    bits: ClassVar[tuple[int, ...]] = ()
    masks: ClassVar[tuple[type[Policy], ...]] = ()  # kinds whose evicted keys it only hides
    spare_tokens: ClassVar[int] = 0  # that an evicting cache holds beyond the policy's

    def __init__(self, name: str) -> None:
        self.name = name

    def options(self, policy: Policy, model: Any) -> Serving:
        if policy.rules.bits not in (None, *self.bits):
            raise self.refusal(policy)
        if any(type(each) is not Quantized for each in wrappers(policy)):
            raise self.refusal(policy)
        rule, bits = self.nearest(policy.unwrapped), policy.rules.bits
        serving = Serving(self.name, Quantized(rule, bits) if bits else rule, [])
        if rule != policy.unwrapped:
            serving.notes.append(
                f"It cannot run {policy.label} exactly. This runs {serving.policy.label}, which "
                "needs measuring too."
            )
        self.fill(serving, model)
        return serving

    def check_exact(self, policy: Policy, model: Any) -> None:
        """Refuse a policy unless it runs here as it is measured, and in as few bytes."""
        if (runs := self.options(policy, model).policy) != policy:
            raise self.refusal(policy, f"it would run {runs.label}")
        if type(policy) in self.masks:
            raise self.refusal(policy, "it would free no memory")

    def nearest(self, rule: Policy) -> Policy:
        """The policy that it can run which is most like `rule`, which has no wrapper."""
        if type(rule) is not Dense:
            raise self.refusal(rule)
        return rule

    def fill(self, serving: Serving, model: Any) -> None:
        """Add the flags and the notes."""

    def refusal(self, policy: Policy, reason: str = "") -> ValueError:
        return ValueError(
            f"{self.name} cannot run {policy.label}: {reason or f'it can only {self.can}'}"
        )


class _LlamaCpp(ServingEngine):
    can = "keep everything, or sinks and a window with shifted positions"
    bits = (8, 4)
    spare_tokens = 2

    def nearest(self, rule: Policy) -> Policy:
        if type(rule) not in (Sink, Window) or rule.rules.positions not in (None, "shifted"):
            return super().nearest(rule)
        sinks, wanted = rule.rules.sinks, (rule.budget or 0) + self.spare_tokens
        # Its context is a multiple of 256, and it keeps at most all but 4 of that.
        context = 256 * max(round(wanted / 256), (sinks + 4) // 256 + 1)
        resized: Any = rule
        return replace(resized, window=context - sinks - self.spare_tokens)

    def fill(self, serving: Serving, model: Any) -> None:
        policy, flags, notes = serving.policy, serving.flags, serving.notes
        if policy.budget is None:
            notes.append("Set -c to the longest text, since it allocates all of that at once.")
        else:
            keep = policy.rules.sinks - _adds_start_token(model)  # it keeps that one by itself
            if keep < 0:
                raise self.refusal(policy, "it always keeps this model's start-of-text token")
            context = str(policy.budget + self.spare_tokens)
            flags += ["-c", context, "-np", "1", "--context-shift", "--keep", str(keep)]
            serving.request.update(n_keep=keep, n_discard=1)
            notes.append(
                f"It evicts only while it generates, so a prompt must be shorter than {context} "
                "tokens. Without n_discard, it drops half the window at a time."
            )
            if model is None:
                notes.append("If the model adds a start-of-text token, keep one fewer.")
            elif _has_own_cache(model) or model.anatomy.learned_positions:
                notes.append("It may not shift a model of this kind: check its log.")
        if bits := policy.rules.bits:
            flags += ["-ctk", f"q{bits}_0", "-ctv", f"q{bits}_0"]
            notes.append("It rotates keys and values before it rounds them, so its errors differ.")
            if policy.budget:
                notes.append("Every eviction rounds the window's keys again, which adds to them.")
        else:
            notes.append("Its cache is in float16, whatever the model's precision.")


class _MlxLm(ServingEngine):
    can = "keep everything, in 8 or 4 bits too, or 4 sinks and a window"
    bits = (8, 4)
    spare_tokens = 1

    def nearest(self, rule: Policy) -> Policy:
        if type(rule) is not Sink or not rule.sinks or rule.positions == "stale":
            return super().nearest(rule)
        return Sink(4, max(1, rule.budget - 4), "original")

    def fill(self, serving: Serving, model: Any) -> None:
        policy, flags, notes = serving.policy, serving.flags, serving.notes
        if policy.budget and policy.rules.bits:
            raise self.refusal(policy, "--kv-bits does not combine with --max-kv-size")
        if bits := policy.rules.bits:
            flags += ["--kv-bits", str(bits), "--quantized-kv-start", "0"]
            notes.append(
                "It rounds runs of 64 channels with a scale and an offset, so errors differ."
            )
        if policy.budget:
            if model and (_has_own_cache(model) or model.config.model_type in ("llama", "mistral")):
                raise self.refusal(policy, "it ignores --max-kv-size for a model of this type")
            flags += ["--max-kv-size", str(policy.budget + self.spare_tokens)]
            notes.append(
                "This is for mlx_lm.generate. It reads a prompt in chunks of up to 2,048 tokens, "
                "and evicts only between them."
            )
            if model is None:
                notes.append("It ignores the flag for Llama, Mistral, Gemma, gpt-oss and Qwen3.5.")


class _Paged(ServingEngine):
    can = "keep everything, in 8 bits too"
    bits = (8,)

    def fill(self, serving: Serving, model: Any) -> None:
        if serving.policy.rules.bits:
            serving.flags.extend(["--kv-cache-dtype", "fp8_e4m3"])
            serving.notes.append(
                "That is an 8-bit float with one scale a layer, which is coarser than the "
                "8-bit integers that were measured."
            )


class _Kvpress(ServingEngine):
    can = (
        "cut a prompt once, by SnapKV, PyramidKV, AdaKV, Knorm, KeyDiff or ExpectedAttention, "
        "with one capacity for all layers"
    )
    masks = (AdaKV,)

    def nearest(self, rule: Policy) -> Policy:
        own: Any = rule
        if type(rule) in (SnapKV, PyramidKV, AdaKV):
            if all(isinstance(each, int) for each in (own.capacity, own.window, own.kernel)):
                return replace(own, pooling="avg")
        elif type(rule) in (Knorm, KeyDiff, ExpectedAttention) and own.rules.cuts_prompt:
            return rule if type(rule) is ExpectedAttention else replace(own, protected=0)
        return super().nearest(rule)

    def fill(self, serving: Serving, model: Any) -> None:
        policy, notes = serving.policy, serving.notes
        if type(policy) is Dense:
            return
        kind, settings = type(policy).__name__, f"compression_ratio=max(0, 1 - {policy.size} / n)"
        notes.append("n is the prompt's length in tokens. Its rounding may keep one key fewer.")
        if isinstance(policy, SnapKV):
            settings += f", window_size={policy.window}, kernel_size={policy.kernel}"
            notes.append("Its pipeline cuts before it reads the question, which then has no vote.")
        press = f"{kind}Press({settings})"
        if isinstance(policy, PyramidKV):
            press = f"PyramidKVPress({settings}, beta={policy.beta:g})"
            notes.append("Where the slope does not fit the prompt, it gives all layers the same.")
        if isinstance(policy, AdaKV):
            press = f"AdaKVPress(SnapKVPress({settings}), alpha_safeguard={policy.safeguard:g})"
            notes.append("It masks the keys that lose and does not free them: no memory is saved.")
        serving.flags.append(press)


ENGINES = {
    engine.name: engine
    for engine in (
        *(_LlamaCpp("llama.cpp"), _MlxLm("MLX-LM")),
        *(_Paged("vLLM"), _Paged("SGLang"), _Kvpress("kvpress")),
    )
}


def engine_named(name: str) -> ServingEngine:
    """However it is written: "mlx_lm" and "llamacpp" will do."""
    found = (x for x in ENGINES if _letters(x) == _letters(str(name)))
    return ENGINES[checks.one_of("engine", next(found, name), ENGINES)]


@checks.known_keywords
def serving_options(policy: Policy, engine: str, model: Any = None) -> Serving:
    """The flags that run `policy` on llama.cpp, MLX-LM, vLLM, SGLang or kvpress.

    It raises ValueError if the engine cannot run it. With the `model`, the flags are fitted to it.
    """
    if not isinstance(policy, Policy):
        raise ValueError(f"policy must be a cache policy such as Sink(4, 250), not {policy!r}")
    if model is not None and not hasattr(model, "anatomy"):
        raise ValueError(f"model must come from load() or wrap(), not be a {type(model).__name__}")
    return engine_named(engine).options(policy, model)


def _letters(name: str) -> str:
    return "".join(filter(str.isalpha, name.lower()))


def _adds_start_token(model: Any) -> bool:
    tokenizer = model and model.tokenizer
    return bool(tokenizer) and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id


def _has_own_cache(model: Any) -> bool:
    return bool(model.anatomy.native_window or model.anatomy.state_bytes)
