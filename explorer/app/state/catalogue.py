"""The studies that the page offers, and how its forms become their arguments."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from explorer.app.state.choices import PolicyChoices
from explorer.app.state.setup import Setup
from explorer.core.policies import Sink, name_of

if TYPE_CHECKING:
    from explorer.core.runtime.model import Model


@dataclass(frozen=True)
class Study:
    home: str  # module.function, in explorer.studies
    question: str
    fields: tuple[str, ...]  # of the form
    ticked: tuple[str, ...] = ()  # policies


STUDIES = {
    "Compare": Study(
        "compare.compare",
        "Which policy predicts this text best, at the cache size set above, and at what cost? "
        "Window only keeps the newest tokens; Recompute reads them afresh for every token.",
        ("policies", "max_tokens"),
        ("Sink", "Window", "Dense", "Recompute"),
    ),
    "Eviction cost": Study(
        "eviction.eviction_cost",
        "What would the dense model have looked at, among the tokens that this policy evicted?",
        ("max_tokens",),
    ),
    "Sweep": Study(
        "sweep.sweep",
        "What is the smallest cache that is good enough for this text? "
        "Click a cell to set the sliders.",
        ("sinks", "windows", "tolerance", "max_tokens"),
    ),
    "Recall": Study(
        "recall.recall",
        "A password is planted and asked for later. Do sinks give the model a longer memory? "
        "Does DuoAttention, in which a few heads keep everything?",
        ("policies", "distances"),
        ("Sink", "Window", "Dense", "DuoAttention"),
    ),
    "Why sinks form": Study(
        "profile.sink_profile",
        "Which layers lean on the first tokens, what marks their keys and values, "
        "and does it matter what those tokens say?",
        ("max_tokens",),
    ),
}


@dataclass(frozen=True, eq=False)
class StudyRequest:
    tab: str
    caption: str  # what it was run on, since the controls may have moved since
    arguments: dict[str, Any] = field(repr=False)

    def run(self, model: "Model", progress: Callable[[float], None]) -> Any:
        module, name = STUDIES[self.tab].home.split(".")
        study = getattr(import_module(f"explorer.studies.{module}"), name)
        return study(model, **self.arguments, progress=progress)


def request(
    tab: str, setup: Setup, choices: PolicyChoices, size: int, form: dict[str, Any]
) -> StudyRequest:
    arguments = {name: form[name] for name in STUDIES[tab].fields}
    for name in {"sinks", "windows", "distances"} & set(arguments):
        arguments[name] = _numbers(name, arguments[name])
    if "tolerance" in arguments:
        arguments["tolerance"] /= 100
    if "policies" in arguments:
        own = name_of(type(setup.policy.unwrapped))
        arguments["policies"] = [
            setup.policy if name == own else choices.instead_of(setup.policy, name, size)
            for name in arguments["policies"]
        ]
        if not arguments["policies"]:
            raise ValueError("Tick at least one policy")
    if tab == "Eviction cost":
        arguments["policy"] = setup.policy
    if tab == "Why sinks form":
        usable = setup.policy.sink_count and setup.policy.unwrapped.position_scheme
        arguments["policy"] = setup.policy if usable else Sink.sized(max(size, 2))
    if tab == "Recall":
        return StudyRequest(tab, setup.model, arguments)
    caption = f"{setup.model} · {setup.document.name}"
    return StudyRequest(tab, caption, {"text": setup.document.text, **arguments})


def _numbers(name: str, text: str) -> list[int]:
    parts = [part for part in re.split(r"[,;\s]+", text) if part]
    if not parts or not all(re.fullmatch(r"[0-9]{1,4}", part) for part in parts):
        raise ValueError(f"{name} must be whole numbers below 10000, such as 16, 32, 64")
    return [int(part) for part in parts]
