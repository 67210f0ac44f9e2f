"""Drives a model over a cache: attempt a pass, then accept some of its tokens.

An attempt changes nothing that a later one could notice, so a pass that fails, is interrupted
or only tries out guesses needs no undoing.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from explorer.core.cache.ballot import Ballot
from explorer.core.cache.cache import Cache
from explorer.core.decoders.base import Adjust, Decoder
from explorer.core.model.anatomy import stretched
from explorer.core.model.guards import memory_advice, release_free_memory, uninterrupted
from explorer.core.policies import Policy, PromptPolicy, Recompute
from explorer.core.runtime import limits
from explorer.core.runtime.forward import Pass
from explorer.core.runtime.plan import Layout
from explorer.record.parts import EMPTY, Selection

if TYPE_CHECKING:
    from explorer.core.runtime.model import Model

_LONGEST_CHUNK = 128
_CHUNK_BYTES = 128e6  # for the attention of one chunk
_RELEASE_EVERY = 2048  # tokens


class Engine:
    """Keeps no record but the token ids. `Stream` adds the trace, through `on_accept`."""

    def __init__(self, model: "Model", policy: Policy, recording: bool = False) -> None:
        if not isinstance(policy, Policy):
            raise ValueError(f"policy must be a cache policy such as Sink(4, 252), not {policy!r}")
        self.model = model
        self.anatomy = model.anatomy
        self.policy = policy.as_run(shiftable=not self.anatomy.learned_positions)
        self.cache = Cache(self.anatomy, self.policy.budget)
        self.tokens = array("i")
        self.logits = np.empty(0, np.float32)  # [vocabulary], for the next token
        self.selection: Selection | None = None
        self.notes = limits.review(self.anatomy, policy, self.policy)
        # Prepares a record of tokens about to be accepted, and returns what commits it.
        self.on_accept: Callable[[Pass, slice], Callable[[], None]] | None = None
        self.checkpoint: Callable[[], None] | None = None  # may raise, to abandon a pass
        self._recording = recording
        self._ballot: Ballot | None = None
        self._prompt_is_read = False
        self._planned_reach = 0

    def __len__(self) -> int:
        return len(self.tokens)

    def read(self, tokens: Sequence[int]) -> Iterator[Pass]:
        """Accept `tokens` chunk by chunk, as the caller iterates."""
        self._close_ballot()  # in case memory ran out at the last attempt
        if not self.tokens:
            self._fit_frequencies(len(tokens))
        self._check_positions(len(tokens))
        limits.check_memory(self.anatomy, self.policy, self.cache.held, len(tokens))
        if isinstance(self.policy, PromptPolicy) and not self._prompt_is_read:
            yield from self._read_prompt(self.policy, tokens)
        else:
            yield from self._read(tokens, self._recording)

    def generate(self, count: int, decoder: Decoder, adjust: Adjust | None = None) -> Iterator[int]:
        self._close_ballot()
        self._require_whole_prompt()
        for tried, row in islice(decoder.choose(self, adjust or (lambda _, same: same)), count):
            self._accept(tried, slice(row, row + 1))
            yield tried.tokens[row]

    def attempt(
        self, tokens: list[int], parents: list[int] | None = None, recording: bool = True
    ) -> Pass:
        """Run tokens that follow the stream: one after another, or as the tree `parents`."""
        self._check_positions(1)
        with memory_advice():
            if isinstance(self.policy, Recompute) and len(self) > self.policy.window:
                self._rebuild(len(self) - self.policy.window)
            return self._run(self.cache, len(self), tokens, parents, recording)

    def has_positions_for(self, more: int) -> bool:
        return limits.fits_table(self.anatomy, self.policy.reach(len(self) + more))

    def _read(self, tokens: Sequence[int], recording: bool) -> Iterator[Pass]:
        done = 0
        while done < len(tokens):
            size = self._chunk_size(self.cache, recording)
            if isinstance(self.policy, Recompute):
                size = max(1, min(size, self.policy.window + 1 - len(self)))
            tried = self.attempt(list(tokens[done : done + size]), recording=recording)
            self._accept(tried, slice(0, len(tried.tokens)))
            done += size
            yield tried
            read = len(tried.tokens)
            del tried  # or two chunks' attention would be alive at once
            if len(self) % _RELEASE_EVERY < read:
                release_free_memory()

    def _read_prompt(self, policy: PromptPolicy, tokens: Sequence[int]) -> Iterator[Pass]:
        """After an interruption, the prompt goes on with the next feed."""
        prompt = len(self) + len(tokens)
        if self._ballot is None or self._ballot.prompt != prompt:
            voters = policy.voters(prompt, len(self.anatomy.layers))
            ballot = Ballot(prompt, voters, self.anatomy.heads)
            if ballot.first_voter < len(self):
                self._require_whole_prompt()
            self._ballot = ballot
        silent = max(0, self._ballot.first_voter - len(self))
        yield from self._read(tokens[:silent], self._recording)
        yield from self._read(tokens[silent:], recording=True)

    def _close_ballot(self) -> None:
        ballot = self._ballot
        if ballot and len(self) == ballot.prompt and isinstance(self.policy, PromptPolicy):
            if ballot.first_voter < ballot.prompt:
                selection = self.policy.select(ballot.votes, self.anatomy.groups)
                self.cache.shrink(selection.kept)
                self.selection = selection
            self._ballot, self._prompt_is_read = None, True

    def _require_whole_prompt(self) -> None:
        if self._ballot:
            raise ValueError(
                f"the prompt was interrupted after {len(self)} of its {self._ballot.prompt} "
                "tokens; feed the rest of it first"
            )

    def _run(
        self, cache: Cache, index: int, tokens: list[int], parents: list[int] | None, record: bool
    ) -> Pass:
        cache.reserve(len(tokens))
        first = 0 if record else len(tokens) - 1
        layout = Layout(self.anatomy, self.policy, cache, index, len(tokens), parents, first)
        outputs = self.model._run(tokens, layout.model_positions, layout.jobs(), self.checkpoint)
        return Pass(tokens, layout, *outputs)

    def _accept(self, tried: Pass, rows: slice) -> None:
        with memory_advice(), uninterrupted():
            logits = tried.logits_at(rows.stop - 1)
            if np.isnan(logits).any():
                raise ValueError(
                    f"the model's output is not a number in {self.model.dtype}; "
                    "load it with dtype='float32' or 'bfloat16'"
                )
            # All that can run out of memory comes before the first change.
            commit = self.on_accept and self.on_accept(tried, rows)
            votes = self._ballot.with_votes_of(tried) if self._ballot else None
            self._store(self.cache, tried, rows)
            self.tokens.extend(tried.tokens[rows])
            self.logits = logits
            if commit:
                commit()
            if self._ballot and votes is not None:
                self._ballot.votes = votes
                self._close_ballot()

    def _store(self, cache: Cache, tried: Pass, rows: slice) -> None:
        index, sieve = tried.index[rows], tried.layout.sieve
        if sieve:
            keep, scores = sieve.alive, sieve.scores
        else:
            origins = cache.origins_with(index)
            keep, scores = (origins != EMPTY) & self.policy.sees(index[-1] + 1, origins), None
        keys = [result.keys[:, rows] for result in tried.results]
        values = [result.values[:, rows] for result in tried.results]
        cache.store(index, keys, values, tried.hidden[rows], keep, scores)

    def _rebuild(self, start: int) -> None:
        """Read the tokens from `start` into a new cache, as if the stream began there."""
        if self.cache.start == start:
            return
        cache, index = Cache(self.anatomy, self.policy.budget, start), start
        while index < len(self):
            chunk = self.tokens[index : index + self._chunk_size(cache, False)].tolist()
            self._store(cache, self._run(cache, index, chunk, None, False), slice(0, len(chunk)))
            index += len(chunk)
        self.cache = cache

    def _chunk_size(self, cache: Cache, recording: bool) -> int:
        layers_held = len(self.anatomy.layers) if recording else 4  # else: one layer's workings
        row_bytes = 4 * layers_held * self.anatomy.heads * (cache.slots + _LONGEST_CHUNK)
        return int(np.clip(_CHUNK_BYTES // row_bytes, 1, _LONGEST_CHUNK))

    def _fit_frequencies(self, prompt: int) -> None:
        """Keys are rotated once, so frequencies that depend on the length are chosen now."""
        endless = self.policy.reach(limits.ENDLESS)
        self._planned_reach = prompt if endless == limits.ENDLESS else endless
        self.anatomy = stretched(self.model.anatomy, self.model.config, self._planned_reach)

    def _check_positions(self, more: int) -> None:
        reach = self.policy.reach(len(self) + more)
        limits.check_table(self.anatomy, reach)
        limits.note_frequencies(self.model.config, self._planned_reach, reach, self.notes)
