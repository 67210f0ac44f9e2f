"""The form above a study. Each study shows the fields that it uses."""

import ipywidgets as w

from explorer.app.controls.form import Form, line, reveal, styled
from explorer.app.state import catalogue
from explorer.app.state.catalogue import STUDIES
from explorer.app.state.session import Session
from explorer.core.policies import POLICIES

_TICKED = ("Sink", "Window", "Dense", "Recompute")


class StudyControls(Form):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._ticks = {
            name: w.Checkbox(name in _TICKED, description=name, indent=False) for name in POLICIES
        }
        self.fields = {
            "policies": line(*self._ticks.values(), name="sx-group"),
            "sinks": w.Text("0, 1, 4", description="Sink counts"),
            "windows": w.Text("32, 64, 128", description="Window sizes"),
            "distances": w.Text("16, 40, 96, 192", description="Distances"),
            "tolerance": w.BoundedFloatText(10, min=0, max=1000, description="Within % of dense"),
            "max_tokens": styled(
                w.IntSlider(768, min=128, max=8192, step=128, description="Tokens"), "sx-long"
            ),
        }
        self.start = styled(self.button("Run study", self._start), "sx-primary")
        self.cancel = self.button("Cancel", lambda: session.set(study=None))
        self.box = line(*self.fields.values(), self.start, self.cancel)

    def sync(self, tab: str, running: bool, possible: bool) -> None:
        reveal(self.box, tab in STUDIES)
        if tab in STUDIES:
            for name, field in self.fields.items():
                reveal(field, name in STUDIES[tab].fields)
        # In Recall it would take a pass over the window for each token of each trial.
        reveal(self._ticks["Recompute"], tab != "Recall")
        self.start.disabled, self.cancel.disabled = running or not possible, not running

    def _start(self) -> None:
        session = self.session
        form = {name: getattr(field, "value", None) for name, field in self.fields.items()}
        offered = {name: tick for name, tick in self._ticks.items() if not tick.layout.display}
        form["policies"] = [name for name, tick in offered.items() if tick.value]
        if session.tab in STUDIES:
            session.start_study(catalogue.request(session.tab, session.setup, session.size, form))
