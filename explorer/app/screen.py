"""The anywidget that draws the page, and the messages between its views and the session."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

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
from explorer.app.state.loop import Loop
from explorer.app.state.session import Session
from explorer.words import over_limit

_SCRIPT = assets.script("live.js")
_STYLE = assets.stylesheet()
_UNSEEN_SECONDS = 7  # a view that is looked at asks at least every two; see static/link.js
_PAUSES = {True: 0.04, False: 0.5}  # seconds until it asks again, by whether news is on its way


class Host(NamedTuple):
    """What the screen needs of its `Explorer`."""

    on_open: Callable[[], None]
    on_left: Callable[[], None]  # the last view has been closed
    on_answered: Callable[[], None]
    is_working: Callable[[], bool]


class Screen(anywidget.AnyWidget):
    """It only ever answers a view's message, since Colab shows no other that a kernel sends.

    Each answer has any news as a frame, and says when the view should ask again.
    """

    _esm = _SCRIPT
    _css = _STYLE
    channel_id = traitlets.Unicode().tag(sync=True)
    # In the dashboard, whose reload starts a new kernel, a tab keeps its settings under this name.
    launch = traitlets.Unicode().tag(sync=True)

    def __init__(self, session: Session, host: Host) -> None:
        # anywidget drops its own messages for good if its script takes over 2 s to load.
        self.channel = ipywidgets.Widget()
        super().__init__(channel_id=self.channel.model_id)
        self._session, self._host = session, host
        self._viewers: dict[str, Viewer] = {}
        self._uploads: dict[str, bytearray] = {}
        self._fresh, self._closing = True, False
        self._watch = Loop("sink-explorer-watch", self._drop_unseen)
        self.channel.on_msg(self._receive)

    def close(self) -> None:
        self._viewers = {}
        self.channel.close()
        self.layout.close()
        super().close()

    def _drop_unseen(self) -> float | None:
        """Someone is looking for as long as a view keeps asking."""
        with self._session.lock:
            since = time.monotonic() - _UNSEEN_SECONDS
            self._viewers = {name: x for name, x in self._viewers.items() if x.seen_at > since}
            if self._viewers:
                return 1
            self._session.look_away()
            if self._closing:
                self._closing = False
                self._host.on_left()
                self._esm = assets.script("dormant.js")
                self._css = ""
            return None

    def _receive(self, _: Any, message: dict[str, Any], buffers: list[memoryview]) -> None:
        session, view, command = self._session, message["view"], message["do"]
        user_code.note_own_message()
        if command == "wake":  # it is shown again, and anywidget draws it anew with its script
            self._css = _STYLE
            self._esm = _SCRIPT
            return
        if command == "close":
            with session.changing():
                self._viewers.pop(view, None)
                self._uploads.pop(view, None)
                self._closing = True
                self._drop_unseen()
            return
        is_news = command != "pull" or view not in self._viewers
        with session.changing() if is_news else session.lock:
            if command == "open" or view not in self._viewers:
                self._viewers[view], self._closing = Viewer(bool(self.launch)), False
                self._host.on_open()
                self._watch.wake()
            viewer = self._viewers[view]
            viewer.seen_at, viewer.heard = time.monotonic(), message["asked"]
            try:
                self._obey(view, command, message["with"], buffers)
            except (ValueError, TypeError) as error:
                session.error = str(error)
            self._fresh = False
        fetched = self._fetched(*message["with"]) if command == "fetch" else {}
        next_step, is_working = session.tick(), self._host.is_working()
        answer, buffer = {"frame": viewer.frame(session), **fetched}, bytearray()
        usual = _PAUSES[is_working or session.playhead.playing]
        answer["again"] = min(filter(None, (next_step, viewer.retry, usual)))
        self.channel.send({"view": view, **wire.pack(answer, buffer)}, [buffer])
        self._host.on_answered()

    def _fetched(self, kind: str) -> dict[str, Any]:
        try:
            if kind == "plotly":
                return {"plotly": assets.plotly_js()}
            if kind == "python":
                return {"python": python_code(self._session)}
            return {"files": list(downloads(self._session, kind))}
        except ValueError as error:
            with self._session.changing():
                self._session.error = str(error)
            return {}

    def _obey(self, view: str, command: str, values: list[Any], buffers: list[memoryview]) -> None:
        session = self._session
        match command, values:
            case "open", [dict(kept)] if self._fresh:
                reloading.restore(session, kept)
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
