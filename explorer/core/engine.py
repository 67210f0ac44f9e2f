"""What one stream knows: its tokens and cache, the pass that it needs next, and how to accept it.

An attempt changes nothing that a later one could notice, so a pass that fails, is interrupted
or only tries out guesses needs no undoing. passes.py runs the passes.
"""

import copy
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from explorer.core import limits, passes, preparation
from explorer.core.cache import memory, schedule
from explorer.core.cache.cache import Cache
from explorer.core.cache.hidden import HiddenStates
from explorer.core.cache.spec import Spec, Timing
from explorer.core.chunks import Wanted, next_chunk
from explorer.core.eviction.recent import recent_after
from explorer.core.eviction.selection import selection_of
from explorer.core.forward import Checkpoint, Run
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.guards import TENSOR_LOCK, on_device, uninterrupted
from explorer.core.passes import Request, StepKeeper
from explorer.core.plan import Needs, Past
from explorer.core.preparation import Runnable, empty_cache
from explorer.core.speed import step
from explorer.core.tried import Pass
from explorer.policies import Policy
from explorer.policies.base import ENDLESS
from explorer.policies.pinned import with_prompt
from explorer.record.detail import Selection

_RELEASE_EVERY = 2048  # tokens
_LONG_REPLY = 512  # tokens that a stream of unknown length is taken to write
_NO_LOGITS = torch.empty(0)


class Recorder(Protocol):
    def prepare(self, tried: Pass, selection: Selection | None) -> Callable[[], None]:
        """Work out the records of a pass that is about to be accepted. Return what keeps them."""


class Snapshot(NamedTuple):
    length: int
    cache: Cache
    logits: Tensor


