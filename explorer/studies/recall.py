"""Plant a fact and ask for it later. Sinks give no longer memory, but a few full heads do."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.core.checked_model import Model
from explorer.plots.recall import depth_figure, distance_figure
from explorer.policies import Dense, Policy, Sink, Window
from explorer.studies import base
from explorer.studies import trials as running
from explorer.studies.given import Text
from explorer.studies.haystack import LEAST_FILLER, Haystack, Needle
from explorer.studies.layouts import CUTS
from explorer.words import counted

_DISTANCES = (16, 48, 96, 192, 384)
_LENGTHS = (128, 256, 512)
_DEPTHS = (0, 0.25, 0.5, 0.75, 1)
_MOST_TOKENS = 10_000_000  # of a length or a distance
_MOST_TRIALS = 10_000
_CONSEQUENCES = {
    "question": "which can therefore guide what is kept",
    "context": "as for a context that many questions share",
}


@dataclass(repr=False, eq=False)
class Recall(base.Result):
    summary: str
    _table: pd.DataFrame
    _method: str

    def to_frame(self) -> pd.DataFrame:
        """One row per policy and distance, or per policy, length and depth."""
        return self._table.copy()

    def figure(self) -> Figure:
        return depth_figure(self._table) if "depth" in self._table else distance_figure(self._table)

    def stopped(self) -> "Recall":
        """Return a result so far as it stands once its study is stopped. A final one stays."""
        if self._table["trials"].all():
            return self
        finding = f"The study was stopped after {_cells_done(self._table)}."
        return replace(self, summary=base.paragraph(finding, self._method))


class _Cell(NamedTuple):
    """One place of the fact, which every policy is tried on."""

    columns: dict[str, float]  # which name the place in the table
    needles: list[Needle]  # one for each trial


class _Scores(NamedTuple):
    """What a policy made of one trial, or the mean over a cell's."""

    success: float = np.nan
    filler_loss: float = np.nan
    cache_bytes: float = np.nan


@checks.known_keywords
def recall(
    model: Model,
    policies: Sequence[Policy] | Mapping[str, Policy] = (Dense(), Window(128), Sink(4, 124)),
    distances: Sequence[int] | None = None,
    *,
    lengths: Sequence[int] | None = None,
    depths: Sequence[float] | None = None,
    haystack: Text | None = None,
    cut: str = "question",
    trials: int = 4,
    progress: running.Progress = None,
    on_result: Callable[[Recall], object] | None = None,
) -> Recall:
    """Plant a password in a text, and ask for it at the end.

    A trial succeeds if greedy decoding gives the password. Each has its own word and filler.

    lengths, depths: the text's tokens, with the fact, question and answer; and where the fact lies,
        from 0 for the start to 1 for the end. With either, the figure has a heat map per policy.
    distances: in place of those two, the tokens between the fact and the question. A call with none
        of the three takes 16, 48, 96, 192 and 384.
    haystack: the text around the fact, which is repeated as needed. By default the bundled essay.
    cut: where the prompt ends for a policy that compresses one, after the "question" or the
        "context".
    on_result: called with the result so far, in which a cell that is still to come has 0 trials.
    """
    named = base.named_policies(model, policies)
    checks.one_of("cut", cut, CUTS)
    checks.whole("trials", trials, 1, _MOST_TRIALS)
    checks.callback("on_result", on_result)
    if lengths is None and depths is None:
        text, cells = _by_distance(model, haystack, distances, trials)
    elif distances is None:
        text, cells = _by_depth(model, haystack, lengths, depths, trials)
    else:
        raise ValueError(
            "give either distances, or lengths and depths: a length and a depth already fix the "
            "distance between the fact and the question"
        )

    needles = [needle for cell in cells for needle in cell.needles]
    longest = max(needle.length for needle in needles)
    positions = {}
    for label, policy in named.items():
        running.check_fit(model, policy, longest)
        positions[label] = policy.as_run(shiftable=True).rules.reach(longest)
        if policy.rules.repeats_prompt:
            planted = (text.plant(cell.needles[0], cut) for cell in cells)
            positions[label] = max(longest, running.tokens_before_cut(model, policy, planted))
    method = base.paragraph(
        _scoring_note(cells[0], trials),
        _cut_note(named, cut),
        _trained_length_note(model, positions),
        text.note(needles),
        base.stale_note(model, named.values()),
    )

    meter = running.TokenMeter(progress, len(named) * sum(each.length for each in needles))
    readings = (
        (policy, text.plant(needle, cut))
        for cell in cells
        for policy in named.values()
        for needle in cell.needles
    )
    outcomes = running.in_order(model, readings, meter)
    scores: dict[str, list[_Scores]] = {label: [] for label in named}
    for cell in cells:
        for label in named:
            by_trial = [_score(needle, next(outcomes)) for needle in cell.needles]
            scores[label].append(_Scores(*np.mean(by_trial, axis=0)))
        if on_result:
            on_result(_result(cells, scores, method))
    return _result(cells, scores, method)


