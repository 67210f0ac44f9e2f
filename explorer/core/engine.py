"""Drives a model over a cache: attempt a pass, then accept it.

An attempt changes nothing that a later one could notice, so a pass that fails, is interrupted
or only tries out guesses needs no undoing.
"""

import copy
from array import array
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from explorer.core import limits
from explorer.core.cache import chunks, memory
from explorer.core.cache.cache import Cache, allowances
from explorer.core.cache.columns import Arrivals
from explorer.core.cache.hidden import HiddenStates
from explorer.core.cache.schedule import Schedule
from explorer.core.eviction.cuts import recent_after, selection_of
from explorer.core.forward import Checkpoint, Pass, Run, forward
from explorer.core.model.anatomy import stretched
from explorer.core.model.guards import TENSOR_LOCK, on_device, uninterrupted, without_autocast
from explorer.core.model.state_cache import StateCache
from explorer.core.plan import Needs, Past, Plan
from explorer.core.speed.runner import Runner
from explorer.core.speed.step import FixedStep
from explorer.decoders.base import Adjust, Decoder
from explorer.policies import Policy
from explorer.policies.base import ENDLESS, ModelHeads, ScoreBasedPolicy
from explorer.policies.formats import Format
from explorer.policies.pinned import with_prompt
from explorer.record.detail import Selection

_RELEASE_EVERY = 2048  # tokens
_NO_LOGITS = torch.empty(0)


class Runnable(ModelHeads, Protocol):
    """What an engine needs of a `Model`."""

    runner: Runner
    last_change: str
    tokenizer: Any

    @property
    def config(self) -> Any: ...
    def refresh(self) -> None: ...
    def format_misfit(self, stored: Format) -> str: ...
    def revision(self) -> tuple[int, int]: ...
    def calibration(self, scorer: ScoreBasedPolicy) -> Sequence[Tensor]: ...


class Recorder(Protocol):
    def prepare(self, tried: Pass, selection: Selection | None) -> Callable[[], None]:
        """Work out the records of a pass that is about to be accepted. Return what keeps them."""


class Snapshot(NamedTuple):
    length: int
    cache: Cache
    logits: Tensor


