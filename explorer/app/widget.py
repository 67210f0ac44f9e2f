"""`Explorer`: the screen, joined to a session and its worker."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ipywidgets as w

from explorer import checks
from explorer.app import traits, user_code
from explorer.app.screen import Host, Screen
from explorer.app.state.session import Session
from explorer.app.state.setup import DTYPES, GivenModel, Setup
from explorer.app.state.worker import Report, Worker
from explorer.policies import Policy
from explorer.record.trace import Trace

if TYPE_CHECKING:
    from explorer.core.checked_model import Model


class Explorer(w.VBox):
    """The whole dashboard, as one widget. It starts to load when it is first displayed.

    model: a name, a folder, or what `load` or `wrap` returned.
    text: the text to read; a bundled sample by default.
    policy: where the sliders start.
    trace: a run to replay instead, such as `open_trace(path)`. No model is loaded for it.
    device, dtype: as for `load`, for models that are given or chosen by name.

    `model`, `text`, `policy`, `compare_with`, `layer`, `head` and `step` can be read, set and
    observed.
    """

    model, text = traits.MODEL, traits.TEXT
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
        checks.number("memory_mb", memory_mb, 1, checks.MOST_MB)
        for name, value, kind in (("policy", policy, Policy), ("trace", trace, Trace)):
            if value is not None and not isinstance(value, kind):
                raise ValueError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}")
        given = GivenModel() if model is None else traits.given_model(model)
        if given.loaded and dtype not in ("auto", given.loaded.dtype):
            raise ValueError(f"dtype is {dtype}, but the model was loaded in {given.loaded.dtype}")
        setup = Setup(given.name, given)
        if text is not None:
            setup = replace(setup, document=traits.document_of(text))

        self.session = session = Session(replace(setup, policy=policy or setup.policy))
        if trace is not None:
            session.replay(trace)
        self._worker = Worker(session, partial(_open_model, device, dtype), memory_mb)
        self._stop_watching: Callable[[], None] | None = None
        self._left = self._closed = False
        self.screen = Screen(
            session, Host(self._start, self._rest, self._publish, self._is_working)
        )
        self.published: dict[str, Any] = {  # what observers last heard
            name: getattr(self, name) for name in ("model", "text", "policy")
        }
        super().__init__([self.screen])
        self.add_class("sx-host")
        session.listeners = [self._worker.loop.wake]

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse a name that is no trait, such as `device`, since setting it would do nothing."""
        if "_model_id" in vars(self) and not name.startswith("_") and not hasattr(self, name):
            settable = ", ".join(trait.name or "" for trait in traits.ALL)
            raise AttributeError(f"an Explorer's {name} cannot be set; these can: {settable}")
        super().__setattr__(name, value)

    @property
    def trace(self) -> Trace | None:
        """The run on show, once it is current. In Read it goes a little beyond the playhead."""
        session = self.session
        with session.lock:
            behind = self._left or (session.shown is not None and session.stale)
        if behind and not self._closed:
            self._settle()
        return None if session.shown is None else session.shown.main.trace

    def wait(self) -> None:
        """Return when the screen shows what has been set. Raise ValueError if that failed."""
        self._after_user_code()
        self._settle()

    def _settle(self) -> None:
        """Do as `wait`, but take the user's code and model to be as they were last seen."""
        session = self.session
        if self._closed:
            raise ValueError("this Explorer has been closed")
        with session.changing():
            self._start()
        while not self._worker.loop.wait(0.05):
            if session.playhead.playing and not (session.stale or session.playhead.opening):
                break  # or it would never rest
            if session.is_hung:
                break  # nor if the user's code cannot be stopped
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
        if hasattr(self, "published") and not sys.is_finalizing():
            with self.session.changing():
                self._closed, self.session.replaying = True, False
                self._rest()
                self._worker.close()
                self.session.setup = replace(self.session.setup, given=GivenModel())
                self.published.clear()
                self.screen.close()
                self.layout.close()
        super().close()

    def _start(self) -> None:
        if not self.session.wanted:
            self.session.wanted, self._left = True, False
            self.session.begin_epoch()
            on_interrupt = self._worker.watchdog.interrupt
            self._stop_watching = user_code.watch(self._after_user_code, on_interrupt)

    def _after_user_code(self) -> None:
        with self.session.changing():
            self.session.begin_epoch()

    def _rest(self) -> None:
        """The last view is gone, as when a notebook's cell is run again."""
        stop_watching, self._stop_watching, self._left = self._stop_watching, None, True
        if stop_watching:
            stop_watching()
        self.session.rest()
        self._worker.forget()

    def _is_working(self) -> bool:
        return not self._worker.loop.wait(0)

    def _publish(self) -> None:
        if not self._left:
            for trait in traits.ALL:
                trait.publish(self)


def _open_model(device: str, dtype: str, name: str, trusted: bool, report: Report) -> "Model":
    from explorer.app.serve.models import open_model  # and torch with it, after the first paint

    return open_model(name, device, dtype, trusted, report)
