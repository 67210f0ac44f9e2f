"""How a study's form becomes its arguments, and its result a finding."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from explorer import reader
from explorer.app.state import typed
from explorer.app.state.catalogue import BITS, FIELDS, STUDIES
from explorer.app.state.choices import PolicyChoices
from explorer.app.state.setup import Document, Setup
from explorer.core.policies import Sink, name_of
from explorer.studies.given import GivenText, from_rows

if TYPE_CHECKING:
    from explorer.core.runtime.model import Model


@dataclass(frozen=True, eq=False)
class StudyRequest:
    name: str
    model: str
    inputs: tuple[Any, ...] = field(repr=False)  # see `inputs_of`
    caption: str
    arguments: dict[str, Any] = field(repr=False)

    def run(self, model: "Model", progress: Callable[[float], None]) -> "Finding":
        study = getattr(import_module("explorer"), STUDIES[self.name].function)
        arguments, caption, advice = dict(self.arguments), self.caption, ""
        most = arguments["max_tokens"]
        if "texts" in arguments:
            arguments["texts"] = _given(arguments["texts"])
            arguments["max_tokens"] = min(most, model.trained_length or most)
        elif len(model.vocabulary.ids(arguments["text"], most=most + 1)) > most:
            caption += f", its first {most:,} tokens"
            advice = f" The Tokens control cut it to the first {most:,} tokens: raise that."

        if "text" in arguments:  # a visitor's text is never taken for the name of a file
            arguments["text"] = GivenText("text", arguments["text"])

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
        "texts" not in study.fields and setup.document,
        study.uses_policy and setup.policy,
        [form[each] for each in study.fields],
    )


def request(
    name: str, setup: Setup, choices: PolicyChoices, size: int, form: dict[str, Any]
) -> StudyRequest:
    study, policy, named = STUDIES[name], setup.policy, [setup.model]
    arguments = {each: _argument(each, form[each]) for each in study.fields}
    for ticks, one in (("texts", "text"), ("policies", "policy")):
        if ticks in arguments and not arguments[ticks]:
            raise ValueError(f"Tick at least one {one}")
    if "policies" in arguments and study.uses_policy:
        own = name_of(type(policy.unwrapped))
        arguments["policies"] = [
            policy if kind == own else choices.instead_of(policy, kind, size)
            for kind in arguments["policies"]
        ]
    elif "policies" in arguments:
        arguments["policies"] = list(arguments["policies"].values())
    elif study.uses_policy:
        arguments["policy"], label = policy, policy.label
        has_sinks = policy.sink_count and policy.unwrapped.position_scheme
        if study.function == "sink_profile" and not has_sinks:
            arguments["policy"] = Sink.sized(max(size, 2))
            label = f"{arguments['policy'].label} instead of {label}, as this study needs sinks"
        named.append(label)
    if "texts" in arguments:
        named.append(", ".join(document.name for document in arguments["texts"]))
    else:
        arguments["text"] = setup.document.text
        named.append(setup.document.name)
    inputs = inputs_of(name, setup, form)
    return StudyRequest(name, setup.model, inputs, " · ".join(named), arguments)


def _argument(name: str, value: Any) -> Any:
    match name:
        case "sinks" | "windows":
            return typed.wholes(FIELDS[name].label, value)
        case "budget_mb":
            return typed.megabytes(FIELDS[name].label, value)
        case "tolerance":
            return typed.real(FIELDS[name].label, value.strip().removesuffix("%")) / 100
        case "bits":
            return [BITS[each] for each in value]
        case "kv_dtype" | "engine" | "by":
            return value if value in FIELDS[name].options else None
    return value


def _given(documents: list[Document]) -> Iterator[GivenText]:
    for each in documents:
        if reader.is_json(re.sub(r" \(\d+\)$", "", each.name)):  # see `numbered`
            yield from from_rows(each.name, reader.rows_in(io.StringIO(each.text), each.name))
        else:
            yield GivenText(each.name, each.text)
