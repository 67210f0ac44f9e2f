"""`head_budgets`: how long it takes, and what its policies gain on texts that it has not seen."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from explorer.bench.measure import Row, interleaved, ratio
from explorer.bench.studies import all_samples, passages, stock_reading
from explorer.core.checked_model import Model
from explorer.core.divergence import Predictions, scored
from explorer.core.engine import Engine
from explorer.loading.load import load
from explorer.policies import H2O, Dense, Policy
from explorer.studies import facts, intervals
from explorer.studies.budgets.study import head_budgets

_LENGTH = 384
_SCORED = 128  # tokens at the end of a passage
_FITTED_PASSAGES = 8
_JUDGED_PASSAGES = 10
_MEAN_CAPACITIES = (77, 144)  # a fifth of the dense bytes: unrounded, and about so in q8_0
_MOST_DIVERGENCE = 0.65  # of that of even budgets


def fitting(name: str, device: str) -> Iterator[Row]:
    model = load(name, device, compile=False)
    texts = passages(model, all_samples(), _FITTED_PASSAGES, _LENGTH)
    ours, once = interleaved(1, partial(head_budgets, model, texts), stock_reading(model, texts))
    work = f"head_budgets, {len(texts)} texts of {_LENGTH} tokens"
    yield ratio(work, "one dense pass of stock", ours, once, 10)


def fitted(name: str, device: str, fit_on: str, judge_on: str) -> Iterator[Row]:
    """H2O with fitted budgets against H2O with even ones, at equal mean capacities."""
    model = load(name, device, compile=False)
    budgets = head_budgets(model, passages(model, fit_on, _FITTED_PASSAGES, _LENGTH))
    texts = passages(model, judge_on, _JUDGED_PASSAGES, _LENGTH)
    dense = [Predictions(_last_logits(model, Dense(), ids)) for ids in texts]
    yield Row("Planted facts that Dense recalls", _recalled(model, Dense(), texts))
    for tokens in _MEAN_CAPACITIES:
        pair = budgets.policy(tokens), H2O.sized(tokens)
        ours, theirs = (_divergences(model, policy, texts, dense) for policy in pair)
        share, low, high = intervals.ratio(ours, theirs)
        yield Row(
            f"Divergence of {pair[0].label}",
            f"{share:.2f}× that of {pair[1].label} ({low:.2f} to {high:.2f}): "
            f"{np.mean(ours):.2g} against {np.mean(theirs):.2g} nats",
            f"at most {_MOST_DIVERGENCE}×",
            share <= _MOST_DIVERGENCE,
        )
        recalled = " against ".join(_recalled(model, policy, texts) for policy in pair)
        yield Row("Planted facts that they recall", recalled)


def _last_logits(model: Model, policy: Policy, ids: list[int]) -> torch.Tensor:
    """Return the logits that predict the scored tokens."""
    passes = Engine(model, policy).read(ids[:-1], logits=_SCORED)
    return torch.cat([tried.logits for tried in passes])[-_SCORED:]


def _divergences(
    model: Model, policy: Policy, texts: list[list[int]], dense: list[Predictions]
) -> list[np.ndarray]:
    return [
        expected.divergence(_last_logits(model, policy, ids)).numpy(force=True)
        for ids, expected in zip(texts, dense, strict=True)
    ]


def _recalled(model: Model, policy: Policy, texts: list[list[int]]) -> str:
    """A fact is recalled if each token of its answer is the likeliest."""
    hits = []
    for number, ids in enumerate(texts):
        quiz = facts.quiz(model.vocabulary, ids, number)
        assert quiz
        trial, probes = quiz
        logits = _last_logits(model, policy, trial.ids)
        _, is_likeliest = scored(logits, trial.ids[-_SCORED:])
        first = len(trial.ids) - _SCORED
        hits += [is_likeliest[np.array(probe.tokens) - first].all() for probe in probes]
    return f"{sum(hits)} of {len(hits)}"
