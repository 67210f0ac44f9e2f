"""The finding, in plain sentences."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from explorer.core.checked_model import Model
from explorer.policies import Policy
from explorer.serving import ENGINES
from explorer.studies import base, intervals
from explorer.studies.choosing.ranking import MEASURES, Entry, leader, ties
from explorer.studies.choosing.sizing import Sizer
from explorer.studies.choosing.workload import Case
from explorer.words import counted, listed, size_text

_FEWEST_TEXTS = 5
_MOST_NAMED = 5  # ties; the table marks them all
_LEAST_SKILL = 0.2  # a dense model that scores less says little about a cache


def at_budget(most: int, fitting: Sequence[Entry], dense: Entry, by: str, sizer: Sizer) -> str:
    if not fitting:
        return f"No policy fits in {size_text(most)}."
    best = leader(fitting, by)
    parts = [f"With {size_text(most)}, run {best.label}, holding {size_text(best.cache_bytes)}."]
    if best is dense:
        parts.append("The whole cache fits, so nothing need be lost.")
    else:
        parts += [_cost(best, dense), *_tested(best), *_rivals(best, fitting, by)]
    if best.policy.budget is None:
        longest = sizer.lengths.text
        parts.append(f"Its cache grows, and was sized for texts of up to {longest:,} tokens.")
    if best.peak_bytes > most:
        parts.append(
            f"It must first hold the whole prompt, which takes {size_text(best.peak_bytes)}."
        )
        if always := [entry for entry in fitting if entry.peak_bytes <= most]:
            parts.append(f"The best that never passes the budget is {leader(always, by).label}.")
    return " ".join(parts)


def serving(policy: Policy, model: Model, sizer: Sizer) -> str:
    """The winner's flags, or else which engines could run it."""
    if sizer.engine:
        return str(sizer.engine.options(policy, model, sizer.lengths))
    names = []
    for engine in ENGINES.values():
        with suppress(ValueError):
            names.append(engine.options(policy, model, sizer.lengths).engine)
    if not names:
        return "No serving engine runs just this; name yours to try only what it does."
    return f"It can be served by {', '.join(names)}; name an engine for its flags."


def doubts(entries: Sequence[Entry], by: str, cases: Sequence[Case], idle: int) -> Iterator[str]:
    """Why the evidence may be too thin. `idle` texts were too short for any eviction."""
    dense = entries[0]
    if idle:
        yield (
            f"Only {len(cases):,} of the {len(cases) + idle:,} texts tested the cache: no "
            "candidate evicts from the others, so they are left out."
        )
    if (count := dense.texts(by)) < _FEWEST_TEXTS:
        texts = "one text is" if count == 1 else f"{count} texts are"
        yield (
            f"The evidence is too thin: {texts} too few to speak for others. Give at least "
            f"{_FEWEST_TEXTS}, such as passages of a long one."
        )
    elif (
        by in MEASURES[:2] and (scored := sum(map(len, dense.values[by]))) < intervals.FEWEST_TOKENS
    ):
        yield f"The evidence is too thin: only {scored} tokens are scored. Give longer texts."
    if shortened := sum(case.shortened for case in cases):
        yield (
            f"For {shortened} of the {len(dense.replies)} questions the text had to be shortened, "
            "and may have lost the answer."
        )
    cut_off = [reply.is_cut_off for entry in entries for _, reply, _ in entry.replies]
    if any(cut_off):
        yield (
            f"{sum(cut_off):,} of the {len(cut_off):,} replies were cut off while the model was "
            "thinking, and score 0. Raise reply_tokens, or turn thinking off in template_options."
        )
    for measure in MEASURES[2:]:
        if (skill := dense.mean(measure)) < _LEAST_SKILL:
            yield (
                f"The evidence on {measure} is too thin: even with a dense cache, this model "
                f"scores only {skill:.0%}."
            )


def method(entries: Sequence[Entry], by: str, cases: Sequence[Case]) -> Iterator[str]:
    scored = sum(map(len, entries[0].values["divergence"]))
    texts, over = (f"{len(cases):,} texts", "texts") if cases[1:] else ("the text", "blocks of it")
    where = "at the end of" if all(x.document.replies is None for x in cases) else "of"
    yield (
        f"Policies are ranked by {by}. Divergence from the dense cache's predictions, in nats, and "
        f"perplexity are of {scored:,} tokens {where} {texts}, and intervals are 95%, paired over "
        f"{over}."
    )
    if written := sum(case.document.awaits_reply for case in cases):
        yield f"For {counted(written, 'prompt')} with no reply, Dense writes the one to score."
    if dropped := sum(bool(entry.dropped_at) for entry in entries):
        yield f"The race dropped {counted(dropped, 'candidate')} early, as clearly behind."
    if cut := [case.document for case in cases if case.document.is_cut]:
        which = "each text" if len(cut) == len(cases) else f"{len(cut)} of the texts"
        yield f"Only the first {len(cut[0].ids):,} tokens of {which} are read."
    if not any(case.quiz for case in cases):
        yield "Recall is not measured: that needs a tokenizer, and texts of some 200 tokens."


def _cost(best: Entry, dense: Entry) -> str:
    divergence = base.divergence_text(*intervals.positive_estimate(best.values["divergence"]))
    excess = base.interval_text(*intervals.excess_columns(best.gap(dense, "perplexity")).values())
    costs = [f"its divergence in nats is {divergence}", f"its perplexity is {excess}"]
    if best.texts("recall"):
        recalled = best.mean("recall"), dense.mean("recall")
        costs.append("it recalls {:.0%} of planted facts, to dense's {:.0%}".format(*recalled))
    if best.texts("answers"):
        scores = best.mean("answers"), dense.mean("answers")
        costs.append("its answers score {:.0%}, to dense's {:.0%}".format(*scores))
    return f"Against the dense cache of {size_text(dense.cache_bytes)}, {'; '.join(costs)}."


def _tested(best: Entry) -> Iterator[str]:
    if best.tested < (count := best.texts("divergence")):
        thin = ", which is too thin as evidence" * (best.tested < _FEWEST_TEXTS)
        some = f"only {best.tested:,}" if best.tested else "none"
        yield f"It evicted from {some} of the {counted(count, 'text')}{thin}."


def _rivals(best: Entry, fitting: Sequence[Entry], by: str) -> Iterator[str]:
    if tied := ties(fitting, best, by):
        tied.sort(key=lambda entry: np.abs(entry.gap(best, by).mean))
        names = listed([entry.label for entry in tied], _MOST_NAMED)
        yield f"It is a tie with {names}, which cannot be told apart from it."
    elif len(fitting) > 1:
        yield f"Every other candidate does clearly worse on {by}."
    for measure in filter(best.texts, MEASURES):
        rival = leader(fitting, measure)
        if measure != by and rival is not best and best not in ties(fitting, rival, measure):
            yield f"On {measure}, though, {rival.label} is clearly better."