def _by_distance(
    model: Model, haystack: Text | None, distances: Sequence[int] | None, trials: int
) -> tuple[Haystack, list[_Cell]]:
    sizes = _sizes("distances", _DISTANCES if distances is None else distances, LEAST_FILLER)
    text = Haystack(model, haystack, max(sizes), trials)
    cells = []
    for distance in sizes:
        needles = [text.at_distance(distance, trial) for trial in range(trials)]
        cells.append(_Cell({"distance": distance}, needles))
    return text, cells


def _by_depth(
    model: Model,
    haystack: Text | None,
    lengths: Sequence[int] | None,
    depths: Sequence[float] | None,
    trials: int,
) -> tuple[Haystack, list[_Cell]]:
    sizes = _sizes("lengths", _LENGTHS if lengths is None else lengths, 1)
    shares = _shares(_DEPTHS if depths is None else depths)
    text = Haystack(model, haystack, max(sizes), trials)
    cells = []
    for length in sizes:
        for depth in shares:
            needles = [text.at_depth(length, depth, trial) for trial in range(trials)]
            distance = round(np.mean([needle.after for needle in needles]))
            cells.append(_Cell({"length": length, "depth": depth, "distance": distance}, needles))
    return text, cells


def _sizes(name: str, given: Sequence[int], least: int) -> list[int]:
    sizes = checks.wholes(name, given, least)
    checks.whole(name, sizes[-1], least, _MOST_TOKENS)
    return sizes


def _shares(depths: Any) -> list[float]:
    """Return the depths in order, each once."""
    if not isinstance(depths, Collection) or isinstance(depths, str) or not len(depths):
        raise ValueError(f"depths must be a list of numbers from 0 to 1, not {depths!r}")
    for depth in depths:
        if isinstance(depth, Real) and 1 < float(depth) <= 100:
            raise ValueError(
                "depths run from 0 for the start to 1 for the end, and are not percentages: "
                f"for {depth}%, give {float(depth) / 100:g}"
            )
    return sorted({checks.number("depths", depth, 0, 1) for depth in depths})


def _score(needle: Needle, outcome: running.TrialResult) -> _Scores:
    """Greedy decoding gives the answer exactly if each of its tokens is the likeliest."""
    return _Scores(
        success=float(outcome.guessed[needle.asked - 1 :].all()),
        filler_loss=outcome.losses[: needle.context - 1][-LEAST_FILLER:].mean(),
        cache_bytes=outcome.cache_bytes[needle.asked - 1],
    )


def _result(cells: list[_Cell], scores: dict[str, list[_Scores]], method: str) -> Recall:
    """`scores` holds each policy's for the cells that have been run."""
    rows = []
    for label, done in scores.items():
        for number, cell in enumerate(cells):
            is_done = number < len(done)
            measured = done[number] if is_done else _Scores()
            trials = len(cell.needles) if is_done else 0
            rows.append({"policy": label, **cell.columns, **measured._asdict(), "trials": trials})
    table = pd.DataFrame(rows)
    if "depth" in table:  # a deep fact is itself among the tokens just before the question
        table = table.drop(columns="filler_loss")
    if not table["trials"].all():
        return Recall(base.paragraph(f"So far: {_cells_done(table)}.", method), table, method)

    means = table.groupby("policy", sort=False)["success"].mean()
    shares = ", ".join(f"{label} {share:.0%}" for label, share in means.items())
    summary = base.paragraph(f"Passwords recalled in all: {shares}.", method)
    return Recall(summary, table.astype({"cache_bytes": int}), method)


def _cells_done(table: pd.DataFrame) -> str:
    policies = table["policy"].nunique()
    done = np.count_nonzero(table["trials"]) // policies
    return f"{done:,} of the {len(table) // policies:,} places of the fact"


def _scoring_note(cell: _Cell, trials: int) -> str:
    success = (
        "Success is the share of trials in which the model repeats the password, with "
        f"{counted(trials, 'trial')} for each place of the fact."
    )
    if "depth" in cell.columns:
        return (
            f"{success} A length includes the fact, the question and the answer. The cache is "
            "measured as the question ends."
        )
    return (
        f"{success} Fluency is its loss on the {LEAST_FILLER} tokens just before the question, and "
        "the cache is measured as the question ends."
    )


def _cut_note(policies: dict[str, Policy], cut: str) -> str:
    notes = []
    if cutting := [label for label, policy in policies.items() if policy.rules.cuts_prompt]:
        notes.append(f"For {', '.join(cutting)}, the cut falls {CUTS[cut]}, {_CONSEQUENCES[cut]}.")
    if pinning := [label for label, policy in policies.items() if policy.rules.pins_prompt]:
        notes.append(f"For {', '.join(pinning)}, the pinned prompt ends with the {cut}.")
    if cut == "context" and not notes:
        return "None of these policies compresses a prompt, so the cut makes no difference."
    return base.paragraph(*notes)


def _trained_length_note(model: Model, positions: dict[str, int]) -> str:
    """`positions` are how many each policy uses, by its label."""
    trained = model.trained_length
    beyond = [label for label, used in positions.items() if trained and used > trained]
    if not beyond:
        return ""
    return (
        f"Past the model's trained length of {trained:,} tokens, a failure of {', '.join(beyond)} "
        "may come from positions that the model has never seen, and not from the cache."
    )
