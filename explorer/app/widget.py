"""`Explorer`: the controls and the screen, joined to a session and its worker."""

import os
import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ipywidgets as w
from IPython import get_ipython

from explorer import checks, reader
from explorer.app.controls.bar import Controls
from explorer.app.screen import Screen
from explorer.app.state.loop import Loop
from explorer.app.state.session import Session
from explorer.app.state.setup import Document, Setup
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
    """

    @checks.known_keywords
    def __init__(
        self,
        model: "Model | str | os.PathLike[str] | None" = None,
        text: str | None = None,
        policy: Policy | None = None,
        *,
        trace: Trace | None = None,
        device: str = "auto",
        memory_mb: float = 512,
    ) -> None:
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
        if text is not None:
            reader.check_length(text)
            setup = replace(setup, document=Document("Your text", reader.clean(text, "text")))

        self.session = session = Session(replace(setup, policy=policy or setup.policy))
        if trace is not None:
            session.replay(trace)
        self._worker = Worker(session, loaded, partial(_open_model, device), memory_mb)
        self._shell: Any = None
        self._controls = Controls(session)
        self._screen = Screen(session, self._start, self._rest)
        # The only place from which widgets are changed once they exist.
        self._painter = Loop("sink-explorer-painter", self._paint)
        super().__init__([*self._controls.lines, self._screen])
        self.add_class("sx-root")

    @property
    def trace(self) -> Trace | None:
        """The run on show. In Read mode it is computed a little beyond the playhead."""
        shown = self.session.shown
        return None if shown is None else shown.trace

    def close(self) -> None:
        """Stop all work, and free the model and the runs."""
        # ipywidgets also closes a widget whose arguments were refused, and any that is left when
        # Python exits. By then other threads are frozen, and waiting for one would never end.
        if hasattr(self, "_painter") and not sys.is_finalizing():
            self._stop_watching_cells()
            self.session.set(closed=True, playing=False, shown=None, shown_setup=None)
            self._worker.forget()
            for child in self.children:
                _close_all(child)
        super().close()

    def _start(self) -> None:
        self.session.listeners = [self._worker.loop.wake, self._painter.wake]
        self.session.refresh_policies()
        self._shell = get_ipython()
        if self._shell:  # a cell may define a policy, or define one again
            self._shell.events.register("post_run_cell", self._after_cell)

    def _after_cell(self, _: Any) -> None:
        self.session.refresh_policies()

    def _stop_watching_cells(self) -> None:
        shell, self._shell = self._shell, None
        if shell:
            shell.events.unregister("post_run_cell", self._after_cell)

    def _rest(self) -> None:
        """The last view is gone, as when a notebook's cell is run again."""
        self._stop_watching_cells()
        self.session.set(playing=False, study=None)
        self._worker.forget()

    def _paint(self) -> float | None:
        if self.session.closed:
            return None
        next_step = self.session.tick()
        self._controls.sync()
        return min(filter(None, (next_step, self._screen.flush())), default=None)


def _open_model(device: str, name: str, trusted: bool, report: Report) -> "Model":
    from explorer.app.serve.models import open_model  # and torch with it, after the first paint

    return open_model(name, device, trusted, report)


def _close_all(widget: Any) -> None:
    for child in getattr(widget, "children", ()):
        _close_all(child)
    widget.close()
