"""How a study's form becomes its arguments, and its result a finding."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from explorer import checks
from explorer.app.state import typed
from explorer.app.state.catalogue import FIELDS, ROWS_CUT, STUDIES, in_the_forms_words
from explorer.app.state.choices import PolicyChoices
from explorer.app.state.passages import as_studied
from explorer.app.state.setup import SHORTER_PROMPT, Document, Setup, is_own
from explorer.policies import Dense, Policy, Sink, name_of
from explorer.policies.base import ENDLESS
from explorer.studies.layouts import CUTS, GivenText

if TYPE_CHECKING:
    from explorer.core.checked_model import Model

# Where a field and its argument differ in name.
_KEYWORDS = {"each": "by", "kind": "policy", ROWS_CUT: "cut"}


@dataclass(frozen=True)
class StudyRequest:
    """All that a study's result depends on, so equal requests have equal results."""

    name: str
    model: str
    caption: str
    arguments: dict[str, Any] = field(repr=False)
    code: tuple[Any, ...] = field(repr=False)  # the state of the model, and of the user's policies
    row: int | None = None  # the only one of the text's rows that is studied

    def run(
        self, model: "Model", progress: Callable[[float], None], show: Callable[["Finding"], None]
    ) -> None:
        """`show` is given the finding, and before that any that the study has so far."""
        study = getattr(import_module("explorer"), STUDIES[self.name].function)
        arguments, caption, advice = dict(self.arguments), self.caption, ""
        most = min(arguments.get("max_tokens", ENDLESS), model.trained_length or ENDLESS)
        documents = arguments.get("texts") or [arguments["text"]]
        texts = [row for document in documents for row in document.all_rows]
        if self.row is not None and not all(text.fault for text in texts):
            texts = [documents[0].rows[self.row]]
        reading, is_cut = _longest_reading(model, documents, texts, most, "texts" in arguments)
        if "texts" in arguments:
            arguments |= {"texts": texts, "max_tokens": most}
        elif "lengths" in arguments:
            del arguments["text"]
            arguments["haystack"] = texts
        else:
            arguments["text"], most = texts, arguments["max_tokens"]
            if is_cut and reading.length == most:
                caption += f", its first {most:,} tokens"
                advice = f" The Tokens control cut it to the first {most:,} tokens: raise that."

        def explained(words: str) -> str:
            length = FIELDS["lengths" if "lengths" in arguments else "max_tokens"].label
            words = in_the_forms_words(words)
            words = words.replace(SHORTER_PROMPT, f"choose a lower number for “{length}”")
            return f"{words.rstrip('.')}.{advice}" if "too short" in words else words

        def found(result: Any) -> None:
            show(Finding(self, model.name, result, explained(result.summary), caption, reading))

        if "on_result" in inspect.signature(study).parameters:
            arguments["on_result"] = found
        try:
            found(study(model, **arguments, progress=progress))
        except ValueError as error:
            raise ValueError(explained(str(error))) from error


class Reading(NamedTuple):
    """One of the texts that were studied."""

    document: Document
    row: int
    prompt: int
    length: int  # the tokens that were read, with the prompt
    turns: list[tuple[int, int]]  # if one chat was studied: where each `Speaker` begins


@dataclass(frozen=True, eq=False)
class Finding:
    request: StudyRequest
    model: str  # as a trace names it
    result: Any
    summary: str
    caption: str
    reading: Reading


