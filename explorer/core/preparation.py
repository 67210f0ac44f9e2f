"""Fits a policy to a model and to a prompt before any pass runs, and refuses what cannot work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from explorer.core import limits
from explorer.core.cache import memory, schedule
from explorer.core.cache.cache import Cache
from explorer.core.cache.spec import Spec, resolve
from explorer.core.model.guards import on_device
from explorer.core.model.state_cache import StateCache
from explorer.core.speed.runner import Runner
from explorer.policies import Policy
from explorer.policies.base import ModelHeads, Repetition, ScoreBasedPolicy
from explorer.policies.formats import Format
from explorer.text.vocabulary import Vocabulary


class Runnable(ModelHeads, Protocol):
    """What an engine needs of a `Model`."""

    runner: Runner
    last_change: str
    tokenizer: Any
    vocabulary: Vocabulary

    @property
    def config(self) -> Any: ...
    def refresh(self) -> None: ...
    def format_misfit(self, stored: Format) -> str: ...
    def revision(self) -> tuple[int, int]: ...
    def calibration(self, scorer: ScoreBasedPolicy) -> Sequence[Tensor]: ...


def spec_for(model: Runnable, policy: Policy) -> tuple[Spec, list[str]]:
    """Return what each head of the model does under a policy, and notes on any limits."""
    anatomy = model.runner.anatomy
    spec = resolve(policy.as_run(shiftable=not anatomy.learned_positions), anatomy, model)
    notes = limits.review(spec, policy)
    if misfit := spec.format and model.format_misfit(spec.format):
        raise ValueError(f"{misfit}; bits=8 or bits=4 fits any model")
    text = spec.scorer and spec.scorer.calibration_text()
    if isinstance(text, str) and not model.tokenizer:
        raise ValueError(
            f"{policy.label} calibrates on a text, but the model came with no tokenizer. "
            "Give token ids as its calibration"
        )
    if spec.repeats_prompt and not model.tokenizer:
        raise ValueError(
            f"{policy.label} asks the model in words to repeat the prompt, but the model came "
            "with no tokenizer. Pass one to wrap()"
        )
    return spec, notes


def empty_cache(model: Runnable, spec: Spec, start: int = 0) -> Cache:
    with on_device():
        state = StateCache(model.config) if spec.anatomy.state_bytes else None
        return Cache(spec, start, state)


def calibrated(model: Runnable, spec: Spec) -> Spec:
    """Return the spec with the totals of its scorer's calibration text, if it has one."""
    if spec.scorer and not spec.calibration and (totals := model.calibration(spec.scorer)):
        return replace(spec, calibration=totals)
    return spec


def repetitions_of(model: Runnable, spec: Spec, prompt: Sequence[int]) -> list[Repetition] | None:
    """Return what the model reads before this prompt is cut, or None if it is not repeated."""
    if not (spec.scorer and spec.repeats_prompt and schedule.cut_after_prompt(spec)):
        return None
    return spec.scorer.repetitions(prompt, model.vocabulary)


def tokens_before_cut(model: Runnable, cache: Cache, spec: Spec, prompt: Sequence[int]) -> int:
    """Return the tokens of a prompt and its longest repetition, or refuse too many."""
    repetitions = repetitions_of(model, spec, prompt)
    if not repetitions:
        return len(prompt)
    longest = len(prompt) + max(len(each.tokens) for each in repetitions)
    if reason := limits.overreach(spec, longest):
        raise ValueError(
            f"{spec.policy.unwrapped.label} has the model repeat the prompt of {len(prompt):,} "
            f"tokens: {reason}; use a shorter prompt, or another policy"
        )
    memory.check_memory(cache, len(prompt) + longest)  # they run on a copy
    return longest
