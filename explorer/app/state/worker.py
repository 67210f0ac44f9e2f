"""Does all of a session's model work on one thread, always the most urgent piece first."""

import atexit
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from explorer.app.state import printing, watchdog
from explorer.app.state.loop import Loop
from explorer.app.state.nearby_steps import RECENT_STEPS
from explorer.app.state.page_state import ALL_HEADS, SINK_TOKENS
from explorer.app.state.playback import RunsOnShow
from explorer.app.state.request import Finding, StudyRequest
from explorer.app.state.session import Activity, Session
from explorer.app.state.setup import Setup

if TYPE_CHECKING:  # these import torch, which must not hold up the first paint
    from explorer.app.state.baselines import Baseline
    from explorer.app.state.run import Run
    from explorer.core.checked_model import Model

Task = Callable[[], None]
Report = Callable[[str, float | None], None]  # what is happening, and the share that is done
# A model's name, whether that came from whoever started the page, and where to report.
OpenModel = Callable[[str, bool, Report], "Model"]
_AHEAD = 192  # steps computed beyond the playhead in Read mode
_RUNS_REMEMBERED = 6
_FAR = 512  # steps from the playhead, at which an old one is no longer worth recomputing


class _SupersededError(Exception):
    """The work in hand is no longer wanted."""


