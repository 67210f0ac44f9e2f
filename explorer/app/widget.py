"""`Explorer`: the screen, joined to a session and its worker."""

import os
import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ipywidgets as w
from IPython import get_ipython

from explorer import checks, reader
from explorer.app import traits
from explorer.app.screen import Screen
from explorer.app.state.loop import Loop
from explorer.app.state.session import Session
from explorer.app.state.setup import DTYPES, Document, Setup
from explorer.app.state.worker import Report, Worker
from explorer.core.policies import Policy
from explorer.record.trace import Trace

if TYPE_CHECKING:
    from explorer.core.runtime.model import Model


class Explorer(w.VBox):
    """The whole dashboard, as one widget. It starts to load when it is first displayed.

    model: a name, a folder, or what `load` or `wrap` returned.
    text: the text to read; a bundled sample by default.
    policy: where the sliders start.
    trace: a run to replay instead, such as `open_trace(path)`. No model is loaded for it.
    device, dtype: as for `load`, for models that are given or chosen by name.

    `policy`, `compare_with`, `layer`, `head` and `step` can be read, set and observed.
    """

    policy, compare_with = traits.POLICY, traits.COMPARE_WITH
    layer, head, step = traits.LAYER, traits.HEAD, traits.STEP

    @checks.known_keywords
    def __init__(
        self,
        model: "Model | str | os.PathLike[str] | None" = None,
        text: str | None = None,
        policy: Policy | None = None,
        *,
        trace: Trace | None = None,
        device: str = "auto",
        dtype: str = "auto",
        memory_mb: float = 512,
    ) -> None:
        checks.one_of("dtype", dtype, DTYPES)
        checks.number("memory_mb", memory_mb, 1)
        for name, value, kind in (
            ("text", text, str),
            ("policy", policy, Policy),
            ("trace", trace, Trace),
        ):
            if value is not None and not isinstance(value, kind):
                raise ValueError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}")
        setup, loaded = Setup(), None
        if isinstance(model, str | os.PathLike):
            setup = replace(setup, model=os.fspath(model))
        elif model is not None:
            from explorer.core.runtime.model import require_model

            loaded = require_model(model)
            setup = replace(setup, model=loaded.name)
            if dtype not in ("auto", loaded.dtype):
                raise ValueError(f"dtype is {dtype}, but the model was loaded in {loaded.dtype}")
        if text is not None:
            reader.check_length(text)
            setup = replace(setup, document=Document("Your text", reader.clean(text, "text")))

        self.session = session = Session(replace(setup, policy=policy or setup.policy))
        if trace is not None:
            session.replay(trace)
        self._worker = Worker(session, loaded, partial(_open_model, device, dtype), memory_mb)
        self._shell: Any = None
        self._left = self._closed = False
        self.screen = Screen(session, self._start, self._rest)
        self.published: dict[str, Any] = {"policy": self.policy}  # what observers last heard
        # The only thread that sends frames.
        self._painter = Loop("sink-explorer-painter", self._paint)
        super().__init__([self.screen])
        self.add_class("sx-host")
        session.listeners = [self._worker.loop.wake, self._painter.wake]

    @property
    def trace(self) -> Trace | None:
        """The run on show. In Read mode it is computed a little beyond the playhead."""
        if self._left and not self._closed:
            self.wait()
        shown = self.session.shown
        return None if shown is None else shown.main.trace

    def wait(self) -> None:
        """Return when the screen shows what has been set. Raise ValueError if that failed."""
        session = self.session
        if self._closed:
            raise ValueError("this Explorer has been closed")
        with session.changing():
            self._start()
        while not self._worker.loop.wait(0.05):
            if session.playhead.playing and not (session.stale or session.playhead.opening):
                break  # or it would never rest
        self._publish()
        with session.lock:
            failure = session.failure or (session.error if session.halted else "")
            session.failure = ""
        if failure:
            raise ValueError(failure)

    def close(self) -> None:
        """Stop all work, and free the model and the runs."""
        # ipywidgets also closes a widget whose arguments were refused, and any that is left when
        # Python exits. By then other threads are frozen, and waiting for one would never end.
        if hasattr(self, "_painter") and not sys.is_finalizing():
            with self.session.changing():
                self._closed, self.session.replaying = True, False
                self._rest()
                self._worker.close()
                self.screen.close()
        super().close()

    def _start(self) -> None:
        if not self.session.wanted:
            self.session.wanted, self._left = True, False
            self.session.refresh_policies()
            self._shell = get_ipython()
            if self._shell:  # a cell may define a policy, or define one again
                self._shell.events.register("post_run_cell", self._after_cell)

    def _after_cell(self, _: Any) -> None:
        with self.session.changing():
            self.session.refresh_policies()

    def _rest(self) -> None:
        """The last view is gone, as when a notebook's cell is run again."""
        shell, self._shell, self._left = self._shell, None, True
        if shell:
            shell.events.unregister("post_run_cell", self._after_cell)
        self.session.rest()
        self._worker.forget()

    def _paint(self) -> float | None:
        if self._closed:
            return None
        session = self.session
        with session.lock:
            before = session.playhead.goal, session.playhead.playing
            next_step = session.tick()
            if before != (session.playhead.goal, session.playhead.playing):
                self._worker.loop.wake()
        next_frame = self.screen.flush()
        self._publish()
        return min(filter(None, (next_step, next_frame)), default=None)

    def _publish(self) -> None:
        if not self._left:
            for trait in traits.ALL:
                trait.publish(self)


def _open_model(device: str, dtype: str, name: str, trusted: bool, report: Report) -> "Model":
    from explorer.app.serve.models import open_model  # and torch with it, after the first paint

    return open_model(name, device, dtype, trusted, report)
