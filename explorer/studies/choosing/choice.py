"""`choose`: every kind of policy, sized to a budget and scored on the user's own texts."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks, serving
from explorer.core import limits
from explorer.core.checked_model import Model, require_model
from explorer.plots.choice import choice_figure
from explorer.policies import Dense, Policy
from explorer.policies.quantized import BITS
from explorer.studies import base, trials
from explorer.studies.choosing import ranking, tables, verdict
from explorer.studies.choosing.ranking import Measured
from explorer.studies.choosing.sizing import Candidate, PolicySpec, Sizer, specs_from
from explorer.studies.choosing.workload import Workload
from explorer.studies.given import Texts, given_texts
from explorer.studies.texts import Tokenized, tokenized
from explorer.words import size_text

_SHORTEST = 16  # tokens of a text


@dataclass(repr=False, eq=False)
class Choice(base.Result):
    summary: str
    best: Policy  # within the largest budget
    best_by_budget: dict[float, Policy]  # by megabytes
    policies: dict[str, Policy]  # all that were measured, by their label in the table
    left_out: dict[str, str]  # why a kind was not
    facts: pd.DataFrame  # policy, document, depth, distance, recalled
    replies: pd.DataFrame  # policy, document, reply, score
    _table: pd.DataFrame
    _families: list[str]

    def to_frame(self) -> pd.DataFrame:
        """One row per policy: Dense first, then by budget, the best first."""
        return self._table.copy()

    def figure(self) -> Figure:
        table = self._table.assign(family=self._families)
        return choice_figure(table, self.facts, several=len(self.best_by_budget) > 1)


@checks.known_keywords
def choose(
    model: Model,
    texts: Texts,
    budget_mb: float | Sequence[float],
    *,
    policies: Sequence[PolicySpec] | None = None,
    bits: Sequence[int] = BITS,
    kv_dtype: str | None = None,
    engine: str | None = None,
    by: str | None = None,
    max_tokens: int | None = None,
    new_tokens: int = 128,
    executor: Executor | None = None,
    progress: trials.Progress = None,
) -> Choice:
    """Find the policy to run on texts like these, with `budget_mb` for the cache.

    texts: a list, or the path of a folder, a text, or a JSON Lines file whose rows have "text",
        and may have "question" and "answers".
    policies: classes, or functions of a size in tokens, are sized to the budget, and tried at each
        of `bits` too. A policy object runs as it is. By default all classes, your own included.
    kv_dtype: the precision in which an unquantized cache's bytes are counted.
    engine: try only what this serving engine runs; see `serving_options`.
    by: rank by "perplexity", "recall" or "answers". By default answers, if there are questions.
    max_tokens: each text is cut to so many; by default to the model's trained length.
    new_tokens: the end of each text, which is scored. What comes before it is the prompt.
    """
    budgets, specs, widths = _budgets(budget_mb), specs_from(policies), _widths(bits)
    checks.whole("new_tokens", new_tokens, 1)
    if by is not None:
        checks.one_of("by", by, ranking.MEASURES)
    workload = Workload(model, _documents(model, texts, max_tokens), new_tokens)
    by = by or ("answers" if workload.asked else "perplexity")
    if by not in workload.measures:
        lack = "no text has a question" if by == "answers" else "the texts have no room for facts"
        raise ValueError(f"policies cannot be ranked by {by}: {lack}")

    sizer = Sizer(model, workload.trials, kv_dtype, engine)
    sized = [x for size in budgets.values() for x in sizer.candidates(specs, widths, size)]
    if not sized:
        raise _nothing_fits(sizer.left_out)
    dense, *_ = entries = _measure(model, sized, sizer, workload, executor, progress)
    fitting = {mb: [x for x in entries if x.cache_bytes <= size] for mb, size in budgets.items()}
    best = {mb: ranking.leader(pool, by) for mb, pool in fitting.items() if pool}
    left_out = {x: why for x, why in sizer.left_out.items() if all(x != c.family for c in sized)}
    for entry in entries[1:]:
        if entry.cache_bytes > max(budgets.values()):
            left_out[entry.label] = f"it grew to {size_text(entry.cache_bytes)} as it ran"
    if not best:
        raise _nothing_fits(left_out)

    winner = best[max(best)].policy
    findings = [verdict.at_budget(budgets[x], fitting[x], dense, by, workload) for x in budgets]
    method = [*verdict.method(by, workload, sizer.kv_dtype, model.dtype)]
    if missing := [name for name in left_out if name != dense.label]:
        method.append(f"Left out, as too large or unable to run: {'; '.join(missing)}.")
    stale = base.stale_note(model, (entry.policy for entry in entries))
    paragraphs = [
        *findings,
        " ".join(verdict.doubts(dense, by, workload)),
        str(serving.serving_options(winner, engine, model)) if engine else "",
        base.paragraph(*method, stale, *limits.describe(model.anatomy)),
    ]
    rows = tables.policy_rows(dense, fitting, by, workload.measures)
    return Choice(
        summary="\n".join(filter(None, paragraphs)),
        best=winner,
        best_by_budget={mb: entry.policy for mb, entry in best.items()},
        policies={entry.label: entry.policy for entry in rows},
        left_out=left_out,
        facts=tables.facts(list(rows), workload),
        replies=tables.replies(list(rows), workload),
        _table=pd.DataFrame(rows.values()),
        _families=[entry.family for entry in rows],
    )


def _budgets(given: Any) -> dict[float, int]:
    """Megabytes to bytes, smallest first."""
    listed = [given] if isinstance(given, Real) or np.ndim(given) != 1 or not len(given) else given
    sizes = sorted({checks.number("budget_mb", each, 1e-6) for each in listed})
    return {mb: round(mb * 1e6) for mb in sizes}


def _widths(bits: Any) -> list[int]:
    if not isinstance(bits, list | tuple):
        raise ValueError(f"bits must be a list, such as [8, 4], or [] for none, not {bits!r}")
    return list(dict.fromkeys(checks.one_of("bits", each, BITS) for each in bits))


def _documents(model: Model, texts: Texts, max_tokens: int | None) -> list[Tokenized]:
    trained = require_model(model).trained_length
    most = trained if max_tokens is None else max_tokens
    found = tokenized(model, given_texts(texts), most, _SHORTEST)
    if trained and max(len(each.ids) for each in found) > trained:
        raise ValueError(
            f"max_tokens may be at most the model's trained length of {trained:,}: past that the "
            "dense cache itself fails, and is no yardstick"
        )
    return found


def _nothing_fits(left_out: dict[str, str]) -> ValueError:
    reasons = "; ".join(list(dict.fromkeys(left_out.values()))[:4])
    return ValueError(f"no policy can run within budget_mb: {reasons}")


def _measure(
    model: Model,
    sized: list[Candidate],
    sizer: Sizer,
    workload: Workload,
    executor: Executor | None,
    progress: trials.Progress,
) -> list[Measured]:
    """Dense, and then each policy once."""
    candidates = [Candidate(Dense(), "Dense"), *sized]
    distinct = base.require_policies(model, [each.policy for each in candidates])
    jobs = [(policy, workload.trials) for policy in distinct]
    measured = trials.run(
        model, jobs, trials.TokenMeter(progress, trials.tokens_in(jobs)), executor
    )
    entries = []
    for policy, label, outcomes in zip(distinct, base.labels_of(distinct), measured, strict=True):
        scores = workload.scores(outcomes, policy.rules.cuts_prompt)
        held = sizer.as_served(policy, scores.cache_bytes)
        family = next(each.family for each in candidates if each.policy == policy)
        entries.append(Measured(label, family, policy, scores, held, max(held, sizer.peak(policy))))
    return entries
