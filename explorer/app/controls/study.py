"""The form above a study. Each study shows the fields that it uses."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from explorer.app.controls.control import Control, button, choice, named
from explorer.app.controls.knobs import slider
from explorer.app.controls.source import PASTED, read_pasted
from explorer.app.state.catalogue import FIELDS, STUDIES
from explorer.app.state.session import Session
from explorer.app.state.setup import Document
from explorer.bundle import SAMPLES
from explorer.settings import Knob

_TOKENS = Knob("How much of a text is studied", least=2, slider=8192, step=2)
_TICKS = {"texts": "Texts", "policies": "Policies", "formats": "Also stored in"}
_WATCH_HELP = "On one of the texts that it was fitted to. Choose judges it on others"


def study_rows(session: Session) -> dict[str, list[Control]]:
    studies = session.studies
    fields, pick = STUDIES[studies.chosen].fields, partial(setattr, studies, "chosen")
    entries = [_field(session, name) for name in studies.fields(session.setup)]
    return {
        "studies": [choice("switch", "study", "Study", named(STUDIES), studies.chosen, pick)],
        **{name: [*_ticks(session, name)] if name in fields else [] for name in _TICKS},
        "study": [*entries, *_buttons(session)],
        "budgets": [*_budget_controls(session)],
    }


def _ticks(session: Session, field: str) -> Iterator[Control]:
    if ticks := session.studies.ticks(field, session.setup):
        yield Control("label", f"ticks.{field}", "", value=_TICKS[field])
    for name, ticked in ticks.items():
        act = partial(session.studies.tick, field, name)
        contents = session.page_state.documents[name].contents if field == "texts" else ""
        label = f"{name} ({contents})" if contents else name
        yield Control("tick", f"{field}.{name}", label, act, ticked, name=name)
        if field == "texts" and name not in SAMPLES.values():
            yield _remover(session, name)


def _remover(session: Session, name: str) -> Control:
    def remove(_: None) -> None:
        session.studies.remove_text(name)
        if session.setup.document.name == name:
            session.change(document=Document.sample())

    words = f"Remove {name}"
    more: dict[str, Any] = {"name": words, "help": words, "disabled": session.replaying}
    return Control("button", f"remove.{name}", "×", remove, look="remove", heir="Run study", **more)


def _field(session: Session, name: str) -> Control:
    values, (label, first, options) = session.studies.values, FIELDS[name]

    def keep(value: str | int) -> None:
        values[name] = _TOKENS.check(label, value) if name == "max_tokens" else value

    if name == "max_tokens":
        return slider(name, label, _TOKENS, values[name], keep)
    if name == "kind":
        kinds = named(session.studies.kinds_for_one_head())
        return choice("select", name, label, kinds, values[name], keep)
    if isinstance(first, bool):
        return Control("tick", name, label, keep, values[name])
    if options:
        return choice("select", name, label, named([first, *options]), values[name], keep)
    return Control("word", name, label, keep, values[name])


def _budget_controls(session: Session) -> Iterator[Control]:
    """They work on the result of Budgets by head, and so never wait for the model."""
    if (on_show := session.studies.budgets_on_show()) is None:
        return
    finding, tokens = on_show
    least, *_, most = finding.result.sizes.tolist()
    knob = Knob("Keys that a head holds on average", least=least, most=most, slider=most)

    def move(to: int) -> None:
        session.studies.mean_budget = knob.check("Mean budget", to)

    yield slider("mean_budget", "Mean budget", knob, tokens, move)
    watch = partial(session.watch_fitted, finding, tokens)
    yield button("Open beside even budgets", watch, look="primary", help=_WATCH_HELP)
    yield Control("errand", "fitted", "Download the policy", value="fitted")


def _buttons(session: Session) -> Iterator[Control]:
    def start(pasted: str | None) -> None:
        if pasted is not None:
            read_pasted(session, pasted)
        session.start_study()

    busy = bool(session.studies.running or session.study_hindrance)
    yield Control(
        "button", "Run study", "Run study", start, look="primary", takes=PASTED, disabled=busy
    )
    yield button("Cancel", session.studies.cancel, disabled=not session.studies.running)
