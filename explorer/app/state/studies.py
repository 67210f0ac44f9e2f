"""The Studies tab: its form, the study that is running, and each study's last finding."""

from typing import Any

from explorer.app.state.catalogue import BITS, FIELDS, STUDIES
from explorer.app.state.choices import PolicyChoices
from explorer.app.state.desk import Desk
from explorer.app.state.request import Finding, StudyRequest, inputs_of, request
from explorer.app.state.setup import Setup
from explorer.bundle import SAMPLES
from explorer.core.policies import name_of


class Studies:
    def __init__(self, choices: PolicyChoices, desk: Desk) -> None:
        self._choices, self._desk = choices, desk
        self.chosen = next(iter(STUDIES))
        self.values = {name: each.first for name, each in FIELDS.items()}
        self.running: StudyRequest | None = None
        self.share = 0.0
        self.findings: dict[str, Finding] = {}
        self._ticks: dict[tuple[str, str, str], bool] = {}  # where the user chose

    def ticks(self, field: str, setup: Setup) -> dict[str, bool]:
        """The texts, policies or bits that the chosen study offers, and whether each takes part."""
        study, kinds = STUDIES[self.chosen], self._choices.kinds
        if field == "texts":
            offered = list(self._desk.documents)
            usual = [name for name in offered if name not in SAMPLES.values()] or offered
        elif field == "bits":
            offered, usual = list(BITS), ["8 bits"]
        elif study.uses_policy:
            offered, usual = list(kinds), [*study.ticked, name_of(type(setup.policy.unwrapped))]
        else:
            offered = [name for name in kinds if not kinds[name].is_slow]
            usual = [*study.ticked, *(name for name in kinds if not kinds[name].is_built_in())]
        return {
            name: self._ticks.get((self.chosen, field, name), name in usual) for name in offered
        }

    def tick(self, field: str, name: str, ticked: bool) -> None:
        self._ticks[self.chosen, field, name] = ticked

    def start(self, setup: Setup, size: int) -> None:
        self.running = request(self.chosen, setup, self._choices, size, self._form(setup))
        self.share = 0.0

    def cancel(self) -> None:
        self.running = None

    def is_outdated(self, setup: Setup) -> bool:
        """Whether the chosen study's finding came from other inputs than those now set."""
        finding = self.findings.get(self.chosen)
        now = finding and inputs_of(self.chosen, setup, self._form(setup))
        return finding is not None and finding.request.inputs != now

    def _form(self, setup: Setup) -> dict[str, Any]:
        texts, policies, bits = (
            [name for name, on in self.ticks(field, setup).items() if on]
            for field in ("texts", "policies", "bits")
        )
        return self.values | {
            "texts": [self._desk.documents[name] for name in texts],
            "policies": {name: self._choices.kinds[name] for name in policies},
            "bits": bits,
        }
