"""The anywidget that draws every panel, and the messages between it and the session."""

from collections import deque
from collections.abc import Callable
from typing import Any

import anywidget

from explorer.app import assets
from explorer.app.frames import wire
from explorer.app.frames.viewer import Viewer
from explorer.app.serve.downloads import download
from explorer.app.state.session import Session


class Screen(anywidget.AnyWidget):
    """Messages are received on the kernel's thread, but sent only from `flush`."""

    _esm = assets.script("live.js")
    _css = assets.stylesheet()

    def __init__(
        self, session: Session, on_open: Callable[[], None], on_deserted: Callable[[], None]
    ) -> None:
        super().__init__()
        self._session, self._on_open, self._on_deserted = session, on_open, on_deserted
        self._viewers: dict[str, Viewer] = {}
        self._errands: deque[tuple[str, str]] = deque()
        self.on_msg(self._receive)

    def flush(self) -> float | None:
        """Send what is due. Returns the seconds until more will be."""
        viewers = list(self._viewers.items())
        for view, viewer in viewers:
            if frame := viewer.frame(self._session):
                self._post(view, frame=frame)
        while self._errands:
            view, kind = self._errands.popleft()
            try:
                if kind == "plotly":
                    self._post(view, plotly=assets.plotly_js())
                else:
                    name, data = download(self._session, kind)
                    self._post(view, file={"name": name, "data": data})
            except ValueError as error:
                self._session.complain(str(error))
        return min((viewer.retry for _, viewer in viewers if viewer.retry), default=None)

    def _post(self, view: str, **content: Any) -> None:
        buffer = bytearray()
        self.send({"view": view, **wire.pack(content, buffer)}, [buffer])

    def _receive(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        session, view = self._session, message["view"]
        match message["do"], message["with"]:
            case "open", []:
                self._viewers[view] = Viewer()
                self._on_open()
            case "close", []:
                self._viewers.pop(view, None)
                if not self._viewers:
                    self._on_deserted()
            case "painted", [number] if view in self._viewers:
                self._viewers[view].painted = number
            case "fetch", [kind]:
                self._errands.append((view, kind))
            case "seek", [index]:
                session.seek(int(index))
            case "step", [by]:
                session.step(int(by))
            case "toggle", []:
                session.play(not session.playing)
            case "speed", [speed] if speed > 0:
                session.set(speed=float(speed))
            case "head", [layer, head]:
                session.pick_head(int(layer), int(head))
            case "cell", [sinks, window]:
                session.choose_cell(int(sinks), int(window))
            case "dismiss", []:
                session.set(error="")
        session.set()
