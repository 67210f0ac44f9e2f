"""Runs policies over token ids, here or on an executor, and reports the progress."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from explorer import checks
from explorer.core import batching
from explorer.core.batching import Job
from explorer.core.cache.cache import SIZES
from explorer.core.checked_model import Model
from explorer.core.divergence import scored
from explorer.core.engine import Engine
from explorer.core.stream import Stream
from explorer.policies import Policy

T = TypeVar("T")
# Called with the share of the work that is done. To cancel the study, raise from it.
Progress = Callable[[float], None] | None


class Prompted(Protocol):
    """Some tokens, of which the first `prompt` are a prompt. The stream will have `length`."""

    @property
    def ids(self) -> list[int]: ...
    @property
    def prompt(self) -> int: ...
    @property
    def length(self) -> int: ...


@dataclass(frozen=True)
class Trial:
    ids: list[int]
    prompt: int  # how many of them are the prompt, under a policy that cuts one
    next_id: int | None = None  # a token that is scored after them, but never read

    @classmethod
    def halved(cls, ids: list[int]) -> "Trial":
        return cls(ids, len(ids) // 2)

    @property
    def length(self) -> int:
        return len(self.ids)

    def feeds(self, policy: Policy) -> list[list[int]]:
        """Return the tokens in one part, or in two if it matters where the prompt ends."""
        prompt = self.prompt if policy.rules.needs_prompt else 0
        return [part for part in (self.ids[:prompt], self.ids[prompt:]) if part]


@dataclass(frozen=True)
class TrialResult:
    """What one policy made of a trial. Arrays are by step, and step i predicts token i + 1."""

    losses: np.ndarray
    guessed: np.ndarray  # whether that token was the likeliest
    cache_bytes: np.ndarray  # with the last step too
    seconds: np.ndarray  # likewise
    first_eviction: int | None


PolicyTrials = tuple[Policy, Sequence[Trial]]


class TokenMeter:
    """Turns tokens read into calls of `progress`."""

    def __init__(self, progress: Progress, total: int) -> None:
        checks.callback("progress", progress)
        self._progress, self._total, self._done, self._share = progress, total, 0, 0.0

    def add(self, tokens: int) -> None:
        self._done += tokens
        if self._progress:
            self._share = max(self._share, min(1.0, self._done / self._total))
            self._progress(self._share)

    def expect(self, tokens: int) -> None:
        """Say anew how many are still to come."""
        self._total = max(1, self._done + tokens)

    def feed(self, stream: Stream, ids: list[int]) -> Stream:
        for tried in stream.chunks(ids):
            self.add(len(tried.tokens))
        return stream

    def read(self, model: Model, policy: Policy, trial: Trial) -> Stream:
        """Keeps the per-token numbers only."""
        stream = stream_for(model, policy, len(trial.ids))
        for part in trial.feeds(policy):
            self.feed(stream, part)
        return stream


def tokens_in(jobs: Sequence[PolicyTrials]) -> int:
    return sum(len(trial.ids) for _, trials in jobs for trial in trials)


def run(
    model: Model,
    jobs: Sequence[PolicyTrials],
    meter: TokenMeter,
    executor: Executor | None = None,
    timed: bool = False,
) -> list[list[TrialResult]]:
    """Return for each job the outcomes of its trials. On an executor, a job is one task.

    timed: different jobs share no pass, so that the outcomes' seconds are their own policy's.
    """
    if executor is None:
        for policy, trials in jobs:  # an executor's workers may have more memory
            check_fit(model, policy, max(len(trial.ids) for trial in trials))
            tokens_before_cut(model, policy, trials)
        if timed:
            return [_outcomes(model, [job], meter)[0] for job in jobs]
        return _outcomes(model, jobs, meter)
    tasks = [partial(_outcomes, model, [job], TokenMeter(None, 0)) for job in jobs]
    found = {}
    for number, [outcomes] in as_they_finish(executor, tasks):
        found[number] = outcomes
        meter.add(tokens_in([jobs[number]]))
    return [found[number] for number in range(len(jobs))]


def as_they_finish(executor: Executor, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
    """Yield each task's number and result. If the caller stops, the rest are cancelled."""
    if not callable(getattr(executor, "submit", None)):
        raise ValueError(f"executor must be a concurrent.futures executor, not {executor!r}")
    futures = {executor.submit(task): number for number, task in enumerate(tasks)}
    try:
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        for future in futures:
            future.cancel()


