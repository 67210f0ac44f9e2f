"""The finding, in plain sentences."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from explorer.core.checked_model import Model
from explorer.policies import Policy
from explorer.serving import ENGINES
from explorer.serving.base import Lengths, Serving, rounded_up
from explorer.studies import base, intervals
from explorer.studies.choosing.harm import LEAST_SKILL
from explorer.studies.choosing.ranking import MEASURES, Entry, leader, ties
from explorer.studies.choosing.sizing import Sizer
from explorer.studies.choosing.workload import Case, Workload
from explorer.studies.texts import Tokenized
from explorer.words import counted, listed, size_text

_FEWEST_TEXTS = 5
_MOST_NAMED = 5  # ties; the table marks them all
_MOST_COUNTED = 200_000  # tokens of a text, beyond those that are read


def unread(model: Model, documents: Sequence[Tokenized], workload: Workload, sizer: Sizer) -> str:
    """Return the paragraph with which a verdict opens unless all was read whole, or else ""."""
    used = [document for document in documents if document.name not in workload.skipped_rows]
    return base.paragraph(
        _skipped(len(workload.skipped_rows), len(used)),
        _cut(model, used, sizer),
        _shortened(workload.cases),
    )


def _skipped(skipped: int, used: int) -> str:
    if not skipped:
        return ""
    return (
        f"Only {used:,} of the {used + skipped:,} rows or texts could be used, and this result "
        "holds only for those. The last paragraph says why the others were skipped."
    )


def _shortened(cases: Sequence[Case]) -> str:
    questions = [question for case in cases for question in case.questions]
    if not (shortened := sum(question.is_shortened for question in questions)):
        return ""
    asked = len(questions)
    which = "the question" if asked == 1 else f"{shortened:,} of the {asked:,} questions"
    return (
        f"For {which} the text had to be shortened, so it may have lost the answer, and nothing "
        "here says what budget it needs whole."
    )


def _cut(model: Model, documents: Sequence[Tokenized], sizer: Sizer) -> str:
    if not (long := [document for document in documents if document.is_cut]):
        return ""
    read = len(long[0].ids)
    which = "the text" if len(documents) == 1 else "each text"
    if len(long) < len(documents):
        which = f"{len(long):,} of the {len(documents):,} texts"
    parts = [
        f"Only the first {read:,} tokens of {which} are read, so nothing here says what budget a "
        "whole text needs."
    ]
    if prose := [document.text for document in long if document.replies is None]:
        length = len(model.vocabulary.ids(max(prose, key=len), most=read + _MOST_COUNTED))
        count = f"over {length - 1:,}" if length == read + _MOST_COUNTED else f"{length:,}"
        size = size_text(sizer.dense_bytes(length))
        subject = "It" if len(documents) == 1 else "One"
        parts.append(f"{subject} has {count} tokens, for which a dense cache takes {size}.")
    if read == model.trained_length:
        parts.append("Dense cannot be measured past the model's trained length.")
    else:
        parts.append("Raise max_tokens to read more.")
    return " ".join(parts)


def advice(most: int, fitting: Sequence[Entry], dense: Entry, by: str, is_partial: bool) -> str:
    """Name the winner among `fitting`, which does no serious harm, and what it costs."""
    best = leader(fitting, by)
    holding = f"{_named(best)}, holding {size_text(best.cache_bytes)}"
    if is_partial:
        parts = [f"For the tokens that are read, the best within {size_text(most)} is {holding}."]
    else:
        parts = [f"With {size_text(most)}, run {holding}."]
    if best is not dense:
        parts += [_cost(best, dense), *_tested(best), *_rivals(best, fitting, by)]
    elif not is_partial:
        parts.append("The whole cache fits, so nothing need be lost.")
    return " ".join(parts)


def warning(most: int, fitting: Sequence[Entry], dense: Entry, by: str, harmless: Entry) -> str:
    """In place of advice, where the winner does serious harm.

    `harmless` is the best of `fitting` that does none, or else the smallest that was found.
    """
    best = leader(fitting, by)
    if harmless in fitting:
        parts = [
            f"With {size_text(most)}, {_named(best)} is the best on {by}, but it does serious "
            f"harm. The best that does not is {_named(harmless)}."
        ]
    else:
        parts = [
            f"Every candidate within {size_text(most)} does serious harm, and the least budget "
            f"found in which one does not is {budget_text(harmless.cache_bytes)}, for "
            f"{_named(harmless)}. The best within {size_text(most)} is {_named(best)}."
        ]
    return " ".join([*parts, _cost(best, dense), *_tested(best), *_rivals(best, fitting, by)])


def growth(most: int, fitting: Sequence[Entry], by: str, sizer: Sizer) -> Iterator[str]:
    """When the winner would hold more than its budget."""
    best = leader(fitting, by)
    if best.policy.budget is None:
        yield f"Its cache grows, and was sized for texts of up to {sizer.lengths.text:,} tokens."
    if best.peak_bytes > most:
        held = "prompt and its repetition" if best.policy.rules.repeats_prompt else "prompt"
        yield f"It must first hold the whole {held}, which takes {size_text(best.peak_bytes)}."
        if always := [entry for entry in fitting if entry.peak_bytes <= most]:
            yield f"The best that never passes the budget is {leader(always, by).label}."


def least_budget(policy: Policy, needed: int) -> str:
    return f"the least budget in which a policy runs is {budget_text(needed)}, for {policy.label}"


def budget_text(size: int) -> str:
    """In megabytes, rounded up to three digits, so that it will do as `budget_mb`."""
    unit = 10 ** max(0, len(str(size)) - 3)
    return f"{np.format_float_positional(rounded_up(size, unit) / 1e6, trim='-')} MB"


def engine_options(policy: Policy, model: Model, sizer: Sizer, is_partial: bool) -> Serving | None:
    """Return the named engine's flags, if any. They give no length unless all was read."""
    lengths = Lengths() if is_partial else sizer.lengths
    return sizer.engine.options(policy, model, lengths) if sizer.engine else None


