"""One setup being computed, a little at a time, so that the worker can turn to newer wishes."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from explorer.app.state.baselines import Baseline, Baselines
from explorer.app.state.conversation import Conversation
from explorer.app.state.hidden_states import HiddenStates
from explorer.app.state.playback import MOST_KEYS, Losses, Playback
from explorer.app.state.row_tokens import tokens_of_row
from explorer.app.state.run_tokens import CHUNK, RunTokens
from explorer.app.state.setup import SHORTER_PROMPT, Setup, is_own
from explorer.core import limits
from explorer.core.cache import memory
from explorer.core.checked_model import Model
from explorer.core.model.guards import TENSOR_LOCK
from explorer.core.stream import Stream
from explorer.decoders import Lookahead
from explorer.decoders.base import require_decoder
from explorer.policies import Pinned
from explorer.policies.base import ENDLESS, Policy
from explorer.policies.changes import steps_in_common
from explorer.record.info import Speaker
from explorer.record.step import Step
from explorer.words import size_text

_LONGEST_REPLY = 160
_PAST_EVICTION = 136  # the page opens this far past the first eviction


class Run(Playback):
    live = True

    def __init__(
        self, model: Model, setup: Setup, memory_mb: float, tokens: RunTokens | None = None
    ) -> None:
        """`tokens` saves tokenizing a document again."""
        self.model, self.setup, self._memory_mb = model, setup, memory_mb
        self._chat = chat = Conversation(model, setup.system) if setup.mode == "Chat" else None
        pins = chat.system_tokens if chat and setup.pins_system else None
        self.policy = Pinned(setup.policy, pins) if pins else setup.policy
        self.stream = Stream(model, self.policy, memory_mb=memory_mb)
        if setup.mode != "Read":
            require_decoder(setup.decoder, self.policy, self.stream.engine)
        super().__init__(self.stream.trace, memory_mb * 1e6 / 4)
        self.self_check, self.records.on_drop = model.self_check, self.nearby.keep_row
        self.stream.replayer.keeps_recent = not chat

        self.tokens = tokens or RunTokens()
        if setup.mode == "Generate":
            self.tokens.add(model, setup.prompt, starts_stream=True)
        elif setup.mode == "Read" and tokens is None:
            self.tokens = tokens_of_row(model, setup.text)
        self.records.turns += self.tokens.turns
        self.first_feed = 0  # its length, if that matters to the policy
        self._take_given_tokens()
        self._writer: Iterator[Step] | None = None
        self._baselines = Baselines(model, self.policy, self.tokens)
        self._hidden = HiddenStates(model, self.policy)

    @property
    def length(self) -> int:
        return min(len(self.tokens.ids), self._end)

    @property
    def finished(self) -> bool:
        if len(self.trace) < self.length:
            return False
        waits = self.setup.mode == "Read"
        if chat := self._chat:
            waits = not chat.is_replying and chat.said == len(self.setup.messages)
        return waits or len(self.trace) >= self._end

    @property
    def opening(self) -> int | None:
        """Where to stand when this is first shown; None until a chat reaches its last message."""
        if self.setup.mode == "Read":
            start = self.first_feed or self.policy.budget or self.policy.size or 0
            replies = (index for index, who in self.tokens.turns if who == Speaker.MODEL)
            start = max(start, next(replies, 0))  # a chat's tools may fill many pages
            return min(self.length, max(200, start + _PAST_EVICTION)) - 1
        waiting = self._chat and self._chat.said < len(self.setup.messages)
        return None if waiting else max(self.given - 1, 0)

    @property
    def nbytes(self) -> int:
        cached = self.trace[-1].cache_bytes if len(self.trace) else 0
        spare = self.nearby.nbytes + self.stream.replayer.snapshot_bytes
        return self.records.nbytes + cached + spare

    @property
    def steps_kept(self) -> int:
        """About how many steps' attention fits in the memory budget."""
        newest = self.records.details.get(len(self.trace) - 1)
        if newest is None:
            return 0
        keys = max(self.policy.budget or len(self.trace) + CHUNK, newest.origins.shape[-1] - 1)
        return int(self._memory_mb * 1e6 / (newest.nbytes / newest.origins.shape[-1] * (keys + 1)))

    def resume_from(self, others: Iterable["Run"]) -> None:
        """Take over what came before a change, from the run that has most of that."""

        def common(run: Run) -> int:
            return min(len(run.trace), steps_in_common(run.stream.engine.policy, policy))

        policy = self.stream.engine.policy
        alike = (run for run in others if run.setup.differs_only_in_changes(self.setup))
        if self._chat is None and (donor := max(alike, key=common, default=None)):
            self.stream.resume(donor.stream)
            written = slice(len(self.tokens.ids), len(self.trace))
            self.tokens.texts += donor.tokens.texts[written]
            self.tokens.ids += donor.tokens.ids[written]
            if 0 < self.first_feed <= len(self.trace):
                self._note_an_idle_cut()

    def advance(self, until: int, checkpoint: Callable[[], None]) -> None:
        """Read a chunk or write a token, towards step `until`. `checkpoint` may abandon a chunk."""
        done, chat, prompt = len(self.trace), self._chat, self.first_feed
        if done < self.length:
            self.tokens.read_on(self.stream, self._end_of_feed(until), checkpoint)
            if done < prompt == len(self.trace):
                self._note_an_idle_cut()
        elif chat and not chat.is_replying:
            self.records.turns += chat.add(self.setup.messages[chat.said], self.tokens)
            self._take_given_tokens()
        else:
            self._write()

    def recover(self, index: int, checkpoint: Callable[[], None]) -> None:
        try:
            with TENSOR_LOCK:
                self.nearby.keep(self.stream.replayer.details(index, checkpoint))
        except ValueError as error:
            self.unrepeatable = f"{str(error)[0].upper()}{str(error)[1:].rstrip('.')}."

    def begin_baselines(self) -> None:
        self._baselines.begin()
        if isinstance(self.setup.decoder, Lookahead) and self.setup.mode == "Generate":
            self.greedy = self._baselines.time_greedy(self.given)

    def lagging_baseline(self, until: int, slack: int) -> Baseline | None:
        """One that is more than `slack` steps short of `until`."""
        self.begin_baselines()
        return self._baselines.lagging(min(until, len(self.trace) - 1) - slack)

    def baselines(self) -> Losses:
        readers = self._baselines.readers.items()
        return {name: (each or self).trace.records.numbers["loss"] for name, each in readers}

    def baselines_to_come(self) -> list[str]:
        return [name for name, x in self._baselines.readers.items() if x and len(x.trace) < x.end]

    def window_bytes(self) -> np.ndarray | None:
        if "window" not in (readers := self._baselines.readers):
            return None
        return (readers["window"] or self).trace.records.numbers["cache_bytes"]

    def measure_copying(self) -> None:
        self.copying = self.model.copying_by_head

    def hidden_sizes(self, index: int, origins: np.ndarray) -> np.ndarray | None:
        return self._hidden.sizes(index, origins)

    def measure_hidden_sizes(self, index: int, checkpoint: Callable[[], None]) -> None:
        """For one more chunk of the tokens up to `index`."""
        fitted = self.stream.engine.fitted
        last = self._hidden.measure(self.tokens.ids, self.first_feed, index, fitted, checkpoint)
        if is_own(self.policy) and not self._hidden.confirm(self.records.numbers[last]):
            self.unrepeatable = (
                f"{self.policy.label} kept other tokens when the text was read again, so it "
                "depends on more than it is shown. Nothing of this run can be recomputed."
            )

    def _end_of_feed(self, until: int) -> int:
        done = len(self.trace)
        if done < self.first_feed:
            return self.first_feed
        if self.facts.format:
            # Rounding magnifies the last bits, which depend on where passes end. So that must not
            # depend on where the playhead has been.
            return min(self.length, done - done % CHUNK + CHUNK)
        return min(self.length, done + CHUNK, max(until, done) + 1)

    def _write(self) -> None:
        writer, decoder = self._writer, self.setup.decoder
        if writer is None and self._chat:
            writer = self.stream.reply(self.given + _LONGEST_REPLY - len(self.trace), decoder)
        writer = writer or self.stream.generate(ENDLESS, decoder)
        self._writer = None  # one that has raised is of no more use
        if step := next(writer, None):
            self._writer = writer
            self.tokens.texts.append(step.text)
            self.tokens.ids.append(step.token_id)
        elif self._chat:
            self.records.turns += self._chat.end_reply(self.tokens)

    def _note_an_idle_cut(self) -> None:
        """Say so if the policy's one eviction, after the prompt, bears on no prediction."""
        label, prompt, selection = self.policy.label, self.first_feed, self.records.selection
        if not self.policy.rules.cuts_prompt:
            return
        if selection is None or selection.kept.all():
            self.notes += [
                f"The prompt's {prompt:,} tokens fit in {label}, so nothing is evicted, as under "
                "Dense. Lower the capacity, or make the prompt longer."
            ]
        elif self.setup.mode == "Read" and prompt + 1 >= self.length:
            self.notes += [
                f"{label} evicts after the prompt, and that takes up the whole text. So nothing "
                "was evicted before any prediction. Make the prompt shorter."
            ]

    def _take_given_tokens(self) -> None:
        """Refuse a run that cannot fit, and find where one that can will have to stop."""
        engine, reads = self.stream.engine, self.setup.mode == "Read"
        self.given = len(self.tokens.ids)  # where the newest prompt or message ends
        if not len(engine):  # some models choose their rotary frequencies by the first feed
            prompt = min(self.setup.prompt_tokens, self.given) if reads else self.given
            self.first_feed = prompt * self.policy.rules.needs_prompt
            engine.pin_prompt(prompt)
            engine.expect(self.first_feed if reads else self.given)
        policy = engine.policy
        longest = limits.longest_stream(engine.spec)
        memory.check_memory(engine.cache, min(self.given, longest))
        if (keys := min(self.given, longest, _most_in_a_head(policy))) > MOST_KEYS:
            raise ValueError(
                f"{self.policy.label} would hold {keys:,} tokens, up to "
                f"{size_text(keys * engine.cache.token_bytes)}, and the page takes at most "
                f"{MOST_KEYS:,}. Choose a policy with a smaller cache, or a shorter text"
            )
        self._end = ENDLESS if policy.budget else MOST_KEYS
        if longest < self._end:
            self._end, reason = longest, limits.overreach(engine.spec, longest + 1)
            self.notes = [f"The run stops after {longest:,} tokens. With one more, {reason}."]
        self.first_feed = min(self.first_feed, self._end)
        if not len(engine) and (refusal := self._prompt_refusal(self.first_feed)):
            raise ValueError(refusal.replace(SHORTER_PROMPT, self._how_to_shorten_the_prompt()))

    def _prompt_refusal(self, length: int) -> str:
        """Return why the policy could not cut a prompt of so many tokens, or "" if it could."""
        try:
            self.stream.engine.tokens_before_cut(self.tokens.ids[:length])
        except ValueError as error:
            return str(error)
        return ""

    def _how_to_shorten_the_prompt(self) -> str:
        lengths = range(1, self.first_feed)
        most = bisect_left(lengths, True, key=lambda length: bool(self._prompt_refusal(length)))
        if self.setup.mode == "Read":
            return f"choose a “Prompt” of at most {most:,}"
        what = "system prompt and first message" if self._chat else "“Prompt”"
        return f"use a {what} of at most {most:,} tokens"


def _most_in_a_head(policy: Policy) -> int:
    """A `PerHead`'s budget is only the mean of its heads'."""
    if not policy.budget:
        return ENDLESS
    pinned = policy.budget - (policy.unwrapped.budget or 0)
    return pinned + max(part.budget or 0 for part in policy.parts)
