"""The form above a study. Each study shows the fields that it uses."""

from collections.abc import Iterator
from functools import partial

from explorer.app.controls.control import Control, button, choice, named
from explorer.app.controls.knobs import slider
from explorer.app.controls.source import PASTED, read_pasted
from explorer.app.state.catalogue import FIELDS, STUDIES
from explorer.app.state.session import Session
from explorer.core.settings import Knob

_TOKENS = Knob("How much of the text is studied", least=2, slider=8192, step=2)


def study_picker(session: Session) -> Control:
    pick = partial(setattr, session.studies, "chosen")
    return choice("switch", "study", "Study", named(STUDIES), session.studies.chosen, pick)


def study_controls(session: Session) -> Iterator[Control]:
    studies = session.studies

    def keep(name: str, value: str | int) -> None:
        studies.values[name] = _TOKENS.check("Tokens", value) if name == "max_tokens" else value

    def start(pasted: str | None) -> None:
        if pasted is not None and STUDIES[studies.chosen].reads_text:
            read_pasted(session, pasted)
        session.start_study()

    for name in STUDIES[studies.chosen].fields:
        if name == "policies":
            for policy, ticked in studies.ticks(session.setup).items():
                yield Control(
                    "tick", f"tick.{policy}", policy, partial(studies.tick, policy), ticked
                )
            continue
        label, value, act = FIELDS[name][0], studies.values[name], partial(keep, name)
        if name == "max_tokens":
            yield slider(name, label, _TOKENS, value, act)
        else:
            yield Control("word", name, label, act, value)
    busy = bool(studies.running or session.study_hindrance)
    yield Control(
        "button", "Run study", "Run study", start, look="primary", takes=PASTED, disabled=busy
    )
    yield button("Cancel", studies.cancel, disabled=not studies.running)
