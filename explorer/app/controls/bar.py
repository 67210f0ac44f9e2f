"""All of the ipywidgets controls, laid out above the screen."""

import ipywidgets as w

from explorer.app.controls.form import Form, line, reveal, styled
from explorer.app.controls.knobs import Knobs
from explorer.app.controls.source import SourceControls
from explorer.app.controls.study import StudyControls
from explorer.app.state.catalogue import STUDIES
from explorer.app.state.session import Session
from explorer.core.policies import POLICIES, Policy, PromptPolicy, Sink


class Controls(Form):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._imposed = -1
        self.source, self.study = SourceControls(session), StudyControls(session)
        self._knobs = Knobs(session, "policy")
        self.policy = self.watch(
            w.Dropdown(description="Policy", options=list(POLICIES)), session.choose_policy
        )
        self.prompt_tokens = self.watch(
            w.IntSlider(min=8, max=2048, description="Prompt", tooltip="Tokens read as the prompt"),
            lambda tokens: session.change(prompt_tokens=tokens),
        )
        self.tab = self.watch(w.ToggleButtons(options=["Live", *STUDIES]), self._choose_tab)
        self.play = self.button("Play", lambda: session.play(not session.playing), "Space bar")
        self._transport = line(
            self.button("Reset", session.reset, "Go to the first token"),
            self.button("Back", lambda: session.step(-1), "Left arrow"),
            self.button("Step", lambda: session.step(1), "Right arrow"),
            styled(self.play, "sx-primary"),
            name="sx-transport",
        )
        self._leave = self.button("Leave the saved run", lambda: session.change(imposed=True))
        self._tip = styled(w.Label(), "sx-tip")
        title = styled(w.Label("Sink Explorer"), "sx-title")
        settings = self.policy, self._knobs.box, styled(self.prompt_tokens, "sx-short")
        self.lines = [
            styled(line(title, styled(self.tab, "sx-tabs")), "sx-header"),
            line(*self.source.header, self._leave, self._tip),
            *self.source.lines,
            line(*settings, self._transport),
            self.study.box,
        ]
        self.sync()

    def sync(self) -> None:
        session = self.session
        with session.lock:
            setup, imposed, replaying = session.setup, session.imposed, session.replaying
            tab, playing, studying = session.tab, session.playing, session.study is not None
            can_study = not replaying and session.shown_setup is not None
        if imposed != self._imposed:
            self._imposed = imposed
            self.source.show(setup)
            self._knobs.show(setup.policy, disabled=replaying)
            with self.writing():
                self.policy.value, self.policy.disabled = type(setup.policy).__name__, replaying
                self.prompt_tokens.value = setup.prompt_tokens
        self.play.description = "Pause" if playing else "Play"
        self._tip.value = _tip(setup.policy) if tab == "Live" and not replaying else ""
        prompted = isinstance(setup.policy, PromptPolicy) and setup.mode == "Read"
        reveal(self.prompt_tokens, prompted and not replaying)
        reveal(self._transport, tab == "Live")
        reveal(self._leave, replaying)
        reveal(self.source.model, not replaying)
        reveal(self.source.mode, not replaying and tab == "Live")
        reveal(self.source.text, not replaying and (tab != "Live" or setup.mode == "Read"))
        self.source.sync(setup, live=tab == "Live")
        self.study.sync(tab, studying, can_study)

    def _choose_tab(self, tab: str) -> None:
        self.session.play(False)
        self.session.set(tab=tab)


def _tip(policy: Policy) -> str:
    if not isinstance(policy, Sink):
        return ""
    if policy.sinks:
        return "Try it: drag Sinks to 0, and watch the perplexity."
    return "No sinks are left. Drag the slider back to see what they do."
