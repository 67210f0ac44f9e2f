"""The page's state and the commands that change it: plain Python, with no widget and no torch.

Commands are given inside `changing`, and return at once. The worker (worker.py) then catches up.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from explorer.app.state.catalogue import KNOCKOUT_MAP
from explorer.app.state.choices import PolicyChoices
from explorer.app.state.head_step import Head
from explorer.app.state.page_state import LIVE, PageState
from explorer.app.state.playback import Playback, RunsOnShow
from explorer.app.state.playhead import Playhead
from explorer.app.state.request import Finding
from explorer.app.state.setup import MODELS, SAMPLING, Document, Fingerprint, Setup
from explorer.app.state.studies import Studies
from explorer.decoders import Greedy
from explorer.policies import Policy, Sink
from explorer.policies.quantized import stored_in
from explorer.policies.wrapper import wrapped
from explorer.record.trace import Trace


@dataclass(frozen=True)
class Activity:
    text: str
    share: float | None = None


class Session:
    def __init__(self, setup: Setup) -> None:
        self.lock = threading.RLock()
        self.listeners: list[Callable[[], None]] = []
        self.version = object()  # another after every change
        self.choices = PolicyChoices(setup.policy)
        self.playhead, self.page_state = Playhead(), PageState()
        self.studies = Studies(self.choices, self.page_state)
        self.setup = replace(
            setup, document=self.page_state.file(setup.document)
        )  # what is asked for
        self.shown: RunsOnShow | None = None
        self.replaying = False
        self.wanted = False  # by a view or by `wait`; until then nothing is computed
        self.activity: Activity | None = Activity(f"Loading {setup.model}")
        self.error = ""  # until the next change of a setting
        self.dropped: list[str] = []  # refused files, and what a reload dropped; until dismissed
        self.failure = ""  # the last error of the worker's, until `wait` has raised it
        self._undone: set[str] = set()  # the fields of the setup that it set back
        self.halted = False  # after a failure that would only repeat, until the next command
        self._size = setup.policy.size or 64

    @contextmanager
    def changing(self) -> Iterator[None]:
        try:
            with self.lock:
                yield
        finally:
            self.announce()

    def announce(self) -> None:
        self.version = object()
        for listener in self.listeners:
            listener()

    @property
    def answered(self) -> Setup | None:
        """The setup of the runs on show."""
        return self.shown.setup if self.shown else None

    @property
    def stale(self) -> bool:
        """Whether the runs on show were made with other settings than those asked for."""
        answered = self.answered
        current = answered and answered.key == self.setup.key and not self.setup.is_unchecked
        return not (self.replaying or current)

    @property
    def index(self) -> int:
        """The step on show, or -1 if there is none."""
        return min(self.playhead.goal, self.shown.computed - 1) if self.shown else -1

    @property
    def head(self) -> Head:
        return self.page_state.head_in(self.shown.info) if self.shown else Head(0, 0)

    @property
    def size(self) -> int:
        """The cache size in use, or the last that was."""
        return self.setup.policy.size or self._size

    @property
    def last_step(self) -> int | None:
        """None while the text goes on."""
        shown = self.shown
        ends = shown and (shown.finished or self.setup.mode == "Read")
        return max(shown.length - 1, 0) if shown and ends else None

    @property
    def study_hindrance(self) -> str:
        """Why no study can be started, or "" if one can."""
        if self.replaying:
            return "A saved run has no model. Leave it to run a study."
        return "" if self.answered else "A study needs the model to be loaded."

    def change(self, **fields: Any) -> None:
        self._size, before = self.size, self.setup
        self.error, self.halted = "", False
        if not fields or self._undone <= fields.keys():
            self.failure = ""
        self._ask_for(_consistent(replace(before, **fields), before))
        if self.replaying:
            self.playhead.open(playing=self.setup.mode != "Read")
        self.replaying = False

    def begin_epoch(self) -> None:
        """Distrust all that depends on the user's code or model, since their code may have run."""
        before = self.setup
        self.choices.refresh(before.policies)
        self._ask_for(replace(before, epoch=before.epoch + 1))
        if self.halted and (before.runs_user_code or before.users_model):  # it may be mended
            self.error, self.failure, self.halted = "", "", False

    def note_fingerprint(self, fingerprint: Fingerprint) -> None:
        setup = self.setup
        given = replace(setup.given, fingerprint=fingerprint, checked_in=setup.epoch)
        self._ask_for(replace(setup, given=given))

    def read(self, document: Document) -> None:
        self.change(document=self.page_state.file(document), mode="Read")
        self.page_state.pasting = False

    def dismiss(self) -> None:
        self.error, self.dropped = "", []

    def choose_cell(self, sinks: int, window: int) -> None:
        self.change(policy=Sink(sinks, window))

    def watch_candidate(self, label: str) -> None:
        """Open a policy that Choose has measured."""
        finding = self.studies.findings.get("Choose")
        if finding and (policy := finding.result.policies.get(label)):
            self._watch(finding, policy, None)

    def watch_knockout(self, layer: int, head: int | None) -> None:
        """Open a cell of the knock-out map beside the untouched run."""
        if finding := self.studies.findings.get(KNOCKOUT_MAP):
            changed = finding.result.policy(layer, head)
            self._watch(finding, changed.policy, changed)
            if self.shown and self.shown.info.model == finding.model:
                self.pick_head(self.shown.info.row_of(layer), head or 0)

    def _watch(self, finding: Finding, policy: Policy, rival: Policy | None) -> None:
        """At the end of a text that was studied."""
        document, prompt, length = finding.reading
        if document not in self.page_state.documents.values():  # one row of a file
            document = self.page_state.file(document)
            self.studies.tick("texts", document.name, False)
        self.change(
            model=finding.request.model,
            mode="Read",
            document=document,
            prompt_tokens=prompt,
            policy=policy,
            rival=rival,
            decoder=Greedy(),
        )
        self.playhead.play(False)
        self.playhead.stand_at(length - 1)
        self.page_state.tab = LIVE

    def replay(self, trace: Trace) -> None:
        saved = Playback(trace)
        self.change(policy=saved.built_in_policy or self.setup.policy, rival=None, mode="Read")
        self.studies.cancel()
        self.playhead.play(False)
        self.playhead.stand_at(len(trace) - 1)
        self.shown, self.replaying, self.activity = RunsOnShow((saved,), None), True, None

    def seek(self, index: int) -> None:
        last = self.last_step
        self.playhead.goal = max(0, index if last is None else min(index, last))
        self.halted = False

    def step(self, by: int) -> None:
        self.play(False)
        self.seek(self.playhead.goal + by)

    def play(self, playing: bool) -> None:
        self.halted = False
        self.playhead.play(playing)
        settled = not self.stale and not self.playhead.opening
        if playing and settled and self.index == self.last_step:
            self.playhead.goal = 0

    def tick(self) -> float | None:
        """See `Playhead.tick`."""
        playhead, wait = self.playhead, None
        with self.lock:
            before = playhead.goal, playhead.playing
            if playhead.playing and self.shown and not self.stale and not playhead.opening:
                wait = playhead.tick(self.shown, self.head)
            if before != (playhead.goal, playhead.playing):
                self.announce()
        return wait

    def pick_head(self, layer: int, head: int) -> None:
        info = self.shown and self.shown.info
        if info and 0 <= layer < info.layers and 0 <= head < info.heads:
            self.page_state.pick(Head(layer, head), info)

    def start_study(self) -> None:
        self.play(False)
        self.studies.start(self.setup, self.size)
        self.error = ""

    def show(self, shown: RunsOnShow, index: int) -> None:
        self.shown = shown
        self.playhead.stand_at(min(index, shown.computed - 1))
        self.page_state.pick(self.head, shown.info)
        if self.setup.model not in (self.setup.given.name, *self.page_state.models):
            self.page_state.models.append(self.setup.model)
            self.page_state.naming_model = False

    def fail(self, message: str) -> None:
        """Go back to the run on show. If its own code has changed or failed, it stays, faded."""
        asked, answered = self.setup, self.answered
        self._undone, self.halted = set(), True
        back = answered and replace(answered, epoch=asked.epoch)
        if answered and back and back.key == answered.key:
            if back.given.loaded is asked.given.loaded and back.given.name == asked.given.name:
                back = replace(back, given=asked.given)  # a new fingerprint is not a setting
            self._undone = {x for x, value in vars(asked).items() if value != getattr(back, x)}
            if self._undone:
                self.setup, self.halted = back, not self.stale
        if answered:
            if unsent := asked.messages[len(answered.messages) :]:
                self.page_state.unsent = " ".join(unsent)
                self.setup = replace(self.setup, messages=answered.messages)
            self.playhead.stand_at(self.index)
        self.playhead.play(False)
        self.studies.cancel()
        self.activity, self.error, self.failure = None, message, message

    def rest(self) -> None:
        """Stop all work, and let go of the runs. The settings stay."""
        self.wanted = False
        self.playhead.play(False)
        self.studies.cancel()
        if not self.replaying:
            self.shown = None

    def _ask_for(self, setup: Setup) -> None:
        before, newest = self.setup, self.choices.as_defined
        with suppress(ValueError):  # the worker reports it, and runs no replaced definition
            setup = replace(setup, policy=newest(setup.policy))
        with suppress(ValueError):
            setup = replace(setup, rival=setup.rival and newest(setup.rival))
        self.setup = setup
        rewritten = setup.mode == "Chat" and setup.key != before.key  # and so of another length
        if setup.source != before.source or rewritten:
            self.playhead.open(playing=setup.mode != "Read")


def _consistent(setup: Setup, before: Setup) -> Setup:
    """With what follows from a change: a control that is hidden must not stand in the way."""
    if setup.rival is before.rival:  # a changed or an unrounded twin follows the policy's sliders
        if before.changes:
            setup = replace(setup, rival=wrapped(setup.policy, before.changes))
        elif before.rival == stored_in(before.policy, None) != before.policy:
            setup = replace(setup, rival=stored_in(setup.policy, None))
    if setup.mode == "Chat" != before.mode:
        instruct = f"{setup.model}-Instruct"
        setup = replace(setup, rival=None, model=instruct if instruct in MODELS else setup.model)
    if setup.mode != before.mode and setup.decoder in (Greedy(), SAMPLING):
        setup = replace(setup, decoder=SAMPLING if setup.mode == "Generate" else Greedy())
    if setup.mode == "Read":
        try:
            for policy in setup.policies:
                setup.decoder.check(policy)
        except ValueError:
            return replace(setup, decoder=Greedy())
        if setup.model != before.model:
            return replace(setup, decoder=Greedy())
    return setup