def check_fit(model: Model, policy: Policy, tokens: int) -> None:
    """Refuse now what would otherwise fail only when its turn comes."""
    engine = Engine(model, policy)
    engine.expect(tokens)
    engine.check_room(tokens)


def tokens_before_cut(model: Model, policy: Policy, readings: Iterable[Prompted]) -> int:
    """Return the most tokens that a prompt takes, with any repetition that the policy asks for.

    A prompt that the model cannot repeat is refused now, and not when its turn comes.
    """
    by_shape = {(reading.length, reading.prompt): reading for reading in readings}
    if not policy.rules.repeats_prompt:
        return max(prompt for _, prompt in by_shape)
    most = 0
    for (length, prompt), reading in by_shape.items():
        engine = Engine(model, policy)
        engine.expect(length)  # which can fix the rotary frequencies, and so their reach
        most = max(most, engine.tokens_before_cut(reading.ids[:prompt]))
    return most


def stream_for(model: Model, policy: Policy, tokens: int, memory_mb: float = 0) -> Stream:
    """An empty stream that will hold so many tokens, in however many parts they come."""
    stream = Stream(model, policy, memory_mb=memory_mb)
    stream.engine.expect(tokens)
    return stream


def first_eviction(stream: Stream) -> int | None:
    """The first query that missed a token, if the text has one whose prediction can be scored."""
    first = stream.trace.records.first_eviction
    return first if first and first + 1 < len(stream) else None


def in_order(
    model: Model, readings: Iterable[tuple[Policy, Trial]], meter: TokenMeter
) -> Iterator[TrialResult]:
    """Yield each reading's result as soon as it is known. As many share a pass as fit."""
    return batching.run(_read(model, policy, trial, meter) for policy, trial in readings)


def _outcomes(
    model: Model, jobs: Sequence[PolicyTrials], meter: TokenMeter
) -> list[list[TrialResult]]:
    readings = ((policy, trial) for policy, trials in jobs for trial in trials)
    outcomes = in_order(model, readings, meter)
    return [[next(outcomes) for _ in trials] for _, trials in jobs]


def _read(model: Model, policy: Policy, trial: Trial, meter: TokenMeter) -> Job[TrialResult]:
    ids = trial.ids
    engine = Engine(model, policy)
    engine.expect(len(ids))
    targets = [*ids[1:], trial.next_id or 0]
    losses = np.zeros(len(ids))
    guessed = np.zeros(len(ids), bool)
    seconds = np.zeros(len(ids))
    sizes = np.zeros(len(ids), SIZES)

    for part in trial.feeds(policy):
        for request in engine.chunks(part, logits=len(part)):
            tried = yield request
            engine.accept(tried)
            steps = slice(tried.first, len(engine))
            losses[steps], guessed[steps] = scored(tried.logits, targets[steps])
            seconds[steps] = tried.seconds / len(tried.tokens)
            sizes[steps] = tried.sizes
            meter.add(len(tried.tokens))
            del tried  # or two chunks' logits would be alive at once

    # The step after an eviction is the first to miss a token, and it must predict one of the text.
    missing = np.flatnonzero(sizes["evicted"][:-2]) + 1
    return TrialResult(
        losses=losses[:-1] if trial.next_id is None else losses,
        guessed=guessed[:-1],
        cache_bytes=sizes["cache_bytes"],
        seconds=seconds,
        first_eviction=int(missing[0]) if len(missing) else None,
    )
