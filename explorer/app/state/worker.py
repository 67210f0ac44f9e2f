"""Does all of a session's model work on one thread, always the most urgent piece first."""

import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from explorer.app.state.catalogue import StudyRequest
from explorer.app.state.loop import Loop
from explorer.app.state.session import Activity, Session
from explorer.app.state.setup import Setup

if TYPE_CHECKING:  # these import torch, which must not hold up the first paint
    from explorer.app.state.run import Run
    from explorer.core.runtime.model import Model

Task = Callable[[], None]
Report = Callable[[str, float | None], None]  # what is happening, and the share that is done
# A model's name, whether that came from whoever started the page, and where to report.
OpenModel = Callable[[str, bool, Report], "Model"]
_AHEAD = 192  # steps computed beyond the playhead in Read mode
_RUNS_REMEMBERED = 6


class _SupersededError(Exception):
    """The work in hand is no longer wanted."""


class Worker:
    def __init__(
        self, session: Session, model: "Model | None", open_model: OpenModel, memory_mb: float
    ) -> None:
        self._session, self._open_model, self._memory_mb = session, open_model, memory_mb
        self._given = model
        self._trusted = session.setup.model
        self._runs: list[Run] = []  # the most recently wanted comes last
        self.loop = Loop("sink-explorer-worker", self._turn)

    def forget(self) -> None:
        """Free the runs that are not on show."""
        with self._session.lock:
            self._runs = [run for run in self._runs if run is self._session.shown]
            if self._session.closed:
                self._given = None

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
            task()
        except _SupersededError:
            pass
        except Exception as error:
            with session.lock:
                if session.setup == setup:
                    self._runs = [run for run in self._runs if run is session.shown]
                    session.fail(_explain(error))
        return True

    def _choose(self, with_study: bool) -> Task | None:
        session, setup = self._session, self._session.setup
        if session.closed or session.halted or session.replaying:
            return None
        run = self._run_for(setup)
        if run is None:
            return partial(self._start, setup)
        run.setup = setup

        goal = run.opening if session.opening else session.goal
        if not run.finished and (goal is None or len(run.trace) <= goal):
            self._report_reading(run, goal)
            return partial(self._advance, run, 2**31 if goal is None else goal)
        if session.shown is not run or session.stale or session.opening or session.activity:
            session.goal = max(0, min(goal or 0, len(run.trace) - 1))
            session.opening = False
            session.show(run, setup)
        if any(other.model is not run.model for other in self._runs):
            return self.forget
        if session.study:
            return partial(self._study, run.model, session.study) if with_study else None
        return self._spare_task(run)

    def _spare_task(self, run: "Run") -> Task | None:
        """With the playhead served, keep ahead of it and bring the baselines along."""
        goal, playing = self._session.goal, self._session.playing
        if run.setup.mode == "Read":
            lead = max(1, min(_AHEAD, run.steps_kept // 3))
        else:
            lead = 2 if playing else 0
        short = not run.finished and len(run.trace) <= goal + (lead + 1) // 2
        if short and playing:
            return partial(self._advance, run, goal + lead)
        reads = playing and run.setup.mode == "Read"
        slack = 16 if playing and not reads else 0  # a chunk costs little more than one token
        if baseline := run.lagging_baseline(goal + (lead // 4 if reads else 0), slack):
            return partial(self._advance, baseline, goal + (lead if reads else 0))
        return partial(self._advance, run, goal + lead) if short else None

    def _run_for(self, setup: Setup) -> "Run | None":
        run = next((run for run in self._runs if setup.continues(run.setup)), None)
        if run and run is not self._runs[-1]:
            self._runs.remove(run)
            self._runs.append(run)
        return run

    def _start(self, setup: Setup) -> None:
        def report(text: str, share: float | None) -> None:
            session = self._session
            if session.setup.model != setup.model or session.closed or session.replaying:
                raise _SupersededError
            self._session.set(activity=Activity(text, share))

        known = [run.model for run in self._runs if run.setup.model == setup.model]
        model = self._given if setup.model == self._trusted else None
        model = model or next(iter(known), None)
        if model is None:
            report(f"Loading {setup.model}", None)
            if "torch" not in sys.modules:
                time.sleep(0.25)  # importing it hogs the interpreter, so let the first frame out
            model = self._open_model(setup.model, setup.model == self._trusted, report)
        from explorer.app.state.run import Run

        alike = (run.tokens for run in self._runs if run.setup.source == setup.source)
        tokens = next(alike, None) if setup.mode == "Read" else None
        if tokens is None:
            report("Cutting the text into tokens", None)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # shown as notes
            run = Run(model, setup, self._memory_mb, tokens)
        with self._session.lock:
            self._runs = [*self._worth_keeping(setup), run]

    def _worth_keeping(self, setup: Setup) -> list["Run"]:
        """The run on show, and the latest others on this model that fit in one memory budget."""
        kept: list[Run] = []
        room = self._memory_mb * 1e6
        for run in reversed(self._runs):
            if run is not self._session.shown:
                room -= run.nbytes
                if run.setup.model != setup.model or room < 0 or len(kept) >= _RUNS_REMEMBERED:
                    continue
            kept.insert(0, run)
        return kept

    def _advance(self, run: "Run", until: int) -> None:
        session, setup = self._session, self._session.setup
        wanted = run in self._runs

        def checkpoint() -> None:
            if session.closed or (session.setup is not setup and session.setup.key != setup.key):
                raise _SupersededError

        if wanted and not setup.continues(run.setup):
            raise _SupersededError
        try:
            run.advance(until, checkpoint)
        except _SupersededError:
            raise
        except Exception:
            if wanted:
                raise
            run.stop_at(len(run.trace))  # a baseline that fails just ends there
        session.set()

    def _report_reading(self, run: "Run", goal: int | None) -> None:
        session, done = self._session, len(run.trace)
        if session.shown is run and not session.stale and goal is not None and goal - done < 8:
            return
        if goal is None:
            session.set(activity=Activity("Working through the chat"))
        else:
            verb = "Reading" if session.opening or session.shown is run else "Recomputing"
            session.set(activity=Activity(f"{verb} up to token {goal:,}", done / (goal + 1)))

    def _study(self, model: "Model", request: StudyRequest) -> None:
        session = self._session

        def progress(share: float) -> None:
            while self._work(with_study=False):  # sliders do not wait for a study
                pass
            if session.study is not request or session.closed:
                raise _SupersededError
            session.set(study_share=share)

        try:
            result = request.run(model, progress)
        except (ValueError, MemoryError) as error:
            session.complain(_explain(error))
        else:
            session.set(results={**session.results, request.tab: (request, result)})
        finally:
            with session.changing():
                session.study = None if session.study is request else session.study


def _explain(error: Exception) -> str:
    if isinstance(error, ValueError | MemoryError):
        return str(error)
    innermost = "".join(traceback.format_tb(error.__traceback__, limit=-3))
    return f"Unexpected failure: {error!r}\n{innermost}".strip()
