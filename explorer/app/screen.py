"""The anywidget that draws the page, and the messages between its views and the session."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import anywidget
import ipywidgets
import traitlets

from explorer.app import assets, user_code
from explorer.app.controls import bar
from explorer.app.controls.upload import open_file
from explorer.app.frames import wire
from explorer.app.frames.viewer import Viewer
from explorer.app.serve.downloads import downloads
from explorer.app.serve.python_code import python_code
from explorer.app.state import reloading, what_if
from explorer.app.state.session import Session
from explorer.words import over_limit

_UNSEEN_SECONDS = 7  # a view that is looked at speaks every two; see static/link.js


class Screen(anywidget.AnyWidget):
    """Someone is looking for as long as a view keeps speaking. Frames are sent by `flush`."""

    _esm = assets.script("live.js")
    _css = assets.stylesheet()
    channel_id = traitlets.Unicode().tag(sync=True)
    # In the dashboard, whose reload starts a new kernel, a tab keeps its settings under this name.
    launch = traitlets.Unicode().tag(sync=True)

    def __init__(
        self, session: Session, on_open: Callable[[], None], on_left: Callable[[], None]
    ) -> None:
        # anywidget drops its own messages for good if its script takes over 2 s to load.
        self.channel = ipywidgets.Widget()
        super().__init__(channel_id=self.channel.model_id)
        self._session, self._on_open, self._on_left = session, on_open, on_left
        self._viewers: dict[str, Viewer] = {}
        self._errands: deque[tuple[str, str]] = deque()
        self._uploads: dict[str, bytearray] = {}
        self._fresh, self._closing = True, False
        self.channel.on_msg(self._receive)

    def close(self) -> None:
        self._viewers = {}
        self.channel.close()
        super().close()

    def flush(self) -> float | None:
        """Send what is due. Returns the seconds until more may be."""
        self._drop_unseen()
        viewers = list(self._viewers.items())
        for view, viewer in viewers:
            if frame := viewer.frame(self._session):
                self._post(view, frame=frame)
        while self._errands:
            view, kind = self._errands.popleft()
            try:
                if kind == "plotly":
                    self._post(view, plotly=assets.plotly_js())
                elif kind == "python":
                    self._post(view, python=python_code(self._session))
                else:
                    for name, data in downloads(self._session, kind):
                        self._post(view, file={"name": name, "data": data})
            except ValueError as error:
                with self._session.changing():
                    self._session.error = str(error)
        return min((viewer.retry or _UNSEEN_SECONDS for _, viewer in viewers), default=None)

    def _drop_unseen(self) -> None:
        with self._session.lock:
            since = time.monotonic() - _UNSEEN_SECONDS
            self._viewers = {name: x for name, x in self._viewers.items() if x.seen_at > since}
            if not self._viewers:
                self._session.playhead.play(False)
                if self._closing:
                    self._closing = False
                    self._on_left()

    def _post(self, view: str, **content: Any) -> None:
        buffer = bytearray()
        self.channel.send({"view": view, **wire.pack(content, buffer)}, [buffer])

    def _receive(self, _: Any, message: dict[str, Any], buffers: list[memoryview]) -> None:
        session, view, command = self._session, message["view"], message["do"]
        user_code.note_own_message()
        if command == "beat":  # from this thread, since it is the one that hears commands
            self._post(view, alive=True)
        with session.changing():
            if command == "close":
                self._viewers.pop(view, None)
                self._uploads.pop(view, None)
                self._closing = True
                return
            if command == "open" or view not in self._viewers:
                self._viewers[view], self._closing = Viewer(bool(self.launch)), False
                self._on_open()
            viewer = self._viewers[view]
            viewer.seen_at, viewer.heard = time.monotonic(), message["asked"]
            try:
                self._obey(view, command, message["with"], buffers)
            except (ValueError, TypeError) as error:
                session.error = str(error)
            self._fresh = False

    def _obey(self, view: str, command: str, values: list[Any], buffers: list[memoryview]) -> None:
        session = self._session
        match command, values:
            case "open", [dict(kept)] if self._fresh:
                reloading.restore(session, kept)
            case "painted", [number]:
                viewer = self._viewers[view]
                viewer.painted = min(number, viewer.sent)
            case "fetch", [kind]:
                self._errands.append((view, kind))
            case "use", [control, value]:
                session.failure = ""  # whoever uses the page has seen it
                bar.use(session, control, value)
            case "piece", [offset]:  # of a file; one large message would drop the connection
                self._uploads.setdefault(view, bytearray())[offset:] = buffers[0]
            case "file", [name]:
                try:
                    open_file(session, name, bytes(self._uploads.pop(view, b"")))
                except ValueError as error:
                    session.dropped.append(str(error))
            case "seek", [index]:
                session.seek(int(index))
            case "step", [by]:
                session.step(int(by))
            case "reset", []:
                session.play(False)
                session.playhead.stand_at(0)
            case "play", [playing]:
                session.play(bool(playing))
            case "speed", [speed] if speed > 0:
                session.playhead.speed = float(speed)
            case "head", [layer, head]:
                session.pick_head(int(layer), int(head))
            case "cell", [sinks, window]:
                session.choose_cell(int(sinks), int(window))
            case "candidate", [label]:
                session.watch_candidate(str(label))
            case "knockout", [layer, head]:
                session.watch_knockout(layer, head)
            case "change", [kind, first, last, start, in_rival]:
                what_if.make(session, kind, range(first, last + 1), start, in_rival)
            case "oversize", [name, size, limit]:
                session.dropped.append(over_limit(name, size, limit))
            case "dismiss", []:
                session.dismiss()
