"""A model reading and writing one sequence under one cache policy."""

import time
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
import torch
import transformers

from explorer import __version__, checks
from explorer.core.attention.forward import Pass
from explorer.core.checked_model import Model, require_model
from explorer.core.engine import Engine, Tried
from explorer.core.limits import ENDLESS
from explorer.core.model.guards import TURN
from explorer.core.recording.recorder import record
from explorer.core.recording.replay import Replayer
from explorer.decoders import Decoder, Greedy
from explorer.decoders.base import require_decoder
from explorer.policies import Policy, Sink
from explorer.policies.describing import facts_of
from explorer.record.detail import Detail
from explorer.record.info import RunInfo
from explorer.record.records import Records, check_room
from explorer.record.step import Step
from explorer.record.trace import Trace
from explorer.text.chat import stop_tokens
from explorer.text.vocabulary import Detokenizer

T = TypeVar("T")
_VERSIONS = {"sink-explorer": __version__} | {
    library.__name__: str(library.__version__) for library in (torch, transformers, np)
}


class Stream:
    """Runs `model` step by step, and records every step in `trace`.

    Full attention is kept for the newest steps that fit in `memory_mb`, and always for the last.
    Copies of the cache, from which `at` recomputes older steps, take up to a quarter of that again.
    After an error or Ctrl-C the stream holds the tokens that it had finished, and can go on.
    Several streams may share a model, also across threads.
    """

    @checks.known_keywords
    def __init__(self, model: Model, policy: Policy = Sink(), *, memory_mb: float = 512) -> None:
        self.model, self.policy = require_model(model), policy
        self._budget = budget = int(checks.number("memory_mb", memory_mb, 0) * 1e6)
        self.engine = Engine(model, policy, recording=True)
        anatomy = self.engine.anatomy
        info = RunInfo(
            model=model.name,
            device=model.device,
            dtype=model.dtype,
            layers=len(anatomy.layers),
            heads=anatomy.heads,
            groups=anatomy.groups,
            trained_length=anatomy.trained_length,
            learned_positions=anatomy.learned_positions,
            learned_sink=anatomy.learned_sink,
            policy=policy.describe(),
            versions=dict(_VERSIONS),
            notes=self.engine.notes,
            policy_facts=facts_of(policy, not anatomy.learned_positions, self.engine.full_heads),
            native_windows=[layer.native_window for layer in anatomy.layers],
            chunked=any(layer.chunked for layer in anatomy.layers),
            layer_numbers=[layer.number for layer in anatomy.layers],
            layer_groups=[layer.groups for layer in anatomy.layers],
            state_bytes=anatomy.state_bytes,
            latent_bytes=anatomy.latent_bytes,
        )
        self._records = Records(info, model.vocabulary.label, budget)
        self.trace = Trace(self._records)
        self.replayer = Replayer(self.engine, self._records, budget // 4)
        self._detokenizer = Detokenizer(model.vocabulary)

    def __len__(self) -> int:
        return len(self.trace)

    def __repr__(self) -> str:
        return f"Stream({self.model.name}, {self.policy}, {len(self)} tokens)"

    @property
    def nll(self) -> np.ndarray:
        """[tokens - 1]: `nll[i]` is the loss of token i + 1, in nats."""
        return self.trace.nll

    @property
    def last(self) -> Step:
        """The newest token, as the query."""
        self._require_tokens()
        return self.trace[-1]

    @property
    def logits(self) -> np.ndarray:
        """[vocabulary]: the model's scores for the next token."""
        self._require_tokens()
        with TURN:
            return self.engine.logits.numpy(force=True).copy()

    def at(self, index: int) -> Step:
        """Step `index` with its attention, which is recomputed if it is no longer kept.

        If that does not give what the run had, a ValueError says why.
        """
        step = self.trace[checks.whole("index", index, -(2**62))]
        if step.has_attention:
            return step
        with TURN:
            return self._records.step(step.index, self.replayer.details(step.index)[step.index])

    @checks.known_keywords
    def feed(
        self, text: str | Iterable[int], *, progress: Callable[[float], object] | None = None
    ) -> None:
        """Read a text of any length, or token ids: a list, or what a tokenizer returned.

        `progress` is called with the share that has been read. To stop, raise from it.
        """
        checks.progress(progress)
        vocabulary, start, texts = self.model.vocabulary, len(self), None
        if isinstance(text, str):
            ids, texts = vocabulary.encode(text, starts_stream=not start)
        else:
            ids = vocabulary.check(text, "text")
        for tried in self.chunks(ids, texts, self._lasting(len(ids))):
            del tried  # or two chunks' attention would be alive at once
            if progress:
                progress((len(self) - start) / len(ids))

    @checks.known_keywords
    def generate(self, max_new_tokens: int, decoder: Decoder = Greedy()) -> Iterator[Step]:
        """Write tokens, one each time the caller asks. Leave the loop to stop early.

        End-of-text does not stop it: compare `step.token_id` with the tokenizer's.
        """
        count = checks.whole("max_new_tokens", max_new_tokens, 0)
        require_decoder(decoder, self.policy, self.engine)
        self._require_tokens()
        return self._generate(count, decoder)

    def reply(self, most: int, decoder: Decoder) -> Iterator[Step]:
        """`generate`, until the model would end its turn.

        That token is not read, since a chat template may close the turn with another.
        """
        return self._generate(most, decoder, stop_tokens(self.model.hf_model, self.model.tokenizer))

    def check_room(self, more: int) -> None:
        """Refuse `more` tokens if the cache or the trace could not hold them."""
        self.engine.check_room(more)
        check_room(self.trace.info, len(self) + more)

    def chunks(
        self, ids: list[int], texts: list[str] | None = None, attended: int = ENDLESS
    ) -> Iterator[Tried]:
        """`feed`, one chunk each time the caller asks. `texts` are the tokens' own, if known.

        The attention of no more than the last `attended` tokens is wanted.
        """
        self._records.reserve(len(ids))
        chunks, start = self.engine.read(ids, attended if self._budget else 0, len(ids)), len(self)
        while ids and (tried := self._advance(chunks, texts, start)) is not None:
            yield tried
            del tried

    def _lasting(self, count: int) -> int:
        """At most how many of the next `count` steps will still have their attention at the end."""
        info, cache = self.trace.info, self.engine.cache
        full = [table for table in cache.tables if not table.expires and table.scores is None]
        if count == 1 or not full or self.policy.unwrapped.evicts_by_position:
            return count  # how many keys they will see is not known
        keys = max(table.held for table in full) + np.arange(count, 0, -1)
        return 1 + int(
            np.searchsorted(keys.cumsum() * 4 * info.layers * info.heads, self._budget, "right")
        )

    def _generate(self, count: int, decoder: Decoder, stops: Container[int] = ()) -> Iterator[Step]:
        tokens = self.engine.generate(count, decoder, stops=stops)
        while self._advance(tokens, decoder=decoder) is not None:
            yield self.last

    def _advance(
        self,
        work: Iterator[T],
        texts: list[str] | None = None,
        start: int = 0,
        decoder: Decoder | None = None,
    ) -> T | None:
        """Let the engine take its next turn, and record the tokens that it accepts."""
        began, engine, records = time.perf_counter(), self.engine, self._records

        def prepare(tried: Tried, rows: slice, sizes: np.ndarray) -> Callable[[], None]:
            self._note_cut()  # one that failed at first is made as the next feed begins
            numbers, details = record(records, engine, tried, rows)
            numbers[list(sizes.dtype.names or ())] = sizes
            numbers["generated"] = decoder is not None
            numbers["seconds"] = (time.perf_counter() - began) / len(numbers)
            if tried.index[0] == len(self):
                numbers["starts_pass"][0] = True
                self.replayer.take_snapshot()
            records.reserve(len(numbers))
            return partial(commit, tried, rows, numbers, details)

        def commit(
            tried: Tried, rows: slice, numbers: np.ndarray, details: dict[int, Detail]
        ) -> None:
            tokens = tried.tokens[rows]
            if texts is None:
                own = self._detokenizer.texts(tokens)
            else:
                own = texts[len(self) - start : len(self) - start + len(tokens)]
                self._detokenizer.follow(tokens)
            if decoder:
                self._note_decoder(decoder)
            if tried.fused:
                self.replayer.fused.append(len(self))
            if isinstance(tried, Pass) and tried.parents is not None:
                self.replayer.trees.note(tried, tried.parents, rows.start)
            self.replayer.note_choices(tried.index[rows], details)
            records.append(numbers, own, details)

        engine.on_accept = prepare
        try:
            return next(work, None)
        finally:
            engine.on_accept = None
            self._note_cut()

    def _note_cut(self) -> None:
        if self.engine.selection and not self._records.selection:
            self._records.note_cut(self.engine.selection, self.engine.sizes())

    def _note_decoder(self, decoder: Decoder) -> None:
        used, settings = self.trace.info.decoders, decoder.describe()
        if not used or used[-1] != {**settings, "start": used[-1]["start"]}:
            used.append({**settings, "start": len(self)})

    def _require_tokens(self) -> None:
        if not len(self):
            raise ValueError("the stream is empty: feed it a prompt first")
