"""All of the ipywidgets controls, laid out above the screen."""

import ipywidgets as w

from explorer.app.controls.form import Form, line, reveal, styled
from explorer.app.controls.policy import PolicyControls
from explorer.app.controls.source import SourceControls
from explorer.app.controls.study import StudyControls
from explorer.app.state.catalogue import STUDIES
from explorer.app.state.session import Session
from explorer.core.policies import Policy


class Controls(Form):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._shown = (-1, 0)
        self.source, self.study = SourceControls(session), StudyControls(session)
        self.policy = PolicyControls(session)
        self.tab = self.watch(w.ToggleButtons(options=["Live", *STUDIES]), self._choose_tab)
        self.play = self.button("Play", lambda: session.play(not session.playing), "Space bar")
        self.transport = line(
            self.button("Reset", session.reset, "Go to the first token"),
            self.button("Back", lambda: session.step(-1), "Left arrow"),
            self.button("Step", lambda: session.step(1), "Right arrow"),
            styled(self.play, "sx-primary"),
            name="sx-transport",
        )
        self.leave = self.button("Leave the saved run", lambda: session.change(imposed=True))
        self._tip = styled(w.Label(), "sx-tip")
        title = styled(w.Label("Sink Explorer"), "sx-title")
        self.lines = [
            styled(line(title, styled(self.tab, "sx-tabs")), "sx-header"),
            line(*self.source.header, self.leave, self._tip),
            *self.source.lines,
            line(self.policy.box, self.transport),
            self.study.box,
        ]
        self.sync()

    def sync(self) -> None:
        session = self.session
        with session.lock:
            setup, imposed, replaying = session.setup, session.imposed, session.replaying
            tab, playing, studying = session.tab, session.playing, session.study is not None
            can_study = not replaying and session.shown_setup is not None
            shown = session.shown
        groups = shown.trace.info.layers * shown.trace.info.groups if shown else 0
        if (imposed, groups) != self._shown:
            if imposed != self._shown[0]:
                self.source.show(setup)
            self._shown = imposed, groups
            self.policy.show(setup, replaying, groups)
        self.policy.sync(setup, replaying)
        reveal(self.policy.box, not (replaying and shown and shown.built_in_policy is None))
        self.play.description = "Pause" if playing else "Play"
        self._tip.value = _tip(setup.policy) if tab == "Live" and not replaying else ""
        reveal(self.transport, tab == "Live")
        reveal(self.leave, replaying)
        reveal(self.source.model, not replaying)
        reveal(self.source.mode, not replaying and tab == "Live")
        reveal(self.source.text, not replaying and (tab != "Live" or setup.mode == "Read"))
        self.source.sync(setup, live=tab == "Live")
        self.study.sync(tab, studying, can_study)

    def _choose_tab(self, tab: str) -> None:
        self.session.play(False)
        self.session.set(tab=tab)


def _tip(policy: Policy) -> str:
    if not policy.unwrapped.position_scheme:
        return ""
    if policy.sink_count:
        return "Try it: drag Sinks to 0, and watch the perplexity."
    return "No sinks are left. Drag the slider back to see what they do."
