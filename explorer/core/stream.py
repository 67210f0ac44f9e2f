"""A model reading and writing one sequence under one cache policy."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
import transformers

from explorer import __version__, checks
from explorer.core import writing
from explorer.core.checked_model import Model, require_model
from explorer.core.engine import Engine
from explorer.core.model.guards import TENSOR_LOCK
from explorer.core.recording.replay import Replayer
from explorer.core.recording.writer import Writer
from explorer.core.tried import Pass
from explorer.decoders import Decoder, Greedy
from explorer.decoders.base import require_decoder
from explorer.policies import Policy, Sink
from explorer.policies.base import ENDLESS
from explorer.policies.changes import steps_in_common
from explorer.policies.describing import facts_of
from explorer.policies.pinned import with_prompt
from explorer.record.info import RunInfo
from explorer.record.records import Records, check_room
from explorer.record.step import Step
from explorer.record.trace import Trace
from explorer.text.chat import stop_tokens
from explorer.text.vocabulary import Detokenizer

T = TypeVar("T")
_CONTEXT = 8  # tokens on which the text of the next can depend
_MOST_SAMPLES = 10_000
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
        self.model = require_model(model)
        self.policy = policy
        self._budget = int(checks.number("memory_mb", memory_mb, 0, checks.MOST_MB) * 1e6)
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
            notes=[*self.engine.notes, *model.notes],
            policy_facts=facts_of(policy, not anatomy.learned_positions, self.model),
            native_windows=[layer.native_window for layer in anatomy.layers],
            chunked=any(layer.chunked for layer in anatomy.layers),
            layer_numbers=[layer.number for layer in anatomy.layers],
            layer_groups=[layer.groups for layer in anatomy.layers],
            state_bytes=anatomy.state_bytes,
            latent_bytes=anatomy.latent_bytes,
        )
        records = Records(info, model.vocabulary.label, self._budget)
        self._record_in(records, Replayer(self.engine, records, self._budget // 4))

    def _record_in(self, records: Records, replayer: Replayer) -> None:
        self._records = records
        self.trace = Trace(records)
        self.replayer = replayer
        self._writer = Writer(records, replayer, Detokenizer(self.model.vocabulary))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("model", "policy") and name in vars(self):
            raise AttributeError(f"a stream's {name} cannot be changed; start a new Stream")
        super().__setattr__(name, value)

    def fork(self) -> "Stream":
        """Return an independent copy of this stream. It shares the model, and copies the cache."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), engine=self.engine.copy())
        records = self._records.copy()
        twin._record_in(records, self.replayer.copy(twin.engine, records))
        twin._writer.detokenizer = self._writer.detokenizer.copy()
        return twin

    def resume(self, other: "Stream") -> None:
        """Take into this empty stream the steps of `other` that this policy would not change.

        They end at the last copy of the other's cache before the policies part.
        """
        common = steps_in_common(self.engine.policy, other.engine.policy)
        is_whole = 0 < len(other) <= common
        snapshot = other.engine.snapshot() if is_whole else other.replayer.latest(common)
        if snapshot and self.engine.resume(other.engine, snapshot):
            self._records.begin_as(other.trace.records, snapshot.length)
            self.replayer = other.replayer.copy(self.engine, self._records)
            self._writer.replayer = self.replayer
            self._writer.detokenizer.texts(self.engine.tokens[-_CONTEXT:].tolist())

    def __copy__(self) -> "Stream":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stream":
        return self.fork()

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
        with TENSOR_LOCK:
            return self.engine.logits.numpy(force=True).copy()

    def at(self, index: int) -> Step:
        """Return step `index` with its attention, which is recomputed if it is no longer kept.

        If that does not give what the run had, a ValueError says why.
        """
        self._require_tokens()
        step = self.trace[checks.whole("index", index, -len(self), len(self) - 1)]
        if step.has_attention:
            return step
        with TENSOR_LOCK:
            return self._records.step(step.index, self.replayer.details(step.index)[step.index])

    @checks.known_keywords
    def feed(
        self, text: str | Iterable[int], *, progress: Callable[[float], object] | None = None
    ) -> None:
        """Read a text of any length, or token ids: a list, or what a tokenizer returned.

        `progress` is called with the share that has been read. To stop, raise from it.
        """
        checks.callback("progress", progress)
        vocabulary = self.model.vocabulary
        start = len(self)
        texts = None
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

    @checks.known_keywords
    def ask(
        self,
        questions: Iterable[str | Iterable[int]],
        max_new_tokens: int,
        decoder: Decoder = Greedy(),
        *,
        samples: int = 1,
        stop: str | Sequence[str] | None = None,
    ) -> list[list[Any]]:
        """Continue the stream with each question, in one batch. The stream stays as it is.

        Return for each question a list of `samples` replies: texts, or token ids if the model has
        no tokenizer. A reply ends before the end-of-text token, or before a `stop` string.
        Under a decoder's seed, sample k is what a fork writes with that seed plus k.
        """
        count = checks.whole("max_new_tokens", max_new_tokens, 0)
        require_decoder(decoder, self.policy, self.engine)
        numbers = range(checks.whole("samples", samples, 1, _MOST_SAMPLES))
        decoders = [decoder.for_sample(number) for number in numbers]
        tokenizer = self.model.tokenizer
        stop_strings = checks.strings("stop", stop)
        if stop_strings and not tokenizer:
            raise ValueError("stop strings need a tokenizer, but the model came with none")
        asked = self._question_ids(questions)
        if not all(asked):
            self._require_tokens()
        self.engine.require_whole_prompt()
        self.engine.check_room(max(map(len, asked), default=0) + count)

        stops = writing.Stops(count, stop_tokens(self.model.hf_model, tokenizer), stop_strings)
        written = writing.replies(self.engine, self._writer.detokenizer, asked, decoders, stops)
        return [[x.text if tokenizer else x.token_ids for x in replies] for replies in written]

    def _question_ids(self, questions: Any) -> list[list[int]]:
        if isinstance(questions, str | Mapping) or not isinstance(questions, Iterable):
            raise ValueError(f"questions must be a list, even of one, not {questions!r:.80}")
        vocabulary = self.model.vocabulary
        return [
            vocabulary.encode(question, starts_stream=not len(self))[0]
            if isinstance(question, str)
            else vocabulary.check(question, f"questions[{number}]")
            for number, question in enumerate(questions)
        ]

    def reply(self, most: int, decoder: Decoder) -> Iterator[Step]:
        """Write tokens as `generate` does, until the model would end its turn.

        That token is not read, since a chat template may close the turn with another.
        """
        return self._generate(most, decoder, stop_tokens(self.model.hf_model, self.model.tokenizer))

    def check_room(self, more: int) -> None:
        """Refuse `more` tokens if the cache or the trace could not hold them."""
        self.engine.check_room(more)
        check_room(self.trace.info, len(self) + more)

    def chunks(
        self, ids: list[int], texts: list[str] | None = None, attended: int = ENDLESS
    ) -> Iterator[Pass]:
        """Read one chunk each time the caller asks. `texts` are the tokens' own, if known.

        The attention of no more than the last `attended` tokens is wanted.
        """
        self._records.reserve(len(ids))
        start = len(self)
        if not start:
            self._pin_prompt(len(ids))
        attended = attended if self._budget else 0
        chunks = self.engine.read(ids, attended, len(ids), self._writer)
        while ids and (tried := self._advance(chunks, texts=texts, start=start)) is not None:
            yield tried
            del tried

    def _pin_prompt(self, length: int) -> None:
        policy = with_prompt(self.policy, length)
        if policy is self.policy:
            return
        self.engine.pin_prompt(length)
        info = self._records.info
        facts = facts_of(policy, not info.learned_positions, self.model)
        notes = [*self.engine.notes, *self.model.notes]
        self._records.info = replace(info, policy_facts=facts, notes=notes)

    def _lasting(self, count: int) -> int:
        """Return at most how many of the next `count` steps will still have their attention."""
        info = self.trace.info
        tables = self.engine.cache.tables
        growing = [each for each in tables if not each.retention.expires and each.scores is None]
        if count == 1 or not growing:
            return count  # how many keys they will see is not known
        keys_newest_first = max(table.held.max() for table in growing) + np.arange(count, 0, -1)
        total_bytes = keys_newest_first.cumsum() * 4 * info.layers * info.heads
        return 1 + int(np.searchsorted(total_bytes, self._budget, "right"))

    def _generate(self, count: int, decoder: Decoder, stops: Container[int] = ()) -> Iterator[Step]:
        tokens = writing.generate(self.engine, count, decoder, stops, self._writer)
        while self._advance(tokens, decoder=decoder) is not None:
            yield self.last

    def _advance(self, work: Iterator[T], **given: Any) -> T | None:
        """Let the engine take its next turn. `given` tells the writer where the tokens are from."""
        self._writer.begin(**given)
        return next(work, None)

    def _require_tokens(self) -> None:
        if not len(self):
            raise ValueError("the stream is empty: feed it a prompt first")
