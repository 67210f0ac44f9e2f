"""`choose`: every kind of policy, sized to a budget and scored on the user's own texts."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from numbers import Real
from typing import Any

import numpy as np

from explorer import checks, serving
from explorer.core.checked_model import Model, require_model
from explorer.studies import trials
from explorer.studies.choosing import fitting, ranking, verdict
from explorer.studies.choosing.candidates import Finder, PolicySource, formats_from, specs_from
from explorer.studies.choosing.contest import Contest, Remarks
from explorer.studies.choosing.field import Field
from explorer.studies.choosing.questions import asked_in
from explorer.studies.choosing.result import Choice
from explorer.studies.choosing.sizing import Sizer
from explorer.studies.choosing.workload import Workload
from explorer.studies.given import Texts, given_texts
from explorer.studies.layouts import CUTS
from explorer.studies.replies import Asking
from explorer.studies.texts import Corpus, tokenized

_SHORTEST = 16  # tokens of a text


@checks.known_keywords
def choose(
    model: Model,
    texts: Texts,
    budget_mb: float | Sequence[float],
    *,
    policies: Sequence[PolicySource] | Mapping[str, PolicySource] | None = None,
    formats: Sequence[str] | None = None,
    bits: Sequence[int] | None = None,
    kv_dtype: str | None = None,
    engine: str | None = None,
    by: str | None = None,
    cut: str | None = None,
    race: bool = True,
    fit: bool = False,
    max_tokens: int | None = None,
    new_tokens: int | None = None,
    reply_tokens: int | None = None,
    template_options: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    progress: trials.Progress = None,
    on_result: Callable[[Choice], object] | None = None,
) -> Choice:
    """Find the policy to run on texts like these, with `budget_mb` for the cache.

    texts: a list, or the path of a folder, a text, or a file of rows: texts, questions or chats.
    policies: classes, or functions of a size in tokens, are sized to the budget, and tried in each
        of `formats` too. A policy object runs as it is. By default all classes, your own included.
        A dictionary of them gives each a name.
    bits: 8 and 4 name formats too: plain ones, or the engine's nearest.
    kv_dtype: the precision in which an unrounded cache's bytes are counted.
    engine: try only what this serving engine runs, and count bytes as it does.
    by: "divergence", "perplexity", "recall" or "answers". By default answers, if there are any.
    cut: "context" reads and cuts each context once, before its questions. "question" cuts after
        each question. By default, the first for rows with "questions", and the second for others.
    race: drop a candidate as soon as it is clearly behind.
    fit: also try H2O with a budget for each head. It is fitted to some of the texts, and all
        candidates are judged on the others.
    max_tokens: each text is cut to so many; by default to the model's trained length.
    new_tokens: how many are scored: by default a text's last 128, and all of a chat's replies.
    reply_tokens: the most that the model may write in one reply, with its thinking.
    template_options: for the chat template, such as {"enable_thinking": False}.
    on_result: called with the result so far, as the race goes.
    """
    budgets, specs = _budgets(budget_mb), specs_from(policies)
    server = None if engine is None else serving.engine_named(engine)
    stored = formats_from(require_model(model), formats, bits, server)
    if checks.one_of("fit", fit, (True, False)) and server:
        raise ValueError(
            f"fit cannot be used with an engine: {server.name} cannot give each head its own "
            "capacity. The drop-in model can"
        )
    if (formats or bits) and not fit and not any(spec.is_sized for spec in specs):
        raise ValueError(
            "formats and bits apply only to policies that are sized, such as Sink. One that is "
            "given with its size runs as it is: wrap it in Quantized"
        )
    checks.callback("progress", progress)
    checks.callback("on_result", on_result)
    checks.one_of("race", race, (True, False))
    if new_tokens is not None:
        checks.whole("new_tokens", new_tokens, 1)
    if by is not None:
        checks.one_of("by", by, ranking.MEASURES)
    if cut is not None:
        checks.one_of("cut", cut, CUTS)
    asking = Asking.of(model, reply_tokens, template_options)
    documents = _documents(model, texts, max_tokens, asking)
    workload = Workload(model, documents, new_tokens, asking, cut)
    by = by or ("answers" if "answers" in workload.measures else "divergence")
    if by not in workload.measures:
        lack = "no question has answers" if by == "answers" else "the texts have no room for facts"
        raise ValueError(f"policies cannot be ranked by {by}: {lack}")

    sizer = Sizer(model, workload, by, kv_dtype, server)
    cases = workload.cases
    fit_remark = ""
    if fit:
        fitted_to, cases = fitting.split(model, cases, by)
        stage = fitting.part_of(progress, 0, fitting.SHARE_OF_WORK)
        specs.append(fitting.fitted(model, fitted_to, executor, stage))
        progress = fitting.part_of(progress, fitting.SHARE_OF_WORK, 1)
        fit_remark = verdict.fitting(len(fitted_to), len(cases), len(workload.cases))
    field = Field(model, sizer, Finder(model, sizer, workload.system), specs, stored)
    unread = verdict.unread(model, documents, workload, sizer)
    remarks = Remarks(unread, fit_remark, workload.notes, workload.skipped_rows)
    contest = Contest(field, budgets, by, cases, remarks)
    return contest.run(race, executor, progress, on_result)


def _budgets(given: Any) -> dict[float, int]:
    """Megabytes to bytes, smallest first."""
    sizes = [given] if isinstance(given, Real) or np.ndim(given) != 1 or not len(given) else given
    checked = {checks.number("budget_mb", size, 1e-6, checks.MOST_MB) for size in sizes}
    return {mb: round(mb * 1e6) for mb in sorted(checked)}


def _documents(model: Model, texts: Texts, max_tokens: int | None, asking: Asking) -> Corpus:
    trained = model.trained_length
    most = trained if max_tokens is None else max_tokens
    found = tokenized(model, given_texts(texts), most, _SHORTEST, asking.template_options)
    if trained and max(len(each.ids) for each in found) > trained:
        raise ValueError(
            f"max_tokens may be at most the model's trained length of {trained:,}: past that the "
            "dense cache itself fails, and is no yardstick"
        )
    if asking.template_options and not any(x.given.messages or asked_in(x) for x in found):
        raise ValueError("template_options apply only to chats, and to rows with a question")
    return found
