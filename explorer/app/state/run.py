"""One setup being computed, a little at a time, so that the worker can turn to newer wishes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from explorer.app.state.playback import MOST_KEYS, Playback
from explorer.app.state.setup import Setup
from explorer.checks import size_text
from explorer.core.decoders import Greedy, Lookahead
from explorer.core.decoders.base import require_decoder
from explorer.core.policies import Dense, Policy, Window
from explorer.core.runtime import limits
from explorer.core.runtime.model import Model
from explorer.core.runtime.stream import Stream
from explorer.core.text import chat
from explorer.record.step import Step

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
        super().__init__(self._stream.trace)
        self.status, self.self_check = "self-check passed", model.self_check

        self.tokens = tokens or RunTokens()
        if tokens is None and setup.mode != "Chat":
            text = setup.document.text if setup.mode == "Read" else setup.prompt
            self.tokens.add(model, text, starts_stream=True)
        self._end = self._last_reachable()
        self._given = len(self.tokens.ids)  # where the newest prompt or message ends
        self._turns = 0
        self._ending: str | None = ""  # how the last reply ended; None while it goes on
        self._writer: Iterator[Step] | None = None
        self._greedy: Run | None = None

    @property
    def length(self) -> int:
        return min(len(self.tokens.ids), self._end)

    @property
    def finished(self) -> bool:
        if len(self.trace) < self.length:
            return False
        silent = self._ending is not None and self._turns == len(self.setup.messages)
        waits = {"Read": True, "Generate": False, "Chat": silent}
        return waits[self.setup.mode] or len(self.trace) >= self._end

    @property
    def opening(self) -> int | None:
        """Where to stand when this is first shown; None until a chat reaches its last message."""
        if self.setup.mode == "Read":
            start = self._prompt_length() or self.policy.size or 0
            return min(self.length, max(200, start + _PAST_EVICTION)) - 1
        waiting = self.setup.mode == "Chat" and self._turns < len(self.setup.messages)
        return None if waiting else max(self._given - 1, 0)

    @property
    def nbytes(self) -> int:
        cached = self.trace[-1].cache_bytes if len(self.trace) else 0
        return self.records.nbytes + cached + self._stream.replayer.snapshot_bytes

    @property
    def steps_kept(self) -> int:
        """About how many steps' attention fits in the memory budget."""
        newest = self.records.details.get(len(self.trace) - 1)
        if newest is None:
            return 0
        keys = max(self.policy.budget or len(self.trace) + _CHUNK, newest.origins.shape[-1] - 1)
        return int(self._memory_mb * 1e6 / (newest.nbytes / newest.origins.shape[-1] * (keys + 1)))

    def advance(self, until: int, checkpoint: Callable[[], None]) -> None:
        """Read a chunk or write a token, towards step `until`. `checkpoint` may abandon a chunk."""
        if len(self.trace) < self.length:
            self._read(until, checkpoint)
        elif self.setup.mode == "Chat" and self._ending is not None:
            self._add_message(self._ending)
        else:
            self._write()

    def lagging_baseline(self, until: int, slack: int) -> "Run | None":
        """A run to compare with that is more than `slack` steps short of `until`."""
        wanted = self._baselines()
        self.baselines = {name: run.trace for name, run in wanted.items()}
        until = min(until, len(self.trace) - 1)
        behind = (
            run
            for run in wanted.values()
            if not run.finished and len(run.trace) + slack <= until and run is not self
        )
        return min(behind, key=lambda run: len(run.trace), default=None)

    def stop_at(self, end: int) -> None:
        self._end = min(self._end, end)

    def _read(self, until: int, checkpoint: Callable[[], None]) -> None:
        done, prompt = len(self.trace), self._prompt_length()
        end = prompt if done < prompt else min(self.length, done + _CHUNK, max(until, done) + 1)
        chunks = self._stream.chunks(self.tokens.ids[done:end], self.tokens.texts[done:end])
        self._stream.engine.checkpoint = checkpoint
        try:
            next(chunks)
        finally:
            self._stream.engine.checkpoint = None

    def _write(self) -> None:
        writer = self._writer or self._stream.generate(limits.ENDLESS, self.setup.decoder)
        self._writer = None  # one that has raised is of no more use
        step, self._writer = next(writer), writer
        self.tokens.texts.append(step.text)
        self.tokens.ids.append(step.token_id)
        if self.setup.mode == "Chat":
            if step.token_id in chat.stop_tokens(self.model.hf_model, self.model.tokenizer):
                self._ending = step.label
            elif len(self.trace) - self._given >= _LONGEST_REPLY:
                self._ending = ""

    def _add_message(self, ending: str) -> None:
        tokenizer, message = self.model.tokenizer, self.setup.messages[self._turns]
        if self._turns:
            text = chat.next_turn(tokenizer, message, ending)
        else:
            text = chat.first_turn(tokenizer, message)
        self.tokens.add(self.model, text, starts_stream=False)
        self._given, self._ending, self._writer = len(self.tokens.ids), None, None
        self._turns += 1
        self._end = self._last_reachable()

    def _prompt_length(self) -> int:
        if not self.policy.cuts_prompt or self._turns > 1:
            return 0
        given = self.setup.prompt_tokens if self.setup.mode == "Read" else self._given
        return min(given, self.length)

    def _last_reachable(self) -> int:
        """Refuse a run that cannot fit, and say where one that can will have to stop."""
        engine, anatomy, tokens = self._stream.engine, self.model.anatomy, len(self.tokens.ids)
        policy = engine.policy
        keys = min(tokens, policy.budget or tokens)
        if self._memory_mb:  # a baseline is cut short instead
            limits.check_memory(engine.cache, policy, anatomy.heads, tokens)
            if keys > MOST_KEYS:
                raise ValueError(
                    f"{self.policy.label} would hold {keys:,} tokens, up to "
                    f"{size_text(keys * engine.cache.token_bytes)}, and the page takes at most "
                    f"{MOST_KEYS:,}. Choose a policy with a smaller cache, or a shorter text"
                )
        end = limits.ENDLESS if policy.budget else MOST_KEYS
        if (longest := limits.longest_stream(anatomy, policy)) < end:
            end, reason = longest, limits.overreach(anatomy, policy, longest + 1)
            self.notes = [f"The run stops after {end:,} tokens. With one more, {reason}."]
        return end

    def _baselines(self) -> dict[str, "Run"]:
        wanted = {"dense": self._reading(Dense(), _DENSE_BASELINE)}
        size, anatomy = self.policy.size, self.model.anatomy
        if size and not limits.overreach(anatomy, Window(size), size + 1):
            wanted["window"] = self._reading(Window(size), limits.ENDLESS)
        if isinstance(self.setup.decoder, Lookahead) and self.setup.mode == "Generate":
            if self._greedy is None:
                self._greedy = Run(self.model, replace(self.setup, decoder=Greedy()), 1)
                self._greedy.stop_at(self._given + _GREEDY_BASELINE)
            wanted["greedy"] = self._greedy
        return wanted

    def _reading(self, policy: Policy, end: int) -> "Run":
        """The same tokens, read under another policy."""
        if policy.as_run(True) == self.policy.as_run(True):
            return self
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