def where_cut(cases: Sequence[Case]) -> str:
    """Say where the cut fell for the questions that have a context, or return "" if none has."""
    with_context = [x for case in cases for x in case.questions if x.given.text]
    shared = [question for question in with_context if question.follows_cut]
    sentences = []
    if shared:
        contexts = len({question.given.context for question in shared})
        sentences.append(
            f"For {counted(len(shared), 'question')} on {counted(contexts, 'context')}, the cut "
            "fell after the context and before the question, so one cache can serve all of a "
            "context's questions. A context counts as one piece of evidence, and the bytes are "
            "those of a context with one question and its reply."
        )
    if others := [question for question in with_context if not question.follows_cut]:
        sentences.append(
            f"For {counted(len(others), 'question')}, the cut fell after the question, so a "
            "policy that cuts its prompt knew what was asked, and its cache cannot be shared."
        )
        if all(question.given.context for question in others):
            sentences.append('To judge a cache that questions share, set cut to "context".')
    return " ".join(sentences)


def fitting(fitted_to: int, judged: int, given: int) -> str:
    """Say how a budget for each head was fitted and judged, and what can run it."""
    advice = f"With fit, give at least {2 * _FEWEST_TEXTS - 1} texts."
    repeats = given - fitted_to - judged
    left_out = f"That leaves out {counted(repeats, 'text')} whose scored words the fit has read."
    return base.paragraph(
        f"PerHead's capacities were fitted to {counted(fitted_to, 'text')}, and all candidates are "
        f"judged only on the other {judged:,}.",
        left_out if repeats else "",
        advice if judged < _FEWEST_TEXTS else "",
        "No serving engine runs such a policy; the drop-in model does.",
    )


