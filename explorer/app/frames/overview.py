"""The records of a run and of a step that do not depend on the chosen head, and the curves."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from explorer.app.frames.held import held_keys
from explorer.app.frames.lookahead import LookaheadRecord, lookahead_record
from explorer.app.frames.scored import Scored
from explorer.app.frames.wire import Runs, runs
from explorer.app.state.nearby_steps import MAP_ROWS
from explorer.app.state.playback import Playback
from explorer.policies.base import STAND_IN_SINKS
from explorer.record.info import EMPTY

TEXT_TOKENS = 1200
_POINTS = 240
_SMOOTHING = 16


class RunRecord(TypedDict):
    model: str
    live: bool
    recomputes: bool
    chat: bool
    machine: str
    selfCheck: str
    layers: int
    heads: int
    groups: int
    layerNumbers: list[int]
    layerGroups: list[int]
    stateBytes: int
    trainedLength: int | None
    learnedPositions: bool
    policy: str
    summary: str
    positions: str | None
    sinks: int
    massTokens: int
    budget: int | None
    grows: bool
    firstEviction: int | None
    scoreName: str | None
    period: int | None
    protected: int
    byVotes: bool
    repeatsPrompt: bool
    oneBudget: bool
    byHead: list[list[dict[str, Any]]] | None
    fullHeads: list[list[int]] | None
    headScores: list[list[float]] | None
    format: str | None
    pins: list[list[int]]
    knockouts: list[dict[str, Any]]
    notes: list[str]
    mapRows: int
    textTokens: int


def run_record(shown: Playback) -> RunRecord:
    info, facts = shown.trace.info, shown.facts
    status = "self-check passed" if shown.live else "saved run"
    return {
        "model": info.model,
        "live": shown.live,
        "recomputes": shown.recomputes,
        "chat": bool(shown.records.turns),
        "machine": f"{info.device} · {info.dtype} · {status}",
        "selfCheck": shown.self_check,
        "layers": info.layers,
        "heads": info.heads,
        "groups": info.groups,
        "layerNumbers": info.layer_numbers,
        "layerGroups": info.layer_groups,
        "stateBytes": info.state_bytes,
        "trainedLength": info.trained_length,
        "learnedPositions": info.learned_positions,
        "policy": facts.label,
        "summary": facts.summary,
        "positions": facts.positions,
        "sinks": facts.sinks,
        "massTokens": facts.sinks or STAND_IN_SINKS,
        "budget": facts.budget,
        "grows": _grows(shown),
        "firstEviction": shown.records.first_eviction,
        "scoreName": facts.score_name,
        "period": facts.period,
        "protected": facts.protected,
        "byVotes": facts.by_votes,
        "repeatsPrompt": facts.repeats_prompt,
        "oneBudget": facts.one_budget,
        "byHead": facts.by_head,
        "fullHeads": facts.full_heads,
        "headScores": facts.head_scores,
        "format": facts.format,
        "pins": facts.pins,
        "knockouts": facts.knockouts,
        "notes": [*info.notes, *shown.notes, *filter(None, [shown.unrepeatable])],
        "mapRows": MAP_ROWS,
        "textTokens": TEXT_TOKENS,
    }


class StepRecord(TypedDict):
    index: int
    sinkMass: np.ndarray
    learnedMass: float | None
    likeliest: list[tuple[str, float]]
    scoredFrom: int
    scoredWords: str
    perplexity: float | None
    baselines: dict[str, float | None]
    windowBytes: int | None  # the size of that baseline's cache
    uncut: bool  # keys have been evicted, but only after every token so far was predicted
    computing: list[str]  # baselines that have yet to get here
    cacheTokens: int
    cacheBytes: int
    ragged: bool  # heads hold different numbers of keys
    heldKeys: np.ndarray | None  # while the step's attention is at hand
    rounding: np.ndarray | None  # [2, layers]: the mean error of keys and of values
    rate: float
    generated: bool
    lookahead: LookaheadRecord | None


def step_record(shown: Playback, index: int, scored: Scored) -> StepRecord:
    here, numbers = shown.records.step(index, shown.detail(index)), shown.records.numbers
    losses, sizes, eviction = shown.baselines(), shown.window_bytes(), shown.records.first_eviction
    own_detail = shown.detail(index)
    detail = own_detail or shown.detail(len(numbers) - 1)
    recent = numbers[["seconds", "generated"]][: index + 1][-32:]
    writing = bool(recent["generated"][-2:].any())  # a reply's last token is the template's

    def perplexity(of: np.ndarray) -> float | None:
        if len(of) > index >= scored.first:
            return float(np.exp(of[scored.first : index + 1].mean(dtype=float)))
        return None

    baselines = {name: perplexity(other) for name, other in losses.items()}
    learned = here.learned_sink_mass if here.has_attention else None
    return {
        "index": index,
        "sinkMass": here.sink_mass,
        "learnedMass": None if learned is None else float(learned.mean()),
        "likeliest": here.likeliest,
        "scoredFrom": scored.first,
        "scoredWords": scored.words,
        "perplexity": perplexity(numbers["loss"]),
        "baselines": baselines,
        "windowBytes": int(sizes[index]) if sizes is not None and len(sizes) > index else None,
        "uncut": eviction is not None and eviction - 1 <= index <= eviction,
        "computing": [
            name for name in shown.baselines_to_come() if len(losses.get(name, ())) <= index
        ],
        "cacheTokens": here.cache_tokens,
        "cacheBytes": here.cache_bytes,
        "ragged": detail is not None and EMPTY in detail.origins[..., 0],
        "heldKeys": held_keys(own_detail, shown.trace.info) if own_detail else None,
        "rounding": numbers["rounding_error"][: index + 1].mean(0) if shown.facts.format else None,
        "rate": float(1 / recent["seconds"][recent["generated"] == writing].mean()),
        "generated": writing,
        "lookahead": lookahead_record(shown, index),
    }


class SeriesRecord(TypedDict):
    x: Runs
    span: int  # a point of a loss curve is the mean of so many tokens up to it
    mass: np.ndarray
    headMass: np.ndarray
    loss: np.ndarray
    baselines: dict[str, np.ndarray]
    megabytes: np.ndarray | None


def series_record(shown: Playback, steps: Sequence[int], layer: int, head: int) -> SeriesRecord:
    """Curves up to the last of `steps`, with a point at each of them and others spread evenly."""
    index = steps[-1]
    x = np.union1d(np.linspace(0, index, _POINTS).round().astype(int), steps)
    if period := shown.facts.period:  # both ends of each tooth, unless they are too many to draw
        tops = np.flatnonzero(np.diff(shown.records.numbers["cache_bytes"][: index + 1]) < 0)
        x = np.union1d(x, [*tops, *tops + 1]).astype(int) if len(tops) < _POINTS else x
    span = max(_SMOOTHING, index // _POINTS)

    def smoothed(losses: np.ndarray) -> np.ndarray:
        sums = np.append(0, losses[1 : index + 1].cumsum(dtype=float))
        ends = x[x < min(len(sums), len(losses))]
        starts = np.maximum(ends - span, 0)
        with np.errstate(invalid="ignore"):
            return (sums[ends] - sums[starts]) / (ends - starts)

    numbers = shown.records.numbers[x]
    return {
        "x": runs(x),
        "span": span,
        "mass": numbers["sink_mass"].mean((1, 2)),
        "headMass": numbers["sink_mass"][:, layer, head],
        "loss": smoothed(shown.records.numbers["loss"]),
        "baselines": {name: smoothed(losses) for name, losses in shown.baselines().items()},
        "megabytes": numbers["cache_bytes"] / 1e6 if period or _grows(shown) else None,
    }


def _grows(shown: Playback) -> bool:
    windows = shown.trace.info.native_windows
    return shown.facts.budget is None and not (windows and all(windows))
