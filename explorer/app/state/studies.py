"""The Studies tab: its form, the study that is running, and each study's last finding."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from explorer.app.state.catalogue import FIELDS, HEAD_BUDGETS, ROWS_CUT, STUDIES
from explorer.app.state.choices import PolicyChoices
from explorer.app.state.page_state import PageState
from explorer.app.state.request import Finding, StudyRequest, request
from explorer.app.state.setup import Document, Setup
from explorer.bundle import SAMPLES
from explorer.policies import PerHead, is_slow, name_of
from explorer.policies.formats import USUAL
from explorer.policies.per_head import maker_of
from explorer.serving import ENGINES

_TRIAL_SIZE = 256


class Studies:
    def __init__(self, choices: PolicyChoices, page_state: PageState) -> None:
        self._choices, self._page_state = choices, page_state
        self.chosen = next(iter(STUDIES))
        self.values = {name: each.first for name, each in FIELDS.items()}
        self.running: StudyRequest | None = None
        self.share = 0.0
        self.findings: dict[str, Finding] = {}
        self.ticked: dict[tuple[str, str, str], bool] = {}  # by study, field and name
        self.mean_budget: int | None = None  # in keys, once its slider has been moved

    def ticks(self, field: str, setup: Setup) -> dict[str, bool]:
        """The texts, policies or formats that the study offers, and whether each takes part."""
        study, kinds = STUDIES[self.chosen], self._choices.kinds
        if field == "texts":
            offered = list(self._page_state.documents)
            samples = tuple(SAMPLES.values())  # with which a passage's name begins too
            usual = [name for name in offered if not name.startswith(samples)] or [*samples]
        elif field == "formats":
            engine = ENGINES.get(self.values["engine"])
            offered = engine.formats if engine else [*USUAL, "fp8_e4m3", "8 bits", "4 bits"]
            usual = offered if engine else offered[:1]
        elif study.uses_policy:
            in_use = name_of(type(setup.policy.unwrapped))
            offered = [*kinds, in_use]
            usual = [*study.ticked, in_use]
        else:
            offered = [x for x, kind in kinds.items() if not is_slow(kind) and kind is not PerHead]
            usual = [*study.ticked, *(name for name in kinds if not kinds[name].is_built_in())]
        return {name: self.ticked.get(self._key(field, name), name in usual) for name in offered}

    def fields(self, setup: Setup) -> list[str]:
        """Return the names of the chosen study's fields that are on show, without the ticks."""
        names = [name for name in STUDIES[self.chosen].fields if name in FIELDS]
        if ROWS_CUT in names and not any(text.has_contexts for text in self._texts(setup)):
            names.remove(ROWS_CUT)
        return names

    def kinds_for_one_head(self) -> list[str]:
        """Return the names of the policies that a head can run with a budget of its own."""
        names = []
        for name, kind in self._choices.kinds.items():
            with suppress(Exception):  # a user's class may raise anything
                maker_of(kind)(_TRIAL_SIZE)
                names.append(name)
        return names

    def budgets_on_show(self) -> tuple[Finding, int] | None:
        """Return that study's finding if it is the chosen one, and the mean budget for it."""
        finding = self.findings.get(HEAD_BUDGETS)
        if finding is None or self.chosen != HEAD_BUDGETS:
            return None
        budgets = finding.result
        tokens = self.mean_budget or budgets.usual_tokens
        return finding, int(min(max(tokens, budgets.sizes[0]), budgets.sizes[-1]))

    def tick(self, field: str, name: str, ticked: bool) -> None:
        self.ticked[self._key(field, name)] = ticked

    def remove_text(self, name: str) -> None:
        del self._page_state.documents[name]
        self.ticked.pop(self._key("texts", name), None)

    def start(self, setup: Setup, size: int) -> None:
        self.running = self._request(setup, size)
        self.share = 0.0

    def cancel(self) -> None:
        self.running = None

    def mark_stopped(self, name: str) -> None:
        """Once a study no longer runs, a finding that it left unfinished says so."""
        finding = self.findings.get(name)
        if finding and hasattr(finding.result, "stopped"):
            stopped = finding.result.stopped()
            if stopped is not finding.result:
                self.findings[name] = replace(finding, result=stopped, summary=stopped.summary)

    def is_outdated(self, setup: Setup, size: int) -> bool:
        """Whether Run study would now compute something else than the chosen study's finding."""
        if (finding := self.findings.get(self.chosen)) is None:
            return False
        try:
            return setup.is_unchecked or finding.request != self._request(setup, size)
        except Exception:  # from the form, or from a user's policy; Run study reports it
            return True

    def _key(self, field: str, name: str) -> tuple[str, str, str]:
        """All studies share the ticks of texts."""
        return "" if field == "texts" else self.chosen, field, name

    def _request(self, setup: Setup, size: int) -> StudyRequest:
        return request(self.chosen, setup, self._choices, size, self._form(setup))

    def _form(self, setup: Setup) -> dict[str, Any]:
        """A field that is not on show has its first value."""
        return {
            **{name: field.first for name, field in FIELDS.items()},
            **{name: self.values[name] for name in self.fields(setup)},
            "texts": self._texts(setup),
            "policies": self._ticked("policies", setup),
            "formats": self._ticked("formats", setup),
        }

    def _texts(self, setup: Setup) -> list[Document]:
        return [self._page_state.documents[name] for name in self._ticked("texts", setup)]

    def _ticked(self, field: str, setup: Setup) -> list[str]:
        return [name for name, on in self.ticks(field, setup).items() if on]
