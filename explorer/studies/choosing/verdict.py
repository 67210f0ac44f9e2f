"""The finding, in plain sentences."""

from collections.abc import Iterator, Sequence

import numpy as np

from explorer.studies import base, intervals
from explorer.studies.choosing.ranking import Measured, leader, ties
from explorer.studies.choosing.workload import Workload
from explorer.words import size_text

_FEWEST_TEXTS = 5
_MOST_NAMED = 5  # ties; the table marks them all
_LEAST_SKILL = 0.2  # a dense model that scores less says little about a cache


def at_budget(
    most_bytes: int, fitting: Sequence[Measured], dense: Measured, by: str, workload: Workload
) -> str:
    if not fitting:
        return f"No policy fits in {size_text(most_bytes)}."
    best = leader(fitting, by)
    parts = [
        f"With {size_text(most_bytes)}, run {best.label}, holding {size_text(best.cache_bytes)}."
    ]
    if best is dense:
        parts.append("The whole cache fits, so nothing need be lost.")
    else:
        parts += [_cost(best, dense, workload.measures), *_rivals(best, fitting, by, workload)]
    if best.policy.budget is None:
        longest = max(trial.length for trial in workload.trials)
        parts.append(f"Its cache grows, and was sized for texts of up to {longest:,} tokens.")
    if best.peak_bytes > most_bytes:
        parts.append(
            f"It must first hold the whole prompt, which takes {size_text(best.peak_bytes)}."
        )
        if always := [entry for entry in fitting if entry.peak_bytes <= most_bytes]:
            parts.append(f"The best that never passes the budget is {leader(always, by).label}.")
    return " ".join(parts)


def doubts(dense: Measured, by: str, workload: Workload) -> Iterator[str]:
    """Why the evidence may be too thin."""
    values = dense.values(by)
    if len(values) < _FEWEST_TEXTS:
        texts = "one text is" if len(values) == 1 else f"{len(values)} texts are"
        yield (
            f"The evidence is too thin: {texts} too few to speak for others. Give at least "
            f"{_FEWEST_TEXTS}, such as passages of a long one."
        )
    elif by == "perplexity" and (scored := sum(map(len, values))) < intervals.FEWEST_TOKENS:
        yield f"The evidence is too thin: only {scored} tokens are scored. Give longer texts."
    if workload.shortened:
        yield (
            f"For {workload.shortened} of the {len(workload.asked)} questions the text had to be "
            "shortened, and may have lost the answer."
        )
    for measure in workload.measures[1:]:
        if (skill := dense.mean(measure)) < _LEAST_SKILL:
            yield (
                f"The evidence on {measure} is too thin: even with a dense cache, this model "
                f"scores only {skill:.0%}."
            )


def method(by: str, workload: Workload, kv_dtype: str, dtype: str) -> Iterator[str]:
    documents = workload.documents
    scored = sum(len(trial.ids) - 1 - trial.prompt for trial in workload.readings)
    texts, over = f"{len(documents)} texts", "texts"
    if len(documents) == 1:
        texts, over = "the text", "blocks of it"
    yield (
        f"Policies are ranked by {by}. Perplexity is of {scored:,} tokens at the end of {texts}, "
        f"and intervals are 95%, paired over {over}."
    )
    if cut := [document for document in documents if document.is_cut]:
        which = "each text" if len(cut) == len(documents) else f"{len(cut)} of the texts"
        yield f"Only the first {len(cut[0].ids):,} tokens of {which} are read."
    if not workload.quizzes:
        yield "Recall is not measured: that needs a tokenizer, and texts of some 200 tokens."
    if kv_dtype != dtype:
        yield f"Bytes are counted in {kv_dtype}, but the scores are from runs in {dtype}."


def _cost(best: Measured, dense: Measured, measures: list[str]) -> str:
    excess = base.interval_text(*intervals.excess_columns(best.gap(dense, "perplexity")).values())
    costs = [f"its perplexity is {excess}"]
    if "recall" in measures:
        recalled = best.mean("recall"), dense.mean("recall")
        costs.append("it recalls {:.0%} of planted facts, to dense's {:.0%}".format(*recalled))
    if "answers" in measures:
        scores = best.mean("answers"), dense.mean("answers")
        costs.append("its answers score {:.0%}, to dense's {:.0%}".format(*scores))
    return f"Against the dense cache of {size_text(dense.cache_bytes)}, {'; '.join(costs)}."


def _rivals(
    best: Measured, fitting: Sequence[Measured], by: str, workload: Workload
) -> Iterator[str]:
    if tied := ties(fitting, best, by):
        tied.sort(key=lambda entry: np.abs(entry.gap(best, by).mean))
        names = [entry.label for entry in tied[:_MOST_NAMED]]
        more = f" and {len(tied) - len(names)} more" if len(tied) > len(names) else ""
        yield f"It is a tie with {', '.join(names)}{more}, which cannot be told apart from it."
    elif len(fitting) > 1:
        yield f"Every other candidate does clearly worse on {by}."
    for measure in workload.measures:
        rival = leader(fitting, measure)
        if measure != by and rival is not best and best not in ties(fitting, rival, measure):
            yield f"On {measure}, though, {rival.label} is clearly better."
