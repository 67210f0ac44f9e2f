"""What groups of ipywidgets controls share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as w

from explorer.app.state.session import Session


class Form:
    """Controls send commands to the session, and `sync` makes them show its state.

    Values are written back only when the session imposed them. Otherwise a slider that is being
    dragged would be pulled back to where it was a moment ago.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self._writer: threading.Thread | None = None

    def watch(self, control: Any, command: Callable[[Any], None]) -> Any:
        def changed(change: dict[str, Any]) -> None:
            if threading.current_thread() is not self._writer:
                self._obey(command, change["new"])

        control.observe(changed, "value")
        return control

    def button(self, name: str, command: Callable[[], None], tooltip: str = "") -> w.Button:
        button = w.Button(description=name, tooltip=tooltip or name)
        button.on_click(lambda _: self._obey(command))
        return button

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._writer = threading.current_thread()
        try:
            yield
        finally:
            self._writer = None

    def _obey(self, command: Callable[..., None], *arguments: Any) -> None:
        try:
            command(*arguments)
        except ValueError as error:
            self.session.complain(str(error))


def styled(widget: Any, *classes: str) -> Any:
    for name in classes:
        widget.add_class(name)
    return widget


def line(*children: Any, name: str = "sx-line") -> w.HBox:
    return styled(w.HBox(children), name)


def reveal(widget: Any, visible: bool) -> None:
    widget.layout.display = None if visible else "none"
