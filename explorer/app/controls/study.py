"""The form above a study. Each study shows the fields that it uses."""

import ipywidgets as w

from explorer.app.controls.form import Form, line, reveal, styled
from explorer.app.state import catalogue
from explorer.app.state.catalogue import STUDIES
from explorer.app.state.session import Session


class StudyControls(Form):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._ticks: dict[tuple[str, str], w.Checkbox] = {}  # by tab and policy
        self.fields = {
            "policies": line(name="sx-group"),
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
            self.fields["policies"].children = self._offered(tab) if STUDIES[tab].ticked else []
        self.start.disabled, self.cancel.disabled = running or not possible, not running

    def _start(self) -> None:
        session = self.session
        form = {name: getattr(field, "value", None) for name, field in self.fields.items()}
        if (tab := session.tab) in STUDIES:
            form["policies"] = [tick.description for tick in self._offered(tab) if tick.value]
            request = catalogue.request(tab, session.setup, session.choices, session.size, form)
            session.start_study(request)

    def _offered(self, tab: str) -> list[w.Checkbox]:
        kinds = self.session.choices.kinds
        # In Recall that would take a pass over the window for each token of each trial.
        names = [name for name in kinds if (tab, name) != ("Recall", "Recompute")]
        for name in names:
            if (tab, name) not in self._ticks:
                mine = type(self.session.setup.policy.unwrapped) is kinds[name]
                ticked = mine or name in STUDIES[tab].ticked
                self._ticks[tab, name] = w.Checkbox(ticked, description=name, indent=False)
        return [self._ticks[tab, name] for name in names]