class Engine:
    """Keeps no record but the token ids, unless it is given a `recorder`."""

    cache: Cache
    schedule: Schedule

    def __init__(self, model: Runnable, policy: Policy, recording: bool = False) -> None:
        """`recording`: passes also work out what a trace keeps of every token."""
        if not isinstance(policy, Policy):
            raise ValueError(f"policy must be a cache policy such as Sink(4, 252), not {policy!r}")
        model.refresh()
        self.model, self._runner, self.recording = model, model.runner, recording
        self._given = policy
        self._adopt(policy)
        self.tokens = array("i")
        self.logits = _NO_LOGITS  # [vocabulary], for the next token, on the device
        self.recorder: Recorder | None = None
        self.checkpoint: Checkpoint = None
        self.instead_of_model: Run | None = None  # for chunks; it is given the model's own first
        self.hidden: HiddenStates | None = None  # until a decoder asks for them
        self._expected = 0  # tokens, if the caller has said
        self.fitted = 0  # the length for which the frequencies were chosen
        self._fixed: FixedStep | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def attempt(
        self, tokens: list[int], parents: list[int] | None = None, needs: Needs | None = None
    ) -> Pass:
        """Run tokens that follow the stream: one after another, or as the tree `parents`."""
        if parents is not None and len(tokens) > 1 and self.no_trees:
            raise ValueError(f"several tokens cannot be tried at once: {self.no_trees}")
        self._get_ready()
        needs = needs or Needs(slice(0, len(tokens)), len(tokens), recorded=self.recording)
        with on_device():
            if (window := self.rules.rereads) and len(self) - window > self.cache.start:
                self._reread(len(self) - window, self.hidden is not None)
            plan = Plan(self.past, Arrivals(len(self), torch.tensor(tokens), parents), needs)
            run: Run = self._runner.network.run
            run = partial(self.instead_of_model, run) if self.instead_of_model else run
            outcome = forward(run, plan, self.logits, self.checkpoint)
        return Pass(len(self), outcome, parents)

    def step(self, token: int | Tensor, plainly: bool = False) -> Pass:
        """Attempt one token, which may lie on the device. If it can, it takes the quickest way."""
        if not FixedStep.suits(self.past):
            return self.attempt([int(token)])
        self._get_ready()
        with on_device():
            if self._fixed is None or self._fixed.layout is not self.cache.layout:
                self._fixed = FixedStep(self._runner.network.run, self.past, self.logits)
            self._fixed.give(token, len(self), self.logits)
            is_compiled = self._runner.is_compiled
            outcome = self._runner.step(self._fixed, len(self), self.checkpoint, plainly)
        return Pass(len(self), outcome, is_compiled=is_compiled)

    def accept(self, tried: Pass, row: int = 0) -> None:
        """Add a whole chain to the stream, or one token of a tree."""
        with on_device(), uninterrupted():
            # All that can fail, or run out of memory, comes before the first change.
            tried = tried.branch(row, self.past, self.logits) if tried.parents else tried
            tried.check()
            plan, outcome, logits = tried.outcome.plan, tried.outcome, tried.logits[-1].clone()
            recent, selection = recent_after(plan, outcome.results, len(self)), None
            if len(self) + len(tried.tokens) == self.schedule.prompt:
                recent, selection = {}, selection_of(plan, recent) if plan.room else None
            keep_records = self.recorder and self.recorder.prepare(tried, selection)

            self.cache.apply(outcome.edits, [each[:, -1] for each in tried.held], outcome.state)
            self.cache.recent, self.logits = recent, logits
            self.tokens.extend(tried.tokens)
            if keep_records:
                keep_records()
            if self.hidden is not None:
                self.hidden.add(tried.first, tried.states, self.cache, selection)
            self.cache.trim(fully=selection is not None)

    def read(self, tokens: Sequence[int], attended: int = 0, logits: int = 1) -> Iterator[Pass]:
        """Accept `tokens` chunk by chunk, as the caller iterates.

        The attention of the last `attended` is worked out, and the logits of the last `logits`.
        So are both for the last token of every chunk.
        """
        self._follow_model()
        if not self.tokens:
            self.pin_prompt(len(tokens))
            self._fit_frequencies(max(len(tokens), self._expected))
        self.check_room(len(tokens))
        if scorer := self.rules.scorer:
            calibration = self.schedule.calibration or self.model.calibration(scorer)
            self.schedule = replace(self.schedule, calibration=calibration)
        if self.rules.cuts_prompt and (not self.tokens or len(self) < self.schedule.prompt):
            self._begin_prompt(len(self) + len(tokens))
        yield from self._chunks(tokens, attended, logits)

    def generate(
        self, count: int, decoder: Decoder, adjust: Adjust | None = None, stops: Container[int] = ()
    ) -> Iterator[int]:
        """Write up to `count` tokens. One of `stops` ends that, and is not accepted."""
        self._require_whole_prompt()
        choices = decoder.choose(self, adjust or (lambda _, same: same))
        for _ in range(count):
            with TENSOR_LOCK, without_autocast():
                tried, row = next(choices)
                if tried.tokens[row] in stops:
                    return
                self.accept(tried, row)
            yield tried.tokens[row]

    @property
    def no_trees(self) -> str:
        """Why a pass cannot try out tokens side by side, or "" if it can."""
        if self.rules.moves_keys:
            return "this policy numbers one token at a time"
        return "recurrent layers can follow only one text" if self.anatomy.state_bytes else ""

    def expect(self, tokens: int) -> None:
        """Say how long an empty stream will become, for frequencies that depend on the length."""
        self._expected = tokens
        self._fit_frequencies(tokens)

    def pin_prompt(self, length: int) -> None:
        """Say how long an empty stream's first feed is, if the policy pins that."""
        if self._given.rules.pins_prompt:
            self._adopt(with_prompt(self._given, length))

    def resume(self, other: "Engine", snapshot: Snapshot) -> bool:
        """Go on from an engine whose policy has done the same so far. False if it cannot."""
        self._fit_frequencies(other.fitted)
        windows = ({x.window for x in cache.tables} for cache in (self.cache, snapshot.cache))
        if self.anatomy != other.anatomy or next(windows) != next(windows):
            return False
        with on_device():
            self.cache, self.logits = snapshot.cache.copy(self.rules), snapshot.logits
        self.tokens, self.schedule = other.tokens[: snapshot.length], other.schedule
        return True

    def snapshot(self) -> Snapshot:
        with on_device():
            return Snapshot(len(self), self.cache.copy(), self.logits)

    def skip(self, count: int, then: int) -> None:
        """Begin as if `count` tokens had been read and evicted, and `then` more were to come."""
        self._fit_frequencies(count + then)
        self.tokens.extend([0] * count)

    def check_room(self, more: int) -> None:
        """Refuse `more` tokens if the model has no positions for them, or the device no memory."""
        limits.check_reach(self.anatomy, self.policy, len(self) + more)
        memory.check_memory(self.cache, self.policy, more)

    def has_positions_for(self, more: int) -> bool:
        return not limits.overreach(self.anatomy, self.policy, len(self) + more)

    def keep_hidden_states(self) -> HiddenStates:
        """From now on. The tokens so far are read once more for theirs."""
        if self.hidden is None:
            self._reread(self.cache.start, with_states=True)
        assert self.hidden
        return self.hidden

    def cached_hidden_states(self) -> Tensor:
        """[tokens, width]: the last hidden states of the tokens in the cache."""
        with on_device():
            return self.keep_hidden_states().of(self.cache, len(self))

    def rewound(self, length: int, cache: Cache | None = None) -> "Engine":
        """An engine with no recorder, as this one was after `length` tokens with that `cache`."""
        earlier = copy.copy(self)
        earlier.tokens, earlier.cache = self.tokens[:length], cache or self._empty_cache(length)
        earlier.recorder = earlier.hidden = earlier._fixed = None  # noqa: SLF001
        return earlier

    def copy(self) -> "Engine":
        """One that goes on by itself from here."""
        with on_device():
            twin = self.rewound(len(self), self.cache.copy())
        twin.hidden = self.hidden and self.hidden.copy()
        return twin

    @property
    def past(self) -> Past:
        return Past(self.cache, self.schedule, self.tokens, self.recording)

    def _adopt(self, policy: Policy) -> None:
        self.anatomy = self._runner.anatomy
        self.policy = policy.as_run(shiftable=not self.anatomy.learned_positions)
        self.rules = rules = self.policy.rules
        self.notes = limits.review(self.anatomy, policy, self.policy)
        if misfit := rules.format and self.model.format_misfit(rules.format):
            raise ValueError(f"{misfit}; bits=8 or bits=4 fits any model")
        text = rules.scorer and rules.scorer.calibration_text()
        if isinstance(text, str) and not self.model.tokenizer:
            raise ValueError(
                f"{policy.label} calibrates on a text, but the model came with no tokenizer. "
                "Give token ids as its calibration"
            )
        self.full_heads = rules.full_heads and rules.full_heads(self.model)
        self.schedule = Schedule(allowances(rules, self.anatomy))
        self.cache = self._empty_cache()

    def _chunks(self, tokens: Sequence[int], attended: int, logits: int) -> Iterator[Pass]:
        done, vocabulary = 0, self.model.config.vocab_size if logits > 1 else 0
        while left := len(tokens) - done:
            is_attended = left <= attended
            size = left if is_attended else left - attended
            fused = size > 1 and not (is_attended or self.rules.scores_each_token)
            fused = fused and self.anatomy.can_fuse
            if size > 1:
                weighs = self.rules.shifts_pins or self.rules.knocks_in(len(self), len(self) + size)
                most = chunks.longest(self.cache, fused and not weighs, is_attended, vocabulary)
                size = min(size, most)
                size = min([size, *self.schedule.ends(self.cache, len(self))])
            rows, last = slice(0 if is_attended else size - 1, size), logits - left + size
            needs = Needs(rows, max(1, min(size, last)), fused, self.recording)
            chunk = list(tokens[done : done + size])
            with TENSOR_LOCK:
                tried = self.step(chunk[0]) if size == 1 else self.attempt(chunk, needs=needs)
                self.accept(tried)
            done += size
            yield tried
            del tried  # or two chunks' attention would be alive at once
            if len(self) % _RELEASE_EVERY < size:
                memory.release_free_memory()

    def _reread(self, start: int, with_states: bool) -> None:
        """Read the tokens from `start` again: for their states, or as if the stream began there."""
        reader = self.rewound(start)
        reader.recording, reader.hidden = False, HiddenStates() if with_states else None
        deque(reader._chunks(self.tokens[start:], 0, 1), maxlen=0)  # noqa: SLF001
        self.cache, self.hidden = reader.cache if self.rules.rereads else self.cache, reader.hidden

    def _empty_cache(self, start: int = 0) -> Cache:
        with on_device():
            heads = self.full_heads.heads if self.full_heads else ()
            state = StateCache(self.model.config) if self.anatomy.state_bytes else None
            return Cache(self.anatomy, self.rules, heads, start, state)

    def _get_ready(self) -> None:
        self._follow_model()
        limits.check_reach(self.anatomy, self.policy, len(self) + 1)

    def _follow_model(self) -> None:
        """Take up what the user has done to the model since the last pass."""
        self.model.refresh()
        if (runner := self.model.runner) is not self._runner:
            if runner.anatomy != self._runner.anatomy:
                raise ValueError(
                    f"the model has changed ({self.model.last_change}) so that this cache no "
                    "longer fits it; start a new stream, or undo the change"
                )
            self._runner, self._fixed = runner, None

    def _begin_prompt(self, length: int) -> None:
        """After an interruption, the prompt goes on with the next feed."""
        if length != self.schedule.prompt:
            shares = allowances(self.rules, self.anatomy, length)
            longer = replace(self.schedule, allowances=shares, prompt=length)
            first_voter = min(each.first_voter for each in (longer, self.schedule))
            if self.tokens and first_voter < len(self):
                self._require_whole_prompt()
            self.schedule = longer

    def _require_whole_prompt(self) -> None:
        if len(self) < self.schedule.prompt:
            raise ValueError(
                f"the prompt was interrupted after {len(self)} of its {self.schedule.prompt} "
                "tokens; feed the rest of it first"
            )

    def _fit_frequencies(self, length: int) -> None:
        """Keys are rotated once, so frequencies that depend on the length are chosen now."""
        endless = limits.positions_used(self.anatomy, self.policy, ENDLESS)
        reach, self.fitted = length if endless == ENDLESS else endless, length
        self.anatomy = stretched(self._runner.anatomy, self.model.config, reach)
        self.cache = self._empty_cache()
