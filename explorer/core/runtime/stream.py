"""A model reading and writing one sequence under one cache policy."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from typing import TypeVar

import numpy as np

from explorer import checks
from explorer.core.decoders import Decoder, Greedy
from explorer.core.decoders.base import require_decoder
from explorer.core.policies import Policy, Sink
from explorer.core.runtime.engine import Engine
from explorer.core.runtime.forward import Pass
from explorer.core.runtime.model import Model, require_model
from explorer.core.runtime.recorder import record
from explorer.core.text.vocabulary import Detokenizer
from explorer.record.parts import Detail, RunInfo
from explorer.record.step import Step
from explorer.record.trace import Trace

T = TypeVar("T")
_VERSIONS = {name: version(name) for name in ("sink-explorer", "torch", "transformers", "numpy")}


class Stream:
    """Runs `model` step by step, and records every step in `trace`.

    Full attention is kept for the newest steps that fit in `memory_mb`, and always for the last.
    After an error or Ctrl-C the stream holds the tokens that it had finished, and can go on.
    Several streams may share a model, also across threads.
    """

    @checks.known_keywords
    def __init__(self, model: Model, policy: Policy = Sink(), *, memory_mb: float = 512) -> None:
        self.model, self.policy = require_model(model), policy
        budget = int(checks.number("memory_mb", memory_mb, 0) * 1e6)
        self.engine = Engine(model, policy, recording=budget > 0)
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
        )
        self.trace = Trace(info, model.vocabulary.label, budget)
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
        return self.engine.logits.copy()

    def feed(self, text: str | Iterable[int]) -> None:
        """Read a text or a list of token ids, of any length."""
        vocabulary = self.model.vocabulary
        if isinstance(text, str):
            chunks = self._read(*vocabulary.encode(text, starts_stream=not len(self)))
        else:
            chunks = self._read(vocabulary.check(text, "text"))
        deque(chunks, maxlen=0)

    @checks.known_keywords
    def generate(self, max_new_tokens: int, decoder: Decoder = Greedy()) -> Iterator[Step]:
        """Write tokens, one each time the caller asks. Leave the loop to stop early.

        End-of-text does not stop it: compare `step.token_id` with the tokenizer's.
        """
        count = checks.whole("max_new_tokens", max_new_tokens, 0)
        require_decoder(decoder, self.policy)
        self._require_tokens()
        return self._generate(count, decoder)

    def _read(self, ids: list[int], texts: list[str] | None = None) -> Iterator[Pass]:
        """`feed`, one chunk each time the caller asks. `texts` are the tokens' own, if known."""
        chunks, start = self.engine.read(ids), len(self)
        while ids and (tried := self._advance(chunks, texts, start)) is not None:
            yield tried
            del tried

    def _generate(self, count: int, decoder: Decoder) -> Iterator[Step]:
        tokens = self.engine.generate(count, decoder)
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
        began = time.perf_counter()

        def prepare(tried: Pass, rows: slice) -> Callable[[], None]:
            figures, details = record(self.engine, tried, rows, self.trace._rows.dtype)
            figures["generated"] = decoder is not None
            figures["starts_pass"][0] = rows.start == 0 or tried.guesses is None
            figures["seconds"] = (time.perf_counter() - began) / len(figures)
            self.trace._reserve(len(figures))
            return partial(commit, tried.tokens[rows], figures, details)

        def commit(tokens: list[int], figures: np.ndarray, details: dict[int, Detail]) -> None:
            if texts is None:
                spelt = self._detokenizer.texts(tokens)
            else:
                done = len(self) - start
                spelt = texts[done : done + len(tokens)]
                self._detokenizer.follow(tokens)
            if decoder:
                self._note_decoder(decoder)
            self.trace._append(figures, spelt, details)

        self.engine.on_accept = prepare
        try:
            return next(work, None)
        finally:
            self.engine.on_accept = None
            if self.engine.selection and not self.trace.selection:
                self.trace._select(self.engine.selection, self.engine.anatomy.token_bytes)

    def _note_decoder(self, decoder: Decoder) -> None:
        used, settings = self.trace.info.decoders, decoder.describe()
        if not used or used[-1] != {**settings, "start": used[-1]["start"]}:
            used.append({**settings, "start": len(self)})

    def _require_tokens(self) -> None:
        if not len(self):
            raise ValueError("the stream is empty: feed it a prompt first")
