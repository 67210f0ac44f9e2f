"""Drives a model over a cache: attempt a pass, then accept some of its tokens.

An attempt changes nothing that a later one could notice, so a pass that fails, is interrupted
or only tries out guesses needs no undoing.
"""

import copy
from array import array
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from explorer.core import limits, rereading
from explorer.core.attention.forward import Needs, Pass
from explorer.core.attention.plan import Plan
from explorer.core.cache import chunks, memory
from explorer.core.cache.cache import Cache, allowances, stepwise_allowances
from explorer.core.cache.columns import Arrivals
from explorer.core.cache.hidden import HiddenStates
from explorer.core.eviction.prompt import Prompt, Totals
from explorer.core.eviction.view import not_a_number
from explorer.core.model.anatomy import stretched
from explorer.core.model.carrier import Carrier
from explorer.core.model.guards import (
    TRY_FLOAT32,
    TURN,
    on_device,
    release_free_memory,
    uninterrupted,
    without_autocast,
)
from explorer.core.recording.stepped import Stepped
from explorer.core.speed.passes import Passes
from explorer.core.speed.step import Checkpoint, FixedStep
from explorer.decoders.base import Adjust, Decoder
from explorer.policies import Policy
from explorer.policies.base import ModelHeads, ScoreBasedPolicy
from explorer.record.detail import Selection

_RELEASE_EVERY = 2048  # tokens
_NO_LOGITS = torch.empty(0)
Tried = Pass | Stepped


class Runnable(ModelHeads, Protocol):
    """What an engine needs of a `Model`."""

    passes: Passes
    last_change: str

    @property
    def config(self) -> Any: ...
    @property
    def dtype(self) -> str: ...
    def refresh(self) -> None: ...
    def revision(self) -> tuple[int, int]: ...


