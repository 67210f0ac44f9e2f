"""Plant a fact and ask for it later. Sinks give no longer memory, but a few full heads do."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.bundle import sample_text
from explorer.core.checked_model import Model
from explorer.plots.recall import recall_figure
from explorer.policies import Dense, Policy, Sink, Window
from explorer.studies import base, facts, texts
from explorer.studies import trials as running

_QUESTION = "\nThe secret password is"
_OPENING = 32  # tokens before the fact, so that it is never among the sinks
_FLUENCY = 16  # tokens before the question on which fluency is measured


@dataclass(repr=False, eq=False)
class Recall(base.Result):
    summary: str
    _table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """One row per policy and distance."""
        return self._table.copy()

    def figure(self) -> Figure:
        return recall_figure(self._table)


@checks.known_keywords
def recall(
    model: Model,
    policies: Sequence[Policy] = (Dense(), Window(128), Sink(4, 124)),
    distances: Sequence[int] = (16, 48, 96, 192, 384),
    *,
    trials: int = 4,
    progress: running.Progress = None,
) -> Recall:
    """Put `distances` tokens of the bundled essay between a password and the question for it.

    A trial succeeds if greedy decoding gives the password. Each has its own word and filler.
    """
    policies = base.require_policies(model, policies)
    distances = checks.wholes("distances", distances, _FLUENCY)
    checks.whole("trials", trials, 1)
    essay, _ = texts.tokens_of(model, sample_text("essay"), None)
    cases = list(product(distances, range(trials)))
    planted, probes, quiet = zip(*(_plant(model, essay, *case) for case in cases), strict=True)
    jobs = [(policy, planted) for policy in policies]
    measured = running.run(model, jobs, running.TokenMeter(progress, running.tokens_in(jobs)))

    rows = []
    for label, outcomes in zip(base.labels_of(policies), measured, strict=True):
        for (distance, _), probe, end, outcome in zip(cases, probes, quiet, outcomes, strict=True):
            loss, size = (
                outcome.losses[: end - 1][-_FLUENCY:].mean(),
                outcome.cache_bytes[probe.asked - 1],
            )
            succeeds = bool(outcome.guessed[np.subtract(probe.tokens, 1)].all())
            rows.append((label, distance, succeeds, loss, size))
    frame = pd.DataFrame(
        rows, columns=["policy", "distance", "success", "filler_loss", "cache_bytes"]
    )
    table = frame.groupby(["policy", "distance"], sort=False).mean().reset_index()
    summary = (
        f"Success is the share of {trials} trials in which the model repeats the password. "
        f"Fluency is its loss on the {_FLUENCY} tokens just before the question, and the cache is "
        "measured as the question ends."
    )
    summary = base.paragraph(summary, base.stale_note(model, policies))
    return Recall(summary, table.assign(trials=trials).astype({"cache_bytes": int}))


def _plant(
    model: Model, essay: list[int], distance: int, trial: int
) -> tuple[running.Trial, facts.Probe, int]:
    """The trial, its probe, and where its question begins."""
    fact = facts.Fact.of(model.vocabulary, _QUESTION, facts.WORDS[trial % len(facts.WORDS)])
    filler = np.resize(np.roll(essay[_OPENING:], -97 * trial), distance).tolist()
    before = [*essay[:_OPENING], *fact.statement, *filler]
    asked = len(before) + len(fact.question)
    probe = facts.Probe(_OPENING + len(fact.question), asked, len(fact.answer))
    # The question's last token is read after a prompt has been cut.
    return running.Trial(before + fact.question + fact.answer, asked - 1), probe, len(before)
