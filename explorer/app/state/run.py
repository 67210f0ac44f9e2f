"""One setup being computed, a little at a time, so that the worker can turn to newer wishes."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from explorer.app.state.playback import MOST_KEYS, Losses, Playback
from explorer.app.state.setup import Setup, is_own
from explorer.core import limits
from explorer.core.cache import memory
from explorer.core.checked_model import Model
from explorer.core.hidden_sizes import HiddenSizes
from explorer.core.model.guards import TENSOR_LOCK
from explorer.core.stream import Stream
from explorer.decoders import Greedy, Lookahead
from explorer.decoders.base import require_decoder
from explorer.policies import Dense, Policy, Window
from explorer.policies.base import ENDLESS
from explorer.record.info import Speaker
from explorer.record.step import Step
from explorer.text import chat
from explorer.words import size_text

_DENSE_BASELINE = 4096
_GREEDY_BASELINE = 64  # generated tokens on which Lookahead is timed against greedy
_LONGEST_REPLY = 160
_CHUNK = 128
_PAST_EVICTION = 136  # the page opens this far past the first eviction


@dataclass(eq=False)
class RunTokens:
    """The tokens of a run: given ones, followed by generated ones as they come."""

    ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    baselines: dict[Policy, "Run"] = field(default_factory=dict)  # that read these tokens

    def add(self, model: Model, text: str, starts_stream: bool) -> "RunTokens":
        ids, texts = model.vocabulary.encode(text, starts_stream)
        self.texts += texts
        self.ids += ids
        return self


class Run(Playback):
    live = True

    def __init__(
        self, model: Model, setup: Setup, memory_mb: float, tokens: RunTokens | None = None
    ) -> None:
        """`tokens` saves tokenizing a document again."""
        if setup.mode == "Chat" and not chat.has_template(model.tokenizer):
            raise ValueError(
                f"{model.name} has no chat template. Choose an instruction-tuned model, "
                "such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        self.model, self.setup, self._memory_mb = model, setup, memory_mb
        self.policy = setup.policy
        self._stream = Stream(model, setup.policy, memory_mb=memory_mb)
        if setup.mode != "Read":
            require_decoder(setup.decoder, setup.policy, self._stream.engine)
        super().__init__(self._stream.trace, memory_mb * 1e6 / 4)
        self.self_check = model.self_check
        if memory_mb:  # a baseline is never drawn
            self.records.on_drop = self.reserve.keep_row

        self.tokens = tokens or RunTokens()
        if tokens is None and setup.mode != "Chat":
            text = setup.document.text if setup.mode == "Read" else setup.prompt
            self.tokens.add(model, text, starts_stream=True)
        self._expected = 0
        self.end = self._last_reachable()
        self._given = len(self.tokens.ids)  # where the newest prompt or message ends
        self._first_feed = self._prompt_length(self._given)
        self._messages = 0  # that have been added
        self._replying = False
        self._writer: Iterator[Step] | None = None
        self._greedy: Run | None = None
        self._compared: dict[str, Run | None] = {}  # None where this run is its own baseline
        self._hidden: tuple[int, HiddenSizes] | None = None  # with the token at which they start

    @property
    def length(self) -> int:
        return min(len(self.tokens.ids), self.end)

    @property
    def finished(self) -> bool:
        if len(self.trace) < self.length:
            return False
        silent = not self._replying and self._messages == len(self.setup.messages)
        waits = {"Read": True, "Generate": False, "Chat": silent}
        return waits[self.setup.mode] or len(self.trace) >= self.end

    @property
    def opening(self) -> int | None:
        """Where to stand when this is first shown; None until a chat reaches its last message."""
        if self.setup.mode == "Read":
            start = self._first_feed or self.policy.budget or self.policy.size or 0
            return min(self.length, max(200, start + _PAST_EVICTION)) - 1
        waiting = self.setup.mode == "Chat" and self._messages < len(self.setup.messages)
        return None if waiting else max(self._given - 1, 0)

    @property
    def nbytes(self) -> int:
        cached = self.trace[-1].cache_bytes if len(self.trace) else 0
        spare = self.reserve.nbytes + self._stream.replayer.snapshot_bytes
        return self.records.nbytes + cached + spare

    @property
    def steps_kept(self) -> int:
        """About how many steps' attention fits in the memory budget."""
        newest = self.records.details.get(len(self.trace) - 1)
        if newest is None:
            return 0
        keys = max(self.policy.budget or len(self.trace) + _CHUNK, newest.origins.shape[-1] - 1)
        return int(self._memory_mb * 1e6 / (newest.nbytes / newest.origins.shape[-1] * (keys + 1)))

    def baselines(self) -> Losses:
        runs = self._compared.items()
        return {name: (run or self).records.numbers["loss"] for name, run in runs}

    def baselines_to_come(self) -> list[str]:
        return [name for name, run in self._compared.items() if run and len(run.trace) < run.end]

    def window_bytes(self) -> np.ndarray | None:
        if "window" not in self._compared:
            return None
        return (self._compared["window"] or self).records.numbers["cache_bytes"]

    def hidden_sizes(self, index: int, origins: np.ndarray) -> np.ndarray | None:
        start, sizes = self._hidden or (0, None)
        if sizes is None or start != self._first_read(index) or start + len(sizes.norms) <= index:
            return None
        return sizes.norms[origins - start]

    def measure_copying(self) -> None:
        self.copying = self.model.copying_by_head

    def measure_hidden_sizes(self, index: int, checkpoint: Callable[[], None]) -> None:
        """For one more chunk of the tokens up to `index`."""
        start = self._first_read(index)
        if self._hidden is None or self._hidden[0] != start:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # as the run's
                self._hidden = start, HiddenSizes(self.model, self.policy, self._expected)
        done = start + len(self._hidden[1].norms)
        end = self._first_feed if done < self._first_feed else min(done + _CHUNK, index + 1)
        sizes = self._hidden[1]
        sizes.read(self.tokens.ids[done:end], checkpoint)
        recorded = self.records.numbers[end - 1]
        if is_own(self.policy) and not sizes.predicts(recorded):
            self._hidden = None
            self.unrepeatable = (
                f"{self.policy.label} kept other tokens when the text was read again, so it "
                "depends on more than it is shown. Nothing of this run can be recomputed."
            )

    def recover(self, index: int, checkpoint: Callable[[], None]) -> None:
        try:
            with TENSOR_LOCK:
                self.reserve.keep(self._stream.replayer.details(index, checkpoint))
        except ValueError as error:
            self.unrepeatable = f"{str(error)[0].upper()}{str(error)[1:].rstrip('.')}."

    def advance(self, until: int, checkpoint: Callable[[], None]) -> None:
        """Read a chunk or write a token, towards step `until`. `checkpoint` may abandon a chunk."""
        if len(self.trace) < self.length:
            self._read(until, checkpoint)
        elif self.setup.mode == "Chat" and not self._replying:
            self._add_message()
        else:
            self._write()

    def lagging_baseline(self, until: int, slack: int) -> "Run | None":
        """A run to compare with that is more than `slack` steps short of `until`."""
        self.begin_baselines()
        until = min(until, len(self.trace) - 1)
        others = filter(None, [*self._compared.values(), self._greedy])
        behind = (run for run in others if not run.finished and len(run.trace) + slack <= until)
        return min(behind, key=lambda run: len(run.trace), default=None)

    def stop_at(self, end: int) -> None:
        self.end = min(self.end, end)

    def _read(self, until: int, checkpoint: Callable[[], None]) -> None:
        done, prompt = len(self.trace), self._first_feed
        end = prompt if done < prompt else min(self.length, done + _CHUNK, max(until, done) + 1)
        chunks = self._stream.chunks(self.tokens.ids[done:end], self.tokens.texts[done:end])
        self._stream.engine.checkpoint = checkpoint
        try:
            next(chunks)
        finally:
            self._stream.engine.checkpoint = None
        if done < prompt == len(self.trace):
            self._note_an_idle_cut(prompt)

    def _note_an_idle_cut(self, prompt: int) -> None:
        """Say so if the policy's one eviction, after the prompt, bears on no prediction."""
        label = self.policy.label
        if self.records.selection is None:
            note = (
                f"The prompt's {prompt:,} tokens fit in {label}, so nothing is evicted, as under "
                "Dense. Lower the capacity, or make the prompt longer."
            )
        elif self.setup.mode == "Read" and prompt + 1 >= self.length:
            note = (
                f"{label} evicts after the prompt, and that takes up the whole text. So nothing "
                "was evicted before any prediction. Make the prompt shorter."
            )
        else:
            return
        self.notes = [*self.notes, note]

    def _write(self) -> None:
        writer = self._writer or self._begin_writing()
        self._writer = None  # one that has raised is of no more use
        if (step := next(writer, None)) is None:
            self._replying = False
            self.records.turns.append((len(self.trace), Speaker.TEMPLATE))
            self.tokens.add(self.model, chat.closing(self.model.tokenizer), starts_stream=False)
            return
        self._writer = writer
        self.tokens.texts.append(step.text)
        self.tokens.ids.append(step.token_id)

    def _begin_writing(self) -> Iterator[Step]:
        if self.setup.mode == "Chat":
            left = self._given + _LONGEST_REPLY - len(self.trace)
            return self._stream.reply(left, self.setup.decoder)
        return self._stream.generate(ENDLESS, self.setup.decoder)

    def _add_message(self) -> None:
        first, message = not self._messages, self.setup.messages[self._messages]
        turn = chat.turn(self.model.tokenizer, message, first)
        start = len(self.tokens.ids)
        self.tokens.add(self.model, turn.text, starts_stream=False)
        ends = np.cumsum([len(text) for text in self.tokens.texts[start:]])
        begin = ends.searchsorted(turn.start) + (turn.start in ends)
        self.records.turns += [
            (start, Speaker.TEMPLATE),
            (start + int(begin), Speaker.USER),
            (start + int(ends.searchsorted(turn.end)) + 1, Speaker.TEMPLATE),
            (len(self.tokens.ids), Speaker.MODEL),
        ]
        self._messages += 1
        self._given, self._replying = len(self.tokens.ids), True
        self.end = self._last_reachable()
        if first:
            self._first_feed = self._prompt_length(self._given)

    def _first_read(self, index: int) -> int:
        """The token from which the model has read, at step `index`."""
        return max(0, index - (self.policy.rules.rereads or index))

    def _prompt_length(self, given: int) -> int:
        asked = self.setup.prompt_tokens if self.setup.mode == "Read" else given
        return min(asked, self.length) if self.policy.rules.cuts_prompt else 0

    def _last_reachable(self) -> int:
        """Refuse a run that cannot fit, and say where one that can will have to stop."""
        engine, tokens = self._stream.engine, len(self.tokens.ids)
        if not len(engine):  # some models choose their rotary frequencies by the first feed
            cut = min(self.setup.prompt_tokens, tokens) if self.policy.rules.cuts_prompt else 0
            self._expected = cut if self.setup.mode == "Read" else tokens
            engine.expect(self._expected)
        anatomy, policy = engine.anatomy, engine.policy
        keys = min(tokens, policy.budget or tokens)
        if self._memory_mb:  # a baseline is cut short instead
            memory.check_memory(engine.cache, policy, tokens)
            if keys > MOST_KEYS:
                raise ValueError(
                    f"{self.policy.label} would hold {keys:,} tokens, up to "
                    f"{size_text(keys * engine.cache.token_bytes)}, and the page takes at most "
                    f"{MOST_KEYS:,}. Choose a policy with a smaller cache, or a shorter text"
                )
        end = ENDLESS if policy.budget else MOST_KEYS
        if (longest := limits.longest_stream(anatomy, policy)) < end:
            end, reason = longest, limits.overreach(anatomy, policy, longest + 1)
            self.notes = [f"The run stops after {end:,} tokens. With one more, {reason}."]
        return end

    def begin_baselines(self) -> None:
        wanted = {"dense": self._reading(Dense(), _DENSE_BASELINE)}
        size, anatomy = self.policy.size, self.model.anatomy
        if size and not limits.overreach(anatomy, Window(size), size + 1):
            wanted["window"] = self._reading(Window(size), ENDLESS)
        self._compared = wanted
        guesses = isinstance(self.setup.decoder, Lookahead) and self.setup.mode == "Generate"
        if guesses and self._greedy is None:
            self._greedy = Run(self.model, replace(self.setup, decoder=Greedy()), 1)
            self._greedy.stop_at(self._given + _GREEDY_BASELINE)
            self.greedy = self._greedy.trace

    def _reading(self, policy: Policy, end: int) -> "Run | None":
        """The same tokens, read under another policy; None if it is this one."""
        if policy.as_run(True) == self.policy.as_run(True):
            return None
        known = self.tokens.baselines
        if (run := known.pop(policy, None)) is None:
            # The same lists in another RunTokens: a cycle would keep the model in memory.
            tokens = RunTokens(self.tokens.ids, self.tokens.texts)
            run = Run(self.model, replace(self.setup, mode="Read", policy=policy), 0, tokens)
            run.stop_at(end)
        known[policy] = run  # the most recently used come last
        if len(known) > 5:
            del known[next(iter(known))]
        return run