def serving(policy: Policy, model: Model, sizer: Sizer, is_partial: bool) -> str:
    """The winner's flags, or else which engines could run it."""
    if options := engine_options(policy, model, sizer, is_partial):
        return str(options)
    engines = []
    for engine in ENGINES.values():
        with suppress(ValueError):
            engine.options(policy, model, sizer.lengths)
            engines.append(engine)
    names = [engine.name for engine in engines if not engine.only_masks(policy)]
    if engines and not names:
        return (
            "The drop-in model runs it, and frees what it evicts. "
            f"{engines[0].options(policy, model, sizer.lengths)}"
        )
    if not names:
        return (
            "No serving engine runs just this, but the drop-in model does. Name your engine to try "
            "only what that runs."
        )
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
    cut_off = [reply.is_cut_off for entry in entries for _, reply, _ in entry.replies]
    if any(cut_off):
        yield (
            f"{sum(cut_off):,} of the {len(cut_off):,} replies were cut off while the model was "
            "thinking, and score 0. Raise reply_tokens, or turn thinking off in template_options."
        )
    for measure in MEASURES[2:]:
        if (skill := dense.mean(measure)) < LEAST_SKILL:
            yield (
                f"The evidence on {measure} is too thin: even with a dense cache, this model "
                f"scores only {skill:.0%}."
            )


def overreach(entries: Sequence[Entry], model: Model, sizer: Sizer) -> str:
    """Say so if a policy repeats a prompt at positions on which the model was not trained."""
    trained = model.trained_length
    for entry in entries:
        if trained and sizer.tokens_before_cut(entry.policy) > trained:
            return (
                f"{entry.kind} has the model repeat prompts past its trained length of "
                f"{trained:,} tokens, which spoils the scores by which it evicts."
            )
    return ""


def method(entries: Sequence[Entry], by: str, cases: Sequence[Case]) -> Iterator[str]:
    scored = sum(map(len, entries[0].values["divergence"]))
    replies = sum(len(case.dense_replies) for case in cases)
    texts = f"{len(cases):,} texts" if cases[1:] else "the text"
    units = "texts" if cases[1:] else "blocks of it"
    is_prose = not replies and all(case.document.replies is None for case in cases)
    yield (
        f"Policies are ranked by {by}. Divergence says in nats how far predictions lie from the "
        f"dense cache's. It and perplexity were measured on {scored:,} tokens "
        f"{'at the end of' if is_prose else 'of'} {texts}. Intervals are 95%, paired over {units}."
    )
    if written := sum(case.document.awaits_reply for case in cases):
        yield f"For {counted(written, 'prompt')} with no reply, Dense writes the one to score."
    if replies:
        yield f"For {counted(replies, 'question')}, the tokens scored are those of Dense's reply."
    if dropped := sum(bool(entry.dropped_at) for entry in entries):
        yield f"The race dropped {counted(dropped, 'candidate')} early, as clearly behind."
    cuts_prompts = any(entry.policy.rules.cuts_prompt for entry in entries)
    if by == "answers" and cuts_prompts and not all(case.dense_replies for case in cases):
        yield (
            "A policy that cuts its prompt keeps room just for the reply, so it holds more than "
            "its budget while divergence, perplexity and recall are measured."
        )
    if not any(case.quiz for case in cases):
        yield "Recall is not measured: that needs a tokenizer, and texts of some 200 tokens."


def _named(entry: Entry) -> str:
    """A name of the user's own says nothing of the settings, so they are added."""
    settings = entry.policy.label
    return entry.label if settings in entry.label else f"{entry.label} ({settings})"


def _cost(best: Entry, dense: Entry) -> str:
    divergence = base.divergence_text(*intervals.positive_estimate(best.values["divergence"]))
    excess = base.interval_text(*intervals.excess_columns(best.gap(dense, "perplexity")).values())
    costs = [f"its divergence in nats is {divergence}", f"its perplexity is {excess}"]
    if best.texts("recall"):
        facts = sum(map(len, best.values["recall"]))
        costs.append(
            f"it recalls {best.mean('recall'):.0%} of {facts:,} facts planted in "
            f"{counted(best.texts('recall'), 'text')}, to dense's {dense.mean('recall'):.0%}"
        )
    if best.texts("answers"):
        costs.append(
            f"it scores {best.mean('answers'):.0%} on {counted(len(best.replies), 'question')}, "
            f"to dense's {dense.mean('answers'):.0%}"
        )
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
