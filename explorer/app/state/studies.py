"""The Studies tab: its form, the study that is running, and each study's last finding."""

from typing import Any

from explorer.app.state import catalogue
from explorer.app.state.catalogue import FIELDS, STUDIES, Finding, StudyRequest
from explorer.app.state.choices import PolicyChoices
from explorer.app.state.setup import Setup
from explorer.core.policies import name_of


class Studies:
    def __init__(self, choices: PolicyChoices) -> None:
        self._choices = choices
        self.chosen = next(iter(STUDIES))
        self.values = {name: value for name, (_, value) in FIELDS.items()}
        self.running: StudyRequest | None = None
        self.share = 0.0
        self.findings: dict[str, Finding] = {}
        self._ticks: dict[tuple[str, str], bool] = {}  # by study and policy, where the user chose

    def ticks(self, setup: Setup) -> dict[str, bool]:
        """The policies that the chosen study offers, and whether each takes part."""
        usual = {*STUDIES[self.chosen].ticked, name_of(type(setup.policy.unwrapped))}
        return {
            name: self._ticks.get((self.chosen, name), name in usual)
            for name in self._choices.kinds
            # In Recall that would take a pass over the window for each token of each trial.
            if (self.chosen, name) != ("Recall", "Recompute")
        }

    def tick(self, policy: str, ticked: bool) -> None:
        self._ticks[self.chosen, policy] = ticked

    def start(self, setup: Setup, size: int) -> None:
        request = catalogue.request(self.chosen, setup, self._choices, size, self._form(setup))
        self.running, self.share = request, 0.0

    def cancel(self) -> None:
        self.running = None

    def is_outdated(self, setup: Setup) -> bool:
        """Whether the chosen study's finding came from other inputs than those now set."""
        finding = self.findings.get(self.chosen)
        now = finding and catalogue.inputs_of(self.chosen, setup, self._form(setup))
        return finding is not None and finding.request.inputs != now

    def _form(self, setup: Setup) -> dict[str, Any]:
        ticked = [name for name, on in self.ticks(setup).items() if on]
        return {**self.values, "policies": ticked}
