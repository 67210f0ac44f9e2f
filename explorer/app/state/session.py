"""The page's state and the commands that change it: plain Python, with no widget and no torch.

Commands are given inside `changing`, and return at once. The worker (worker.py) then catches up.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from explorer.app.state.catalogue import KNOCKOUT_MAP
from explorer.app.state.choices import PolicyChoices
from explorer.app.state.consequences import with_consequences
from explorer.app.state.head_step import Head
from explorer.app.state.page_state import LIVE, PageState
from explorer.app.state.playback import Playback, RunsOnShow
from explorer.app.state.playhead import Playhead
from explorer.app.state.request import Finding
from explorer.app.state.setup import Document, Fingerprint, Setup, WhatIf
from explorer.app.state.studies import Studies
from explorer.policies import Policy, Sink
from explorer.policies.per_head import maker_of
from explorer.record.trace import Trace

_MOST_PRINTED = 2000  # characters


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
        self.replaying = False  # a saved run is on show, and the setup waits behind it
        self._step_left: int | None = None  # where the playhead stood before that
        self.wanted = False  # by a view or by `wait`; until then nothing is computed
        self.activity: Activity | None = Activity(f"Loading {setup.model}")
        self.error = ""  # until the next change of a setting
        self.notice = ""  # why something was not done, or was dropped; likewise
        self.printed = ""  # the end of what the user's code has printed under these settings
        self.dropped: list[str] = []  # refused files, and what a reload dropped; until dismissed
        self.failure = ""  # the last error of the worker's, until `wait` has raised it
        self._undone: set[str] = set()  # the fields of the setup that it set back
        self.halted = False  # after a failure that would only repeat, until the next command
        self.is_hung = False  # that failure was code that did not return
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
        if self.answered:
            return ""
        if self.halted:
            return "No study can start, because the run failed. Try another policy, text or model."
        return "A study can start once the model has loaded and the first run is ready."

    def change(self, **fields: Any) -> None:
        before = self.setup
        setup = with_consequences(replace(before, **fields), before)
        self._size = self.size
        self.error = self.notice = ""
        self.halted = self.is_hung = False
        if not fields or self._undone <= fields.keys():
            self.failure = ""
        if self.replaying:
            self._leave_saved_run()
        self._ask_for(setup)
        is_another_model = "model" in fields and setup.model != before.model
        if is_another_model and before.what_if.changes and not setup.what_if.changes:
            self.notice = (
                "Your changes to tokens were dropped, because they belong to the tokens and "
                f"layers of {before.model}."
            )

    def begin_epoch(self, is_asked_for: bool = False) -> None:
        """Distrust all that depends on the user's code or model, since their code may have run.

        Code that has hung is tried again only if that `is_asked_for`, or a class is new.
        """
        before = self.setup
        redefined = self.choices.refresh(before.policies)
        self._ask_for(replace(before, epoch=before.epoch + 1))
        words = set(re.findall(r"\w+", f"{self.error} {self.failure}"))
        may_be_mended = self.halted and (before.runs_user_code or before.users_model)
        if redefined & words or (may_be_mended and (is_asked_for or redefined or not self.is_hung)):
            self.error = self.failure = ""
            self.halted = self.is_hung = False

    def note_printed(self, text: str) -> None:
        self.printed = (self.printed + text)[-_MOST_PRINTED:]

    def note_fingerprint(self, fingerprint: Fingerprint) -> None:
        setup = self.setup
        given = replace(setup.given, fingerprint=fingerprint, checked_in=setup.epoch)
        self._ask_for(replace(setup, given=given))

    def read(self, document: Document) -> None:
        self.change(document=self.page_state.file(document), row=0, mode="Read")
        self.page_state.pasting = False

    def dismiss(self) -> None:
        self.error, self.dropped = "", []

    def choose_cell(self, sinks: int, window: int) -> None:
        self.change(policy=Sink(sinks, window))

    def watch_candidate(self, label: str) -> None:
        """Open a policy that Choose has measured."""
        finding = self.studies.findings.get("Choose")
        if finding and (policy := finding.result.policies.get(label)):
            self._watch_beside(finding, policy, None)

    def watch_fitted(self, finding: Finding, tokens: int) -> None:
        """Open budgets by head that have a mean of `tokens`, beside even ones of that size."""
        budgets = finding.result
        self._watch_beside(finding, budgets.policy(tokens), maker_of(budgets.even)(tokens))

    def _watch_beside(self, finding: Finding, policy: Policy, rival: Policy | None) -> None:
        self._watch(finding, policy, WhatIf())
        self.change(rival=rival)
        if self.setup.needs_prompt:
            self.change(prompt_tokens=finding.reading.prompt)

    def watch_knockout(self, layer: int, head: int | None) -> None:
        """Open a cell of the knock-out map beside the untouched run."""
        if finding := self.studies.findings.get(KNOCKOUT_MAP):
            changed = finding.result.policy(layer, head)
            what_if = WhatIf((changed,), prompt_tokens=finding.reading.prompt)
            self._watch(finding, changed.policy, what_if)
            if self.shown and self.shown.info.model == finding.model:
                self.pick_head(self.shown.info.row_of(layer), head or 0)

    def _watch(self, finding: Finding, policy: Policy, what_if: WhatIf) -> None:
        """At the end of a text that was studied."""
        document = finding.reading.document
        if document not in self.page_state.documents.values():  # a passage of a sample
            document = self.page_state.file(document)
            self.studies.tick("texts", document.name, False)
        self.change(
            model=finding.request.model,
            mode="Read",
            document=document,
            row=finding.reading.row,
            policy=policy,
            what_if=what_if,
        )
        self.playhead.play(False)
        self.playhead.stand_at(finding.reading.length - 1)
        self.page_state.tab = LIVE

    def replay(self, trace: Trace) -> None:
        """Show a saved run. No setting changes, so leaving it gives back what was there."""
        saved = Playback(trace)
        if not self.replaying:
            self._step_left = None if self.playhead.opening else self.playhead.goal
        self.playhead.play(False)
        self.playhead.stand_at(len(trace) - 1)
        self.shown = RunsOnShow((saved,), None)
        self.replaying = True
        self.activity = None
        self.error = self.notice = self.printed = self.failure = ""
        self.halted = False

    def _leave_saved_run(self) -> None:
        self.replaying = False
        self.playhead.open(playing=False)
        if self._step_left is not None:
            self.playhead.stand_at(self._step_left)

    def look_away(self) -> None:
        """Pause, since nobody is looking. A chat's reply is finished, or it would seem lost."""
        if self.playhead.playing and self.setup.mode == "Chat" and not self.replaying:
            self.playhead.open_at_end()
            self.announce()
        self.playhead.play(False)

    def seek(self, index: int) -> None:
        last = self.last_step
        self.playhead.goal = max(0, index if last is None else min(index, last))
        if self.playhead.stop_at is not None:  # the user takes over
            self.playhead.play(False)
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

    def fail(self, message: str, hung: bool = False) -> None:
        """Go back to the run on show. If its own code has changed or failed, it stays, faded."""
        asked, answered = self.setup, self.answered
        self._undone, self.halted = set(), True
        back = answered and replace(answered, epoch=asked.epoch)
        if answered and back and back.key == answered.key:
            if back.given.loaded is asked.given.loaded and back.given.name == asked.given.name:
                back = replace(back, given=asked.given)  # a new fingerprint is not a setting
            differing = {x for x, value in vars(asked).items() if value != getattr(back, x)}
            self._undone = differing - {"policies"}  # which only follows from the others
            if self._undone:
                self.setup, self.halted = back, not self.stale
        if answered:
            if unsent := asked.messages[len(answered.messages) :]:
                self.page_state.unsent = " ".join(unsent)
                self.setup = replace(self.setup, messages=answered.messages)
            self.playhead.stand_at(self.index)
        self.playhead.play(False)
        self.activity = None
        self.notice = ""
        self.error = self.failure = message
        self.is_hung = hung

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
        if setup.key != before.key:
            self.printed = ""
        rewritten = setup.mode == "Chat" and setup.key != before.key  # and so of another length
        if (setup.source != before.source or rewritten) and not self.replaying:
            self.playhead.open(playing=setup.mode != "Read")