def request(
    name: str, setup: Setup, choices: PolicyChoices, size: int, form: dict[str, Any]
) -> StudyRequest:
    study, named = STUDIES[name], [setup.model]
    policy = choices.as_defined(setup.policy) if study.uses_policy else setup.policy
    arguments = {_KEYWORDS.get(x, x): _argument(x, form[x]) for x in study.fields}
    for ticks, one in (("texts", "text"), ("policies", "policy")):
        if ticks in arguments and not arguments[ticks]:
            raise ValueError(f"Tick at least one {one}")
    runs_own = False
    if "policies" in arguments and study.uses_policy:
        compared = _compared(policy, arguments["policies"], choices, size)
        arguments["policies"], runs_own = compared, any(map(is_own, compared))
        named.append(", ".join(each.label for each in compared))
    elif "policies" in arguments:
        arguments["policies"] = kinds = [choices.kind(each) for each in arguments["policies"]]
        runs_own = not all(kind.is_built_in() for kind in kinds)
    elif "kind" in study.fields:
        arguments["policy"] = kind = choices.kind(form["kind"])
        named.append(form["kind"])
        runs_own = not kind.is_built_in()
    elif study.uses_policy:
        arguments["policy"], label = policy, policy.label
        has_sinks = policy.rules.sinks and policy.rules.positions
        if study.function == "sink_profile" and not has_sinks:
            arguments["policy"] = Sink.sized(max(size, 2))
            label = f"{arguments['policy'].label} instead of {label}, as this study needs sinks"
        named.append(label)
        runs_own = is_own(arguments["policy"])
    if "texts" in arguments:
        named.append(", ".join(document.name for document in arguments["texts"]))
        arguments["texts"] = as_studied(arguments["texts"])
    else:
        arguments["text"] = setup.document
        named.append(setup.text.name if study.takes_one_row else setup.document.name)
    code = setup.model_key, setup.epoch if runs_own else None
    row = setup.row if study.takes_one_row else None
    return StudyRequest(name, setup.model, " · ".join(named), arguments, code, row)


def _compared(policy: Policy, names: list[str], choices: PolicyChoices, size: int) -> list[Policy]:
    """Return the ticked policies, sized and stored as `policy` is. Dense is never rounded."""
    compared: list[Policy] = []
    for name in names:
        if name == name_of(Dense) and policy != Dense():
            compared.append(Dense())
        if name == name_of(type(policy.unwrapped)):
            compared.append(policy)
        elif name != name_of(Dense):
            compared.append(choices.instead_of(policy, name, size))
    return compared


def _longest_reading(
    model: "Model", documents: list[Document], texts: list[GivenText], most: int, is_choice: bool
) -> tuple[Reading, bool]:
    """The longest text is the one from which a policy evicts most. Also whether it was cut."""
    from explorer.app.state.row_tokens import tokens_of_row  # these import torch
    from explorer.studies.choosing.workload import reading_of
    from explorer.studies.texts import tokenized

    corpus = tokenized(model, texts, most)
    scorable = [each for each in corpus if each.awaits_reply or len(each.scored(2))]
    text = max(scorable or corpus, key=lambda each: len(each.ids))
    document = next(each for each in documents if text.given in each.rows)
    is_one_chat = text.given.messages and len(texts) == 1
    turns = tokens_of_row(model, text.given).turns if is_one_chat else []
    prompt = reading_of(text).prompt if is_choice else len(text.ids) // 2
    row = document.rows.index(text.given)
    return Reading(document, row, prompt, len(text.ids), turns), text.is_cut


def _argument(name: str, value: Any) -> Any:
    if name in ("cut", ROWS_CUT):
        return next((cut for cut, words in CUTS.items() if words == value), None)
    match name:
        case "sinks" | "windows" | "lengths":
            return typed.wholes(FIELDS[name].label, value)
        case "depths":
            return typed.percentages(FIELDS[name].label, value)
        case "trials":
            return typed.whole(FIELDS[name].label, value)
        case "budget_mb":
            return typed.megabytes(FIELDS[name].label, value)
        case "tolerance":
            share = typed.real(FIELDS[name].label, value.strip().removesuffix("%"))
            return checks.number(FIELDS[name].label, share, 0) / 100
        case "tokens":
            return typed.indices(FIELDS[name].label, value)
        case "kv_dtype" | "engine" | "by":
            return value if value in FIELDS[name].options else None
    return value
