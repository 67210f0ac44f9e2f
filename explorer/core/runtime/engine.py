"""Drives a model over a cache: attempt a pass, then accept some of its tokens.

An attempt changes nothing that a later one could notice, so a pass that fails, is interrupted
or only tries out guesses needs no undoing.
"""

import copy
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch

from explorer.core.cache.cache import Cache
from explorer.core.cache.columns import Arrivals, Columns
from explorer.core.cache.hidden import HiddenStates
from explorer.core.cache.prompt import Prompt, Totals
from explorer.core.cache.table import Table
from explorer.core.decoders.base import Adjust, Decoder
from explorer.core.model.anatomy import Anatomy, stretched
from explorer.core.model.guards import memory_advice, release_free_memory, uninterrupted
from explorer.core.policies import Policy, ScoringPolicy
from explorer.core.policies.base import ModelHeads
from explorer.core.runtime import limits
from explorer.core.runtime.attention import LayerInputs
from explorer.core.runtime.compiled import Outputs
from explorer.core.runtime.forward import Pass
from explorer.core.runtime.plan import Plan
from explorer.record.detail import Selection

_LONGEST_CHUNK = 128
_CHUNK_BYTES = 128e6  # for the attention of one chunk
_RELEASE_EVERY = 2048  # tokens


class Runnable(ModelHeads, Protocol):
    """What an engine needs of a `Model`."""

    anatomy: Anatomy
    config: Any
    dtype: str

    def run(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        inputs: Sequence[LayerInputs],
        checkpoint: Callable[[], None] | None,
    ) -> Outputs: ...