class Worker:
    def __init__(self, session: Session, open_model: OpenModel, memory_mb: float) -> None:
        self._session, self._open_model, self._memory_mb = session, open_model, memory_mb
        self._checked: Setup | None = None  # the last for which the user's model was looked at
        self._model: Model | None = None  # the last to be shown, which outlives its runs
        self._runs: list[Run] = []  # the most recently wanted comes last
        self.loop = Loop("sink-explorer-worker", self._turn)
        self.watchdog = watchdog.Watchdog(self.loop, self._fail_for_good)
        _WORKERS.add(self)

    def forget(self) -> None:
        """Free the runs that are not on show."""
        with self._session.lock:
            self._runs = [run for run in self._runs if self._is_shown(run)]

    def close(self) -> None:
        self.forget()
        self._checked = self._model = None

    def stop(self) -> None:
        """Abandon the work in hand, and wait until that has happened."""
        with self._session.lock:
            self._session.rest()
        self.loop.wait(30)

    def _is_shown(self, run: "Run") -> bool:
        shown = self._session.shown
        return shown is not None and run in shown.lanes

    def _turn(self) -> float | None:
        return 0 if self._work(with_study=True) else None

    def _work(self, with_study: bool) -> bool:
        session = self._session
        setup = session.setup
        try:
            with session.lock:
                setup, task = session.setup, self._choose(with_study)
            if task is None:
                return False
            self._do(task, setup)
        except _SupersededError:
            pass
        except watchdog.Stopped as stopped:
            with session.changing():
                if session.setup.policies == setup.policies:  # and not mended meanwhile
                    self.forget()
                    session.fail(watchdog.explain(stopped), hung=True)
        except Exception as error:
            with session.changing():
                if session.setup == setup and not session.replaying:
                    self.forget()
                    session.fail(_explain(error))
        return True

    def _do(self, task: Task, setup: Setup) -> None:
        """Do a task, and watch over any code of the user's that it may run."""
        session = self._session
        is_watched = setup.runs_user_code or session.studies.running
        if is_watched:
            self.watchdog.loop.wake()
        with printing.caught_by(session.note_printed) if is_watched else nullcontext():
            task()

    def _fail_for_good(self, message: str) -> None:
        with self._session.changing():
            self._session.fail(message, hung=True)

    def _choose(self, with_study: bool) -> Task | None:
        session, setup, playhead = self._session, self._session.setup, self._session.playhead
        if session.halted and with_study and session.studies.running:
            with session.changing():  # it has not begun, and cannot while this error stands
                session.studies.cancel()
        if not session.wanted or session.halted or session.replaying:
            return None
        if setup.users_model and setup is not self._checked:
            return partial(self._check_model, setup, setup.users_model)
        runs = []
        for lane in setup.lanes:
            if (run := self._run_for(lane)) is None:
                return partial(self._start, lane)
            runs.append(run)

        main = runs[0]
        goal = main.opening if playhead.opening else playhead.goal  # None while it is not known
        if playhead.opens_at_end:
            goal = None
        head = session.page_state.head_in(main.trace.info)
        short = [x for x in runs if not x.finished and (goal is None or len(x.trace) <= goal)]
        if short:
            run = min(short, key=lambda run: len(run.trace))
            run.nearby.focus(len(run.trace) if goal is None else goal, head)
            self._report_reading(runs, goal)
            return partial(self._advance, run, 2**31 if goal is None else goal)
        shown = RunsOnShow(tuple(runs), setup)
        beyond = playhead.goal >= max(shown.computed, 1)  # a new chat has no step at all
        if session.shown != shown or playhead.opening or beyond:
            with session.changing():
                main.begin_baselines()
                session.show(shown, shown.computed - 1 if goal is None else goal)
                self._model = main.model
        self._runs = [run for run in self._runs if run in runs or _can_return(run.setup, setup)]
        task, doing = self._task_for_the_tab(runs)
        self._report(doing)
        if task is None and (study := session.studies.running):
            if not with_study:
                return None
            if study.model == setup.model:
                return partial(self._study, main.model, study)
            with session.changing():  # its model was given up before it had loaded
                session.studies.cancel()
        return task or self._spare_task(runs)

    def _task_for_the_tab(self, runs: list["Run"]) -> tuple[Task | None, Activity | None]:
        """What the open tab still lacks at the playhead."""
        session, main = self._session, runs[0]
        index, tab, playing = session.index, session.page_state.tab, session.playhead.playing
        if index < 0:
            return None, None
        whole = RECENT_STEPS if tab in (ALL_HEADS, SINK_TOKENS) else 0 if playing else 1
        for run in runs:
            run.nearby.focus(index, session.head)
            if (step := run.first_missing(whole, ahead=playing)) is not None:
                task = partial(self._abandonable, run, partial(run.recover, step), step)
                return task, Activity("Recomputing older steps") if step <= index else None
        if tab == ALL_HEADS and main.copying is None:
            return main.measure_copying, Activity("Testing how well each head copies")
        if tab == SINK_TOKENS and main.recomputes and not main.has_hidden_sizes(index):
            measure = partial(main.measure_hidden_sizes, index)
            doing = None if playing else Activity("Measuring hidden states")
            return partial(self._abandonable, main, measure, None), doing
        return None, None

    def _spare_task(self, runs: list["Run"]) -> Task | None:
        """With the playhead served, keep ahead of it and bring the baselines along."""
        goal, playing = self._session.playhead.goal, self._session.playhead.playing
        reads = runs[0].setup.mode == "Read"
        if reads:
            lead = max(1, min(_AHEAD, *(run.steps_kept // 3 for run in runs)))
        else:
            lead = 2 if playing else 0
        short = (x for x in runs if not x.finished and len(x.trace) <= goal + (lead + 1) // 2)
        run = min(short, key=lambda run: len(run.trace), default=None)
        if run and playing:
            return partial(self._advance, run, goal + lead)
        ahead = lead if playing and reads else 0
        slack = 16 if playing and not reads else 0  # a chunk costs little more than one token
        if baseline := runs[0].lagging_baseline(goal + ahead // 4, slack):
            return partial(self._advance_baseline, baseline, goal + ahead)
        return partial(self._advance, run, goal + lead) if run else None

    def _run_for(self, lane: Setup) -> "Run | None":
        run = next((run for run in self._runs if lane.continues(run.setup)), None)
        if run:
            run.setup = lane
            self._runs = [*(other for other in self._runs if other is not run), run]
        return run

    def _check_model(self, setup: Setup, model: "Model") -> None:
        """Take the fingerprint of the user's model again, if it may have changed."""
        from explorer.app.state.fingerprint import fingerprint_of

        session, fingerprint = self._session, setup.given.fingerprint
        if setup.is_unchecked or not fingerprint or fingerprint.revision != model.revision():
            fingerprint = fingerprint_of(model)
        with session.changing():
            if (session.setup.given, session.setup.epoch) == (setup.given, setup.epoch):
                session.note_fingerprint(fingerprint)
                self._checked = session.setup

    def _start(self, setup: Setup) -> None:
        session = self._session
        session.choices.as_defined(setup.policy)  # raises if its new definition cannot run

        def report(text: str, share: float | None) -> None:
            if session.setup.model != setup.model or not session.wanted or session.replaying:
                raise _SupersededError
            self._report(Activity(text, share))

        related = [run for run in self._runs if run.setup.model_key == setup.model_key]
        model = setup.users_model or next((run.model for run in related), None)
        if model is None:
            report(f"Loading {setup.model}", None)
            if "torch" not in sys.modules:
                time.sleep(0.25)  # importing it hogs the interpreter, so let the first frame out
            model = self._open_model(setup.model, setup.model == setup.given.name, report)
        from explorer.app.state.run import Run

        alike = (run.tokens for run in related if run.setup.source == setup.source)
        tokens = next(alike, None) if setup.mode == "Read" else None
        if tokens is None:
            report("Cutting the text into tokens", None)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # shown as notes
            run = Run(model, setup, self._memory_mb, tokens)
        run.resume_from(related)
        with session.lock:
            if session.wanted:
                self._runs = [*self._worth_keeping(setup), run]

    def _worth_keeping(self, setup: Setup) -> list["Run"]:
        """The runs on show or asked for, and the latest others that fit in one memory budget."""
        kept: list[Run] = []
        room = self._memory_mb * 1e6
        for run in reversed(self._runs):
            if not self._is_shown(run) and not self._is_asked_for(run):
                room -= run.nbytes
                if not _can_return(run.setup, setup) or room < 0 or len(kept) >= _RUNS_REMEMBERED:
                    continue
            kept.insert(0, run)
        return kept

    def _is_asked_for(self, run: "Run") -> bool:
        return any(lane.continues(run.setup) for lane in self._session.setup.lanes)

    def _advance(self, run: "Run", until: int) -> None:
        self._abandonable(run, partial(run.advance, until), None)

    def _advance_baseline(self, baseline: "Baseline", until: int) -> None:
        try:
            self._abandonable(None, partial(baseline.advance, until), None)
        except _SupersededError:
            raise
        except Exception:
            baseline.stop()

    def _abandonable(
        self, run: "Run | None", work: Callable[[Task], None], step: int | None
    ) -> None:
        """Do `work` for as long as the settings stay, and the playhead near `step`."""
        session, setup = self._session, self._session.setup

        def checkpoint() -> None:
            moved = step is not None and abs(step - session.playhead.goal) > _FAR
            changed = session.setup is not setup and session.setup.key != setup.key
            if moved or changed or not session.wanted or session.replaying:
                raise _SupersededError

        if run and not self._is_asked_for(run):
            raise _SupersededError
        work(checkpoint)
        session.announce()

    def _report(self, activity: Activity | None) -> None:
        if self._session.activity != activity:
            with self._session.changing():
                self._session.activity = activity

    def _report_reading(self, runs: list["Run"], goal: int | None) -> None:
        session, current = self._session, not self._session.stale
        if goal is None:
            self._report(Activity("Working through the chat"))
        elif not current or goal - min(len(run.trace) for run in runs) >= 8:
            verb = "Reading" if session.playhead.opening or current else "Recomputing"
            share = sum(min(1, len(run.trace) / (goal + 1)) for run in runs) / len(runs)
            self._report(Activity(f"{verb} up to token {goal:,}", share))

    def _study(self, model: "Model", request: StudyRequest) -> None:
        session, studies = self._session, self._session.studies

        def progress(share: float) -> None:
            while self._work(with_study=False):  # sliders do not wait for a study
                pass
            with session.changing():
                if studies.running is not request:
                    raise _SupersededError
                studies.share = share

        def show(finding: Finding) -> None:
            with session.changing():
                studies.findings[request.name] = finding

        try:
            request.run(model, progress, show)
        except (ValueError, MemoryError) as error:
            session.error = _explain(error)
        finally:
            with session.changing():
                studies.mark_stopped(request.name)
                if studies.running is request:
                    studies.cancel()


def _can_return(left: Setup, now: Setup) -> bool:
    """Whether a run that is no longer on show may be kept, in case it is asked for again."""
    return left.model_key == now.model_key and not left.runs_user_code


_WORKERS: WeakSet[Worker] = WeakSet()


@atexit.register
def _stop_workers() -> None:
    """A thread that is still inside torch when Python ends aborts the process."""
    for worker in list(_WORKERS):
        worker.stop()


def _explain(error: Exception) -> str:
    if isinstance(error, ValueError | MemoryError):
        return str(error)
    innermost = "".join(traceback.format_tb(error.__traceback__, limit=-3))
    return f"Unexpected failure: {error!r}\n{innermost}".strip()
