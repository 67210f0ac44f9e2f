"""Plant a fact and ask for it later. Sinks give no longer memory, but a few full heads do."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.bundle import sample_text
from explorer.core.policies import Dense, Policy, Sink, Window
from explorer.core.runtime.model import Model
from explorer.core.runtime.stream import Stream
from explorer.plots.recall import recall_figure
from explorer.studies import base

_QUESTION = "\nThe secret password is"
_WORDS = ("walnut", "lantern", "violet", "falcon", "marble", "pepper", "saddle", "thimble")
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
    progress: base.Progress = None,
) -> Recall:
    """Put `distances` tokens of the bundled essay between a password and the question for it.

    A trial succeeds if greedy decoding gives the password. Each has its own word and filler.
    """
    policies = base.require_policies(policies)
    if np.ndim(distances) != 1 or not len(distances):
        raise ValueError(f"distances must be a list of whole numbers, not {distances!r}")
    distances = sorted({checks.whole("distances", each, _FLUENCY) for each in distances})
    checks.whole("trials", trials, 1)
    essay = base.tokens_of(model, sample_text("essay"), None)
    meter = base.Meter(progress, len(policies) * trials * sum(d + 2 * _OPENING for d in distances))

    def tokens(text: str) -> list[int]:
        return model.vocabulary.encode(text, starts_stream=False)[0]

    rows, question = [], tokens(_QUESTION)
    labelled = zip(base.labels_of(policies), policies, strict=True)
    for (label, policy), distance, trial in product(labelled, distances, range(trials)):
        # Tokenized together, so that the word is cut as it is after the question.
        answer = tokens(f"{_QUESTION} {_WORDS[trial % len(_WORDS)]}")[len(question) :]
        filler = np.resize(np.roll(essay[_OPENING:], -97 * trial), distance).tolist()
        before = [*essay[:_OPENING], *question, *answer, *tokens(".\n"), *filler]
        stream = Stream(model, policy, memory_mb=0)
        # The question's last token comes in a second feed, after a prompt has been cut.
        meter.feed(meter.feed(stream, before + question[:-1]), question[-1:] + answer)
        chosen = stream.trace.records.numbers["likeliest_ids"][-len(answer) - 1 : -1, 0]
        loss = stream.nll[: len(before) - 1][-_FLUENCY:].mean()
        size = stream.trace[-len(answer) - 1].cache_bytes
        rows.append((label, distance, chosen.tolist() == answer, loss, size))

    frame = pd.DataFrame(
        rows, columns=["policy", "distance", "success", "filler_loss", "cache_bytes"]
    )
    table = frame.groupby(["policy", "distance"], sort=False).mean().reset_index()
    summary = (
        f"Success is the share of {trials} trials in which the model repeats the password. "
        f"Fluency is its loss on the {_FLUENCY} tokens just before the question, and the cache is "
        "measured as the question ends."
    )
    return Recall(summary, table.assign(trials=trials).astype({"cache_bytes": int}))