class Engine:
    """Keeps no record but the token ids. `Stream` adds the trace, through `on_accept`."""

    def __init__(self, model: Runnable, policy: Policy, recording: bool = False) -> None:
        if not isinstance(policy, Policy):
            raise ValueError(f"policy must be a cache policy such as Sink(4, 252), not {policy!r}")
        self.model = model
        self.anatomy = model.anatomy
        self.policy = policy.as_run(shiftable=not self.anatomy.learned_positions)
        self.notes = limits.review(self.anatomy, policy, self.policy)
        self.full_heads = self.policy.unwrapped.full_heads_in(model)
        self.cache = self._empty_cache()
        self.tokens = array("i")
        self.logits = np.empty(0, np.float32)  # [vocabulary], for the next token
        self.selection: Selection | None = None
        # Given tokens about to be accepted and the cache's sizes after each, it prepares their
        # record, and returns what commits that.
        self.on_accept: Callable[[Pass, slice, np.ndarray], Callable[[], None]] | None = None
        self.checkpoint: Callable[[], None] | None = None  # may raise, to abandon a pass
        self.hidden: HiddenStates | None = HiddenStates()
        self._recording = recording
        self.prompt: Prompt | None = None  # while one is being read
        self._prompt_is_read = False
        self._planned_reach = 0

    def __len__(self) -> int:
        return len(self.tokens)

    def read(self, tokens: Sequence[int]) -> Iterator[Pass]:
        """Accept `tokens` chunk by chunk, as the caller iterates."""
        self._cut_prompt()  # in case that failed at the last attempt
        if not self.tokens:
            self._fit_frequencies(len(tokens))
        self.check_room(len(tokens))
        scorer = self.policy.scoring_policy
        if scorer and self.policy.cuts_prompt and not self._prompt_is_read:
            yield from self._read_prompt(scorer, tokens)
        else:
            yield from self._read(tokens, self._recording)

    def generate(self, count: int, decoder: Decoder, adjust: Adjust | None = None) -> Iterator[int]:
        self._cut_prompt()
        self._require_whole_prompt()
        for tried, row in islice(decoder.choose(self, adjust or (lambda _, same: same)), count):
            self.accept(tried, slice(row, row + 1))
            yield tried.tokens[row]

    def attempt(
        self, tokens: list[int], parents: list[int] | None = None, recorded: slice | None = None
    ) -> Pass:
        """Run tokens that follow the stream: one after another, or as the tree `parents`.

        The attention of the `recorded` ones is kept; by default, of all.
        """
        self._check_positions(1)
        with memory_advice():
            if (window := self.policy.unwrapped.rereads) and len(self) > window:
                self._rebuild(len(self) - window)
            return self._run(self.cache, len(self), tokens, parents, recorded)

    def accept(self, tried: Pass, rows: slice) -> None:
        """Add a whole chain to the stream, or one token of a tree."""
        with memory_advice(), uninterrupted(), torch.inference_mode():
            logits = tried.logits_at(rows.stop - 1)
            if np.isnan(logits).any():
                raise ValueError(
                    f"the model's output is not a number in {self.model.dtype}; "
                    "load it with dtype='float32' or 'bfloat16'"
                )
            tried.plan.check_scores()
            # All that can run out of memory comes before the first change.
            index, columns = tried.index[rows], tried.plan.columns
            if tried.parents is not None:  # the cache may have taken others of the tree since
                alone = Arrivals(int(index[0]), 1)
                columns = {table: Columns(table, alone) for table in self.cache.tables}
            commit = None
            if self.on_accept:
                held = {table: each.held_after for table, each in columns.items()}
                commit = self.on_accept(tried, rows, self.cache.sizes(index, held))
            prompt = self.prompt and _with_chunk(self.prompt, tried)
            hidden = tried.hidden[rows]
            _store(self.cache, columns, tried, rows)
            self.tokens.extend(tried.tokens[rows])
            self.logits, self.prompt = logits, prompt
            if commit:
                commit()
            if self.hidden is not None:
                self.hidden.add(index, hidden, self.cache)
            self._cut_prompt()
            self.cache.trim()

    def check_room(self, more: int) -> None:
        """Refuse `more` tokens if the model has no positions for them, or the device no memory."""
        self._check_positions(more)
        limits.check_memory(self.cache, self.policy, self.anatomy.heads, more)

    def has_positions_for(self, more: int) -> bool:
        return limits.fits_table(self.anatomy, self.policy.reach(len(self) + more))

    def cached_hidden_states(self) -> np.ndarray:
        """[tokens, width]: the last hidden states of the tokens in the cache."""
        return np.empty((0, 0)) if self.hidden is None else self.hidden.of(self.cache)

    def sizes(self) -> np.ndarray:
        """What the cache holds now, as one row of its SIZES."""
        held = {table: [table.held] for table in self.cache.tables}
        return self.cache.sizes(np.array([len(self) - 1]), held)

    def chunk_size(self, recording: bool) -> int:
        layers_held = len(self.anatomy.layers) if recording else 4  # else: one layer's workings
        row_bytes = 4 * layers_held * self.anatomy.heads * (self.cache.held + _LONGEST_CHUNK)
        return int(np.clip(_CHUNK_BYTES // row_bytes, 1, _LONGEST_CHUNK))

    def rewound(self, length: int, cache: Cache | None) -> "Engine":
        """An engine as this one was after `length` tokens, with the cache that it had then.

        It cuts no prompt and writes no text: it is for running the same passes again.
        """
        earlier = copy.copy(self)
        earlier.tokens, earlier.cache = self.tokens[:length], cache or self._empty_cache()
        earlier.on_accept = earlier.prompt = earlier.hidden = None
        return earlier

    def _empty_cache(self, start: int = 0) -> Cache:
        return Cache(
            self.anatomy, self.policy, self.full_heads.heads if self.full_heads else (), start
        )

    def _read(self, tokens: Sequence[int], recording: bool) -> Iterator[Pass]:
        done = 0
        while done < len(tokens):
            size = min(self.chunk_size(recording), len(tokens) - done)
            if window := self.policy.unwrapped.rereads:
                size = max(1, min(size, window + 1 - len(self)))
            recorded = None if recording else slice(size - 1, size)
            tried = self.attempt(list(tokens[done : done + size]), recorded=recorded)
            self.accept(tried, slice(0, size))
            done += size
            yield tried
            del tried  # or two chunks' attention would be alive at once
            if len(self) % _RELEASE_EVERY < size:
                release_free_memory()

    def _read_prompt(self, scorer: ScoringPolicy, tokens: Sequence[int]) -> Iterator[Pass]:
        """After an interruption, the prompt goes on with the next feed."""
        length, layers, begun = len(self) + len(tokens), len(self.anatomy.layers), self.prompt
        if begun is None or begun.length != length:
            totals = [each._replace(votes=None) for each in begun.totals] if begun else []
            allowances = self.policy.allowances(layers, length)
            begun = Prompt(scorer, length, allowances, totals or [Totals()] * layers)
            if begun.first_voter < len(self):
                self._require_whole_prompt()
            self.prompt = begun
        silent = max(0, begun.first_voter - len(self))
        yield from self._read(tokens[:silent], self._recording)
        yield from self._read(tokens[silent:], recording=True)

    def _cut_prompt(self) -> None:
        prompt = self.prompt
        if prompt and len(self) == prompt.length:
            if prompt.needs_cut:
                selection = prompt.select(self.cache, self.anatomy.heads)
                self.cache.cut(selection.kept)
                self.selection = selection
                if self.hidden is not None:
                    self.hidden.keep_only(self.cache.stream_indices())
            self.prompt, self._prompt_is_read = None, True

    def _require_whole_prompt(self) -> None:
        if self.prompt:
            raise ValueError(
                f"the prompt was interrupted after {len(self)} of its {self.prompt.length} "
                "tokens; feed the rest of it first"
            )

    def _run(
        self,
        cache: Cache,
        index: int,
        tokens: list[int],
        parents: list[int] | None,
        recorded: slice | None,
    ) -> Pass:
        arrivals = Arrivals(index, len(tokens), parents)
        plan = Plan(self.anatomy, self.policy, cache, arrivals, recorded or slice(0, len(tokens)))
        outputs = self.model.run(tokens, plan.model_positions, plan.layer_inputs(), self.checkpoint)
        plan.finish(outputs[2])
        return Pass(tokens, parents, plan, *outputs)

    @torch.inference_mode()
    def _rebuild(self, start: int) -> None:
        """Read the tokens from `start` into a new cache, as if the stream began there."""
        if self.cache.start == start:
            return
        cache, size = self._empty_cache(start), self.chunk_size(recording=False)
        hidden = HiddenStates()
        for index in range(start, len(self), size):
            chunk = self.tokens[index : index + size].tolist()
            tried = self._run(cache, index, chunk, None, slice(0, 1))
            _store(cache, tried.plan.columns, tried, slice(0, len(chunk)))
            hidden.add(tried.index, tried.hidden, cache)
        self.cache, self.hidden = cache, None if self.hidden is None else hidden

    def _fit_frequencies(self, prompt: int) -> None:
        """Keys are rotated once, so frequencies that depend on the length are chosen now."""
        endless = self.policy.reach(limits.ENDLESS)
        self._planned_reach = prompt if endless == limits.ENDLESS else endless
        self.anatomy = stretched(self.model.anatomy, self.model.config, self._planned_reach)
        self.cache = self._empty_cache()

    def _check_positions(self, more: int) -> None:
        reach = self.policy.reach(len(self) + more)
        limits.check_table(self.anatomy, reach)
        limits.note_frequencies(self.model.config, self._planned_reach, reach, self.notes)


def _store(cache: Cache, columns: dict[Table, Columns], tried: Pass, rows: slice) -> None:
    new = [(result.keys, result.values) for result in tried.results]
    if tried.parents is not None:
        new = [(keys[:, rows], values[:, rows]) for keys, values in new]
    cache.store(columns, new)


def _with_chunk(prompt: Prompt, tried: Pass) -> Prompt:
    if not prompt.needs_cut:
        return prompt
    votes = tried.index[-1] >= prompt.first_voter
    layers = (
        (result.queries, tried.origins(layer), tried.attention(layer) if votes else None)
        for layer, result in enumerate(tried.results)
    )
    return prompt.with_chunk(int(tried.index[0]), layers)