class Engine:
    """One stream's tokens and cache. Any record of its steps is kept by a `Recorder`."""

    cache: Cache

    def __init__(self, model: Runnable, policy: Policy, recording: bool = False) -> None:
        """With `recording`, passes also work out what a trace keeps of every token."""
        if not isinstance(policy, Policy):
            raise ValueError(f"policy must be a cache policy such as Sink(4, 252), not {policy!r}")
        model.refresh()
        self.model = model
        self.recording = recording
        self.tokens = array("i")
        self.logits = _NO_LOGITS  # [vocabulary], for the next token, on the device
        self.checkpoint: Checkpoint = None
        self.hidden: HiddenStates | None = None  # until a decoder asks for them
        self.fitted = 0  # the length for which the rotary frequencies were chosen
        self._expected = 0  # tokens, if the caller has said
        self._given = policy
        self._runner = model.runner
        self._keeper = StepKeeper()
        self._adopt(policy)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def spec(self) -> Spec:
        return self.cache.spec

    @property
    def policy(self) -> Policy:
        """The policy as it runs on this model."""
        return self.spec.policy

    @property
    def anatomy(self) -> Anatomy:
        return self.spec.anatomy

    @property
    def past(self) -> Past:
        return Past(self.cache, self.tokens, self.logits)

    # The passes that the stream may ask for.

    def request(
        self, tokens: Sequence[int], needs: Needs | None = None, parents: list[int] | None = None
    ) -> Request:
        """Ask for tokens that follow the stream: one after another, or as the tree `parents`."""
        if parents is not None and len(tokens) > 1 and self.no_trees:
            raise ValueError(f"several tokens cannot be tried at once: {self.no_trees}")
        self._get_ready()
        needs = needs or Needs(slice(0, len(tokens)), len(tokens), recorded=self.recording)
        request = Request(self._runner, self.past, tokens, needs, self.checkpoint, parents)
        if len(self) + len(tokens) != self.spec.prompt:
            return request
        repetitions = preparation.repetitions_of(self.model, self.spec, [*self.tokens, *tokens])
        return replace(request, repetitions=repetitions)

    def request_step(self, token: int | Tensor, plainly: bool = False) -> Request:
        """Ask for one token, which may lie on the device. If it can, it takes the fixed step."""
        if not step.suits(self.cache, len(self)):
            return self.request([int(token)])
        self._get_ready()
        return Request(
            runner=self._runner,
            past=self.past,
            tokens=[token],
            needs=Needs(slice(0, 1), 1, recorded=self.recording),
            checkpoint=self.checkpoint,
            keeper=self._keeper,
            plainly=plainly,
            to_come=self._expected - len(self) if self._expected > len(self) else _LONG_REPLY,
        )

    def chunks(
        self,
        tokens: Sequence[int],
        attended: int = 0,
        logits: int = 1,
        longest: int = ENDLESS,
        network: Run | None = None,
    ) -> Iterator[Request]:
        """Ask for `tokens` chunk by chunk. Accept each chunk before taking the next.

        attended, logits: as in `Wanted`.
        longest: the most tokens of a chunk.
        network: what runs the chunks in place of the model.
        """
        self._begin_feed(tokens)
        return self._chunks(tokens, Wanted(attended, logits), longest, network)

    def accept(self, tried: Pass, node: int = 0, recorder: Recorder | None = None) -> None:
        """Add a whole chain to the stream, or else one `node` of a tree."""
        with on_device(), uninterrupted():
            # All that can fail, or run out of memory, comes before the first change.
            if tried.parents:
                tried = tried.branch(node, self.past)
            tried.check()
            outcome = tried.outcome
            logits = tried.logits[-1].clone()
            recent = recent_after(outcome.plan, outcome.output.results, len(self))
            ends_prompt = len(self) + len(tried.tokens) == self.spec.prompt
            selection = None
            if ends_prompt and outcome.plan.tokens_to_cut and (self.recording or self.hidden):
                selection = selection_of(outcome.plan, outcome.decisions, recent)
            keep_records = recorder.prepare(tried, selection) if recorder else None

            held = [by_token[:, -1] for by_token in tried.held]
            self.cache.apply(outcome.edits, held, outcome.output.state)
            self.cache.recent = {} if ends_prompt else recent
            self.logits = logits
            self.tokens.extend(tried.tokens)
            if keep_records:
                keep_records()
            if self.hidden is not None:
                self.hidden.add(tried.first, tried.states, self.cache, selection)
            self.cache.trim(fully=ends_prompt)

    # The same for a stream that runs alone. batching.py runs several.

    def attempt(
        self, tokens: list[int], parents: list[int] | None = None, needs: Needs | None = None
    ) -> Pass:
        return passes.attempt([self.request(tokens, needs, parents)])[0]

    def step(self, token: int | Tensor, plainly: bool = False) -> Pass:
        return passes.attempt([self.request_step(token, plainly)])[0]

    def read(
        self,
        tokens: Sequence[int],
        attended: int = 0,
        logits: int = 1,
        recorder: Recorder | None = None,
        network: Run | None = None,
    ) -> Iterator[Pass]:
        """Attempt and accept the `chunks` of `tokens`, as the caller iterates."""
        yield from self._accepted(self.chunks(tokens, attended, logits, network=network), recorder)

    # What an empty stream can be told in advance.

    def expect(self, tokens: int) -> None:
        """Say how long the stream will become, for frequencies that depend on the length."""
        self._expected = tokens
        self._fit_frequencies(tokens)

    def pin_prompt(self, length: int) -> None:
        """Say how long the first feed is, in case the policy pins that."""
        policy = with_prompt(self._given, length)
        if policy is not self._given:
            self._adopt(policy)

    def skip(self, count: int, then: int) -> None:
        """Begin as if `count` tokens had been read and evicted, and `then` more were to come."""
        self._fit_frequencies(count + then)
        self.tokens.extend([0] * count)

    def resume(self, other: "Engine", snapshot: Snapshot) -> bool:
        """Go on from an engine whose policy has done the same so far. Return whether it could."""
        self._fit_frequencies(other.fitted)
        our_windows = [table.retention.window for table in self.cache.tables]
        their_windows = [table.retention.window for table in snapshot.cache.tables]
        if self.anatomy != other.anatomy or our_windows != their_windows:
            return False
        spec = replace(self.spec, calibration=other.spec.calibration)
        if other.spec.prompt:
            spec = spec.for_prompt(other.spec.prompt)
        with on_device():
            self.cache = snapshot.cache.copy(spec)
        self.logits = snapshot.logits
        self.tokens = other.tokens[: snapshot.length]
        return True

    # What the stream can do.

    @property
    def no_trees(self) -> str:
        """Why a pass cannot try out tokens side by side, or "" if it can."""
        if self.spec.numbering.moves_keys:
            return "this policy numbers one token at a time"
        return "recurrent layers can follow only one text" if self.anatomy.state_bytes else ""

    def check_room(self, more: int) -> None:
        """Refuse `more` tokens if the model has no positions for them, or the device no memory."""
        limits.check_reach(self.spec, len(self) + more)
        memory.check_memory(self.cache, more)

    def tokens_before_cut(self, prompt: Sequence[int]) -> int:
        """Return the tokens of a first feed with any repetition. Refuse one that cannot be cut."""
        if not self.spec.repeats_prompt:
            return len(prompt)
        spec = self.spec.for_prompt(len(prompt))
        return preparation.tokens_before_cut(self.model, self.cache, spec, prompt)

    def has_positions_for(self, more: int) -> bool:
        return not limits.overreach(self.spec, len(self) + more)

    def require_whole_prompt(self) -> None:
        if len(self) < self.spec.prompt:
            raise ValueError(
                f"the prompt was interrupted after {len(self)} of its {self.spec.prompt} "
                "tokens; feed the rest of it first"
            )

    # Hidden states, for contrastive search.

    def keep_hidden_states(self) -> HiddenStates:
        """Keep hidden states from now on. The tokens so far are read once more for theirs."""
        if self.hidden is None:
            self._reread(self.cache.start, with_states=True)
        assert self.hidden
        return self.hidden

    def cached_hidden_states(self) -> Tensor:
        """Return [tokens, width]: the last hidden states of the tokens in the cache."""
        with on_device():
            return self.keep_hidden_states().of(self.cache, len(self))

    # Copies.

    def snapshot(self) -> Snapshot:
        with on_device():
            return Snapshot(len(self), self.cache.copy(), self.logits)

    def rewound(self, length: int, cache: Cache | None = None) -> "Engine":
        """Return an engine as this one was after `length` tokens, when it had that `cache`."""
        earlier = copy.copy(self)
        earlier.tokens = self.tokens[:length]
        earlier.cache = cache or empty_cache(self.model, self.spec, length)
        earlier.hidden = None
        earlier._keeper = StepKeeper()  # noqa: SLF001
        return earlier

    def copy(self) -> "Engine":
        """Return an independent copy of this engine."""
        with on_device():
            twin = self.rewound(len(self), self.cache.copy())
        twin.hidden = self.hidden and self.hidden.copy()
        return twin

    def _adopt(self, policy: Policy) -> None:
        spec, self.notes = preparation.spec_for(self.model, policy)
        self.cache = empty_cache(self.model, spec)

    def _fit_frequencies(self, length: int) -> None:
        """Keys are rotated once, so frequencies that depend on the length are chosen in advance."""
        self.fitted = length
        anatomy = limits.fitted_anatomy(self.spec, self._runner.anatomy, self.model.config, length)
        if anatomy is not self.anatomy:
            self.cache = empty_cache(self.model, replace(self.spec, anatomy=anatomy))

    def _begin_feed(self, tokens: Sequence[int]) -> None:
        self._follow_model()
        if not self.tokens:
            self.pin_prompt(len(tokens))
            self._fit_frequencies(max(len(tokens), self._expected))
        limits.check_reach(self.spec, len(self) + len(tokens))
        self.cache.spec = preparation.calibrated(self.model, self.spec)
        is_prompt = not self.tokens or len(self) < self.spec.prompt
        if self.spec.timing is Timing.PROMPT and is_prompt:
            self._begin_prompt([*self.tokens, *tokens])

    def _begin_prompt(self, prompt: list[int]) -> None:
        """After an interruption, the prompt goes on with the next feed."""
        if len(prompt) == self.spec.prompt:
            return
        spec = self.spec.for_prompt(len(prompt))
        first_voter = min(schedule.first_voter(spec), schedule.first_voter(self.spec))
        if self.tokens and first_voter < len(self):
            self.require_whole_prompt()
        preparation.tokens_before_cut(self.model, self.cache, spec, prompt)
        self.cache.spec = spec

    def _chunks(
        self, tokens: Sequence[int], wanted: Wanted, longest: int, network: Run | None
    ) -> Iterator[Request]:
        vocabulary = self.model.config.vocab_size
        done = 0
        while left := len(tokens) - done:
            size, needs = next_chunk(self.cache, len(self), left, wanted, vocabulary, longest)
            chunk = list(tokens[done : done + size])
            if size == 1 and network is None:
                request = self.request_step(chunk[0])
            else:
                request = self.request(chunk, needs._replace(recorded=self.recording))
            yield replace(
                request,
                network=network,
                to_come=max(left, self._expected - len(self)),
                opens_feed=0 if done else left,
            )
            done += size
            if len(self) % _RELEASE_EVERY < size:
                memory.release_free_memory()

    def _accepted(self, requests: Iterator[Request], recorder: Recorder | None) -> Iterator[Pass]:
        for request in requests:
            with TENSOR_LOCK:
                [tried] = passes.attempt([request])
                self.accept(tried, recorder=recorder)
            yield tried
            del tried  # or two chunks' attention would be alive at once

    def _get_ready(self) -> None:
        self._follow_model()
        limits.check_reach(self.spec, len(self) + 1)
        window = self.spec.rereads
        if window and len(self) - window > self.cache.start:
            self._reread(len(self) - window, with_states=self.hidden is not None)

    def _reread(self, start: int, with_states: bool) -> None:
        """Read the tokens from `start` again: for their states, or as if the stream began there."""
        reader = self.rewound(start)
        reader.recording = False
        reader.hidden = HiddenStates() if with_states else None
        requests = reader._chunks(self.tokens[start:], Wanted(), ENDLESS, None)  # noqa: SLF001
        deque(reader._accepted(requests, None), maxlen=0)  # noqa: SLF001
        self.hidden = reader.hidden
        if self.spec.rereads:
            self.cache = reader.cache

    def _follow_model(self) -> None:
        """Take up what the user has done to the model since the last pass."""
        self.model.refresh()
        runner = self.model.runner
        if runner is self._runner:
            return
        if runner.anatomy != self._runner.anatomy:
            raise ValueError(
                f"the model has changed ({self.model.last_change}) so that this cache no "
                "longer fits it; start a new stream, or undo the change"
            )
        self._runner = runner
        self._keeper = StepKeeper()