class Engine:
    """Keeps no record but the token ids. `Stream` adds the trace, through `on_accept`."""

    def __init__(self, model: Runnable, policy: Policy, recording: bool = False) -> None:
        """`recording`: passes also work out what a trace keeps of every token."""
        if not isinstance(policy, Policy):
            raise ValueError(f"policy must be a cache policy such as Sink(4, 252), not {policy!r}")
        model.refresh()
        self.model, self._passes = model, model.passes
        self.anatomy = self._passes.anatomy
        self.policy = policy.as_run(shiftable=not self.anatomy.learned_positions)
        self.notes = limits.review(self.anatomy, policy, self.policy)
        self.full_heads = self.policy.unwrapped.full_heads_in(model)
        self.cache = self.empty_cache()
        self.tokens = array("i")
        self.logits = _NO_LOGITS  # [vocabulary], for the next token, on the device
        self.selection: Selection | None = None
        # Given tokens about to be accepted and the cache's sizes after each, it prepares their
        # record, and returns what commits that.
        self.on_accept: Callable[[Tried, slice, np.ndarray], Callable[[], None]] | None = None
        self.checkpoint: Checkpoint = None  # may raise, to abandon a pass
        self.hidden: HiddenStates | None = None  # until a decoder asks for them
        self.prompt: Prompt | None = None  # while one is being read
        self._recording = recording
        self._prompt_length = 0  # once a prompt has begun
        self._expected = 0  # tokens, if the caller has said
        self._fixed: FixedStep | None = None
        stepwise = stepwise_allowances(policy, self.anatomy)
        self.fuses = self.anatomy.can_fuse and not stepwise
        # A cache that is rebuilt, or whose heads trade keys, never keeps its shape.
        self._keeps_shape = not policy.unwrapped.rereads and all(each.even for each in stepwise)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def no_trees(self) -> str:
        """Why a pass cannot try out tokens side by side, or "" if it can."""
        return "recurrent layers can follow only one text" if self.anatomy.state_bytes else ""

    def read(self, tokens: Sequence[int], attended: int = 0, logits: int = 1) -> Iterator[Tried]:
        """Accept `tokens` chunk by chunk, as the caller iterates.

        The attention of the last `attended` is worked out, and the logits of the last `logits`.
        So are both for the last token of every chunk.
        """
        self._follow_model()
        self._cut_prompt()  # in case that failed at the last attempt
        if not self.tokens:
            self._fit_frequencies(max(len(tokens), self._expected))
        self.check_room(len(tokens))
        scorer = self.policy.scoring_policy
        if scorer and self.policy.cuts_prompt and (self.prompt or not self.tokens):
            prompt = self._begin_prompt(scorer, len(self) + len(tokens))
            attended = max(attended, prompt.length - prompt.first_voter)
        done = 0
        while left := len(tokens) - done:
            size = self._next_size(left, attended, logits)
            recorded = slice(0 if left <= attended else size - 1, size)
            needs = Needs(recorded, max(1, min(size, logits - left + size)), left > attended)
            chunk = list(tokens[done : done + size])
            with TURN:
                tried = self.step(chunk[0]) if size == 1 else self.attempt(chunk, needs=needs)
                self.accept(tried, slice(0, size))
            done += size
            yield tried
            del tried  # or two chunks' attention would be alive at once
            if len(self) % _RELEASE_EVERY < size:
                release_free_memory()

    def expect(self, tokens: int) -> None:
        """Say how long an empty stream will become, for frequencies that depend on the length."""
        self._expected = tokens
        self._fit_frequencies(tokens)

    def skip(self, count: int, then: int) -> None:
        """Begin as if `count` tokens had been read and evicted, and `then` more were the prompt."""
        self._fit_frequencies(count + then)
        self.tokens.extend([0] * count)
        self._prompt_length = count + 1  # a step needs a pass before it

    def generate(
        self, count: int, decoder: Decoder, adjust: Adjust | None = None, stops: Container[int] = ()
    ) -> Iterator[int]:
        """Write up to `count` tokens. One of `stops` ends that, and is not accepted."""
        self._cut_prompt()
        self._require_whole_prompt()
        choices = decoder.choose(self, adjust or (lambda _, same: same))
        for _ in range(count):
            with TURN, without_autocast():
                tried, row = next(choices)
                if tried.tokens[row] in stops:
                    return
                self.accept(tried, slice(row, row + 1))
            yield tried.tokens[row]

    def attempt(
        self, tokens: list[int], parents: list[int] | None = None, needs: Needs | None = None
    ) -> Pass:
        """Run tokens that follow the stream: one after another, or as the tree `parents`."""
        if parents is not None and len(tokens) > 1 and self.no_trees:
            raise ValueError(f"several tokens cannot be tried at once: {self.no_trees}")
        self._follow_model()
        self._check_positions(1)
        with on_device():
            if (window := self.policy.unwrapped.rereads) and len(self) - window > self.cache.start:
                start, with_states = len(self) - window, self.hidden is not None
                self.cache, self.hidden = rereading.afresh(self, start, with_states)
            return self.run(self.cache, len(self), tokens, parents, needs)

    def step(self, token: int | Tensor) -> Tried:
        """Attempt a lone token, which may lie on the device."""
        if not self._keeps_shape or len(self) < max(1, self._prompt_length):
            return self.attempt([_checked(int(token))])
        self._follow_model()
        self._check_positions(1)
        with on_device():
            self.cache.free_a_place()
            fixed, passes = self._fixed, self._passes
            if fixed is None or fixed.bundles is not self.cache.bundles:
                fixed = self._fixed = FixedStep(
                    passes.lone, self.anatomy, self.policy, self.cache, self.logits, self._recording
                )
            fixed.give(token, len(self), self.logits)
            tried = Stepped(
                passes.step(fixed, len(self), self.checkpoint), fixed.bundles, len(self)
            )
        _checked(tried.tokens[0])
        return tried

    def accept(self, tried: Tried, rows: slice) -> None:
        """Add a whole chain to the stream, or one token of a tree."""
        with on_device(), uninterrupted():
            # All that can run out of memory comes before the first change.
            logits, index = tried.logits_at(rows.stop - 1), tried.index[rows]
            self._check_numbers(tried, rows)
            held, store = tried.entering(self.cache, rows)
            commit = self.on_accept and self.on_accept(tried, rows, self.cache.sizes(index, held))
            prompt = self.prompt
            if prompt and prompt.needs_cut and isinstance(tried, Pass):
                prompt = prompt.with_chunk(int(index[0]), tried.for_prompt(prompt.first_voter))
            store()
            self.tokens.extend(tried.tokens[rows])
            self.logits, self.prompt = logits, prompt
            if commit:
                commit()
            if self.hidden is not None:
                self.hidden.add(int(index[0]), tried.states[rows], self.cache, len(self))
            self._cut_prompt()
            self.cache.trim(len(self))

    def check_room(self, more: int) -> None:
        """Refuse `more` tokens if the model has no positions for them, or the device no memory."""
        self._check_positions(more)
        memory.check_memory(self.cache, self.policy, self.anatomy.heads, more)

    def has_positions_for(self, more: int) -> bool:
        return not limits.overreach(self.anatomy, self.policy, len(self) + more)

    def keep_hidden_states(self) -> HiddenStates:
        """From now on. The tokens so far are read once more for theirs."""
        with on_device():
            if self.hidden is None and self.policy.unwrapped.rereads:
                self.cache, self.hidden = rereading.afresh(self, self.cache.start, with_states=True)
            if self.hidden is None:
                self.hidden = rereading.hidden_states(self)
            return self.hidden

    def cached_hidden_states(self) -> Tensor:
        """[tokens, width]: the last hidden states of the tokens in the cache."""
        with on_device():
            return self.keep_hidden_states().of(self.cache, len(self))

    def sizes(self) -> np.ndarray:
        """What the cache holds now, as one row of its SIZES."""
        held = {table: [table.held] for table in self.cache.tables}
        return self.cache.sizes(np.array([len(self) - 1]), held)

    def rewound(self, length: int, cache: Cache | None) -> "Engine":
        """An engine as this one was after `length` tokens, with the cache that it had then.

        It cuts no prompt and writes no text: it is for running the same passes again.
        """
        earlier = copy.copy(self)
        earlier.tokens, earlier.cache = self.tokens[:length], cache or self.empty_cache()
        earlier.on_accept = earlier.prompt = earlier.hidden = None
        earlier._fixed = None  # noqa: SLF001
        return earlier

    def copy(self) -> "Engine":
        """One that goes on by itself from here."""
        with on_device():
            twin = self.rewound(len(self), self.cache.copy())
        twin.prompt, twin.hidden = self.prompt, self.hidden and self.hidden.copy()
        return twin

    def empty_cache(self, start: int = 0) -> Cache:
        with on_device():
            heads = self.full_heads.heads if self.full_heads else ()
            state = Carrier(self.model.config) if self.anatomy.state_bytes else None
            return Cache(self.anatomy, self.policy, heads, start, state)

    def run(
        self,
        cache: Cache,
        index: int,
        tokens: list[int],
        parents: list[int] | None,
        needs: Needs | None,
    ) -> Pass:
        """One pass over any cache, of tokens from stream index `index`, with no checks."""
        needs = needs or Needs(slice(0, len(tokens)), len(tokens), may_fuse=False)
        arrivals, fused = Arrivals(index, len(tokens), parents), needs.may_fuse and self.fuses
        plan = Plan(self.anatomy, self.policy, cache, arrivals, needs.recorded)
        inputs = plan.fused_inputs(self._recording) if fused else plan.layer_inputs()
        ids, state = torch.tensor([tokens, plan.model_positions]), cache.state_to_try()
        outputs = self._passes.network.run(ids, inputs, self.checkpoint, needs.logits, state)
        return Pass(tokens, parents, plan, fused, state, *outputs)

    def _follow_model(self) -> None:
        """Take up what the user has done to the model since the last pass."""
        self.model.refresh()
        if (passes := self.model.passes) is not self._passes:
            if passes.anatomy != self._passes.anatomy:
                raise ValueError(
                    f"the model has changed ({self.model.last_change}) so that this cache no "
                    "longer fits it; start a new stream, or undo the change"
                )
            self._passes, self._fixed = passes, None

    def _next_size(self, left: int, attended: int, logits: int) -> int:
        if left == 1:
            return 1
        recorded, vocabulary = left <= attended, self.model.config.vocab_size if logits > 1 else 0
        fused = self.fuses and not recorded
        size = chunks.longest(self.anatomy, self.cache, fused, recorded, vocabulary)
        if window := self.policy.unwrapped.rereads:
            size = max(1, min(size, window + 1 - len(self)))
        size = min(size, self.cache.longest_pass(len(self)) or size)
        return min(size, left if recorded else left - attended)

    def _begin_prompt(self, scorer: ScoreBasedPolicy, length: int) -> Prompt:
        """After an interruption, the prompt goes on with the next feed."""
        layers, begun = len(self.anatomy.layers), self.prompt
        if begun is None or begun.length != length:
            totals = [each._replace(votes=None) for each in begun.totals] if begun else []
            allowed = allowances(self.policy, self.anatomy, length)
            begun = Prompt(scorer, length, allowed, totals or [Totals()] * layers)
            if begun.first_voter < len(self):
                self._require_whole_prompt()
            self.prompt, self._prompt_length = begun, length
        return begun

    def _cut_prompt(self) -> None:
        prompt = self.prompt
        if prompt and len(self) == prompt.length:
            if prompt.needs_cut:
                with on_device():
                    selection = prompt.select(self.cache, self.anatomy)
                    self.cache.cut(selection.kept)
                    self.selection = selection
                    if self.hidden is not None:
                        self.hidden.keep_only(selection.kept)
            self.prompt = None

    def _check_numbers(self, tried: Tried, rows: slice) -> None:
        if tried.is_broken(rows.stop - 1):
            self.cache.clear_free_places()
            raise ValueError(
                f"the model's output is not a number in {self.model.dtype}{TRY_FLOAT32}"
            )
        if (scorer := self.policy.scoring_policy) and (layer := tried.failed_layer()) is not None:
            raise not_a_number(scorer, layer)

    def _require_whole_prompt(self) -> None:
        if self.prompt:
            raise ValueError(
                f"the prompt was interrupted after {len(self)} of its {self.prompt.length} "
                "tokens; feed the rest of it first"
            )

    def _fit_frequencies(self, length: int) -> None:
        """Keys are rotated once, so frequencies that depend on the length are chosen now."""
        endless = self.policy.reach(limits.ENDLESS)
        reach = length if endless == limits.ENDLESS else endless
        self.anatomy = stretched(self._passes.anatomy, self.model.config, reach)
        self.cache = self.empty_cache()

    def _check_positions(self, more: int) -> None:
        limits.check_reach(self.anatomy, self.policy, len(self) + more)


def _checked(token: int) -> int:
    if token < 0:
        raise ValueError("no token can be drawn: the scores are all -inf, or hold inf or NaN")
    return token
