"""The studies that the page offers, and how its form becomes their arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from explorer.app.state import typed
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
    uses_policy: bool = True

    @property
    def reads_text(self) -> bool:
        return "max_tokens" in self.fields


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
        uses_policy=False,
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
# The form's fields, with their labels and first values.
FIELDS: dict[str, tuple[str, Any]] = {
    "sinks": ("Sink counts", "0, 1, 4"),
    "windows": ("Window sizes", "32, 64, 128"),
    "distances": ("Distances", "16, 40, 96, 192"),
    "tolerance": ("Within % of dense", "10"),
    "max_tokens": ("Tokens", 768),
}


@dataclass(frozen=True, eq=False)
class StudyRequest:
    name: str
    model: str
    inputs: tuple[Any, ...] = field(repr=False)  # see `inputs_of`
    caption: str
    arguments: dict[str, Any] = field(repr=False)

    def run(self, model: "Model", progress: Callable[[float], None]) -> "Finding":
        module, name = STUDIES[self.name].home.split(".")
        study = getattr(import_module(f"explorer.studies.{module}"), name)
        arguments, caption, advice = dict(self.arguments), self.caption, ""
        if "text" in arguments:
            ids = arguments["text"] = model.vocabulary.ids(arguments["text"])
            if (most := arguments["max_tokens"]) < len(ids):
                part = f"the first {most:,} of its {len(ids):,} tokens"
                caption += f", {part}"
                advice = f" The Tokens control cut it to {part}: raise that."

        def explained(words: str) -> str:
            return f"{words.rstrip('.')}.{advice}" if "too short" in words else words

        try:
            result = study(model, **arguments, progress=progress)
        except ValueError as error:
            raise ValueError(explained(str(error))) from error
        return Finding(self, result, explained(result.summary), caption)


@dataclass(frozen=True, eq=False)
class Finding:
    request: StudyRequest
    result: Any
    summary: str
    caption: str


def inputs_of(name: str, setup: Setup, form: dict[str, Any]) -> tuple[Any, ...]:
    """All that a study's result depends on. When this changes, the result is out of date."""
    study = STUDIES[name]
    return (
        setup.model,
        study.reads_text and setup.document,
        study.uses_policy and setup.policy,
        [form[each] for each in study.fields],
    )


def request(
    name: str, setup: Setup, choices: PolicyChoices, size: int, form: dict[str, Any]
) -> StudyRequest:
    study, policy, named = STUDIES[name], setup.policy, [setup.model]
    arguments = {each: form[each] for each in study.fields}
    for each in {"sinks", "windows", "distances"} & set(arguments):
        arguments[each] = typed.wholes(FIELDS[each][0], arguments[each])
    if "tolerance" in arguments:
        share = arguments["tolerance"].strip().removesuffix("%")
        arguments["tolerance"] = typed.real(FIELDS["tolerance"][0], share) / 100
    if "policies" in arguments:
        own = name_of(type(policy.unwrapped))
        arguments["policies"] = [
            policy if each == own else choices.instead_of(policy, each, size)
            for each in arguments["policies"]
        ]
        if not arguments["policies"]:
            raise ValueError("Tick at least one policy")
    elif study.uses_policy:
        arguments["policy"], label = policy, policy.label
        if name == "Why sinks form" and not (
            policy.sink_count and policy.unwrapped.position_scheme
        ):
            arguments["policy"] = Sink.sized(max(size, 2))
            label = f"{arguments['policy'].label} instead of {label}, as this study needs sinks"
        named.append(label)
    if study.reads_text:
        arguments["text"] = setup.document.text
        named.append(setup.document.name)
    inputs = inputs_of(name, setup, form)
    return StudyRequest(name, setup.model, inputs, " · ".join(named), arguments)
