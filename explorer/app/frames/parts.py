"""Pure functions from a run to the parts of a frame. The live page and the export both use them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from explorer.app.frames.wire import runs
from explorer.app.state.playback import Playback
from explorer.core.decoders.base import lineage
from explorer.core.policies import Policy, Recompute, ScoringPolicy
from explorer.core.policies.base import STAND_IN_SINKS
from explorer.record.parts import EMPTY, Guesses
from explorer.record.trace import Trace

Part = dict[str, Any]
MAP_ROWS = 128
MOST_KEYS = 16_384  # beyond this a step takes too long, and too much, to be watched
TEXT_TOKENS = 1200
_EVICTED_SHOWN = 96
_POINTS = 240
_SMOOTHING = 16


def run(shown: Playback) -> Part:
    info, policy = shown.trace.info, shown.policy_as_run
    scoring = policy if isinstance(policy, ScoringPolicy) else None
    return {
        "model": info.model,
        "machine": f"{info.device} · {info.dtype} · {shown.status}",
        "selfCheck": shown.self_check,
        "layers": info.layers,
        "heads": info.heads,
        "groups": info.groups,
        "trainedLength": info.trained_length,
        "policy": shown.policy.label,
        "summary": shown.policy.summary,
        "positions": getattr(policy, "positions", None),
        "sinks": policy.sink_count,
        "massTokens": policy.sink_count or STAND_IN_SINKS,
        "budget": policy.budget,
        "grows": policy.budget is None,
        "firstEviction": shown.first_eviction,
        "scoreName": scoring and scoring.score_name,
        "protected": scoring and scoring.protected,
        "notes": [*info.notes, *shown.notes],
        "mapRows": MAP_ROWS,
        "textTokens": TEXT_TOKENS,
    }


def step(shown: Playback, index: int) -> Part:
    """What does not depend on the chosen head."""
    trace = shown.trace
    here, figures = trace[index], trace._figures[: index + 1]
    evicting = shown.first_eviction is not None and index > shown.first_eviction
    first = shown.first_eviction + 1 if shown.first_eviction and evicting else 1

    def perplexity(of: Trace) -> float | None:
        losses = of._figures["loss"][first : index + 1]
        return float(np.exp(losses.mean(dtype=float))) if len(of) > index >= first else None

    learned = here.learned_sink_mass if here.has_attention else None
    return {
        "index": index,
        "sinkMass": here.sink_mass,
        "learnedMass": None if learned is None else float(learned.mean()),
        "likeliest": here.likeliest,
        "scoredFrom": first,
        "perplexity": perplexity(trace),
        "baselines": {name: perplexity(other) for name, other in _compared(shown).items()},
        "cacheTokens": here.cache_tokens,
        "cacheBytes": here.cache_bytes,
        "rate": float(1 / figures["seconds"][-32:].mean()),
        "generated": here.generated,
        "lookahead": _lookahead(shown, index),
    }


def row(trace: Trace, index: int, layer: int, head: int) -> Part | None:
    """One query's keys in one head; None if its attention is no longer kept."""
    detail = trace._details.get(index)
    if detail is None:
        return None
    group = _group(trace, head)
    origins, positions = (
        array[layer % len(array), group % array.shape[1]]
        for array in (detail.origins, detail.positions)
    )
    real = slice(origins.searchsorted(EMPTY, "right"), None)  # any padding comes first
    part = {
        "index": index,
        "origins": runs(origins[real]),
        "positions": runs(positions[real]),
        "attention": detail.attention[layer, head, real],
        "normalizer": float(detail.normalizer[layer, head]),
    }
    if detail.scores is not None:
        part["scores"] = detail.scores[layer, group, real]
    if detail.norms is not None:
        part["keyNorms"], part["valueNorms"] = detail.norms[:, layer, group][:, real]
    return part


def plan(policy: Policy, index: int) -> Part | None:
    """The cache that `policy` will have at a step, if that is known without running the model."""
    if isinstance(policy, ScoringPolicy) or policy.size != policy.budget:
        return None
    at, origins = np.array(index), np.arange(index + 1)
    origins = origins[policy.sees(at, origins)][-MOST_KEYS:]
    positions = policy.position_ids(at, origins)
    if isinstance(policy, Recompute):  # it counts from the start of its window
        positions = positions - positions[0]
    return {
        "index": index,
        "sinks": policy.sink_count,
        "origins": runs(origins),
        "positions": runs(positions),
    }


def tokens_needed(shown: Playback, index: int, layer: int, head: int, reach: int) -> np.ndarray:
    """The stream indices whose text the screen may show. `reach` is the widest window in play."""
    trace, group = shown.trace, _group(shown.trace, head)
    back = min(TEXT_TOKENS, max(reach + _EVICTED_SHOWN, MAP_ROWS))
    spans = [np.arange(min(16, index + 1)), np.arange(max(0, index - back), index + 1)]
    # Any key of a row in the map was held by its oldest row, or has come since.
    for at in (max(0, index - MAP_ROWS + 1), index):
        if (detail := trace._details.get(at)) is not None:
            origins = detail.origins
            spans.append(origins[layer % len(origins), group % origins.shape[1]])
    needed = np.unique(np.concatenate(spans))
    return needed[needed != EMPTY]


def tokens(trace: Trace, indices: np.ndarray) -> Part:
    figures = trace._figures
    return {
        "index": runs(indices),
        "text": [trace._texts[index] for index in indices.tolist()],
        "label": [trace._label(token) for token in figures["token_id"][indices].tolist()],
        "loss": figures["loss"][indices],
        "generated": figures["generated"][indices],
    }


def norms(trace: Trace, indices: np.ndarray, layer: int, head: int) -> Part:
    where = indices, layer, _group(trace, head)
    figures = trace._figures
    return {
        "index": runs(indices),
        "key": figures["key_norm"][where],
        "value": figures["value_norm"][where],
    }


def series(shown: Playback, steps: Sequence[int], layer: int, head: int) -> Part:
    """Curves up to the last of `steps`, with a point at each of them and others spread evenly.

    A point of a loss curve is the mean of the `span` tokens up to it.
    """
    index = steps[-1]
    x = np.union1d(np.linspace(0, index, _POINTS).round().astype(int), steps)
    span = max(_SMOOTHING, index // _POINTS)

    def smoothed(trace: Trace) -> np.ndarray:
        sums = np.append(0, trace._figures["loss"][1 : index + 1].cumsum(dtype=float))
        ends = x[x < min(len(sums), len(trace))]
        starts = np.maximum(ends - span, 0)
        with np.errstate(invalid="ignore"):
            return (sums[ends] - sums[starts]) / (ends - starts)

    figures = shown.trace._figures[x]
    return {
        "x": runs(x),
        "span": span,
        "mass": figures["sink_mass"].mean((1, 2)),
        "headMass": figures["sink_mass"][:, layer, head],
        "loss": smoothed(shown.trace),
        "baselines": {name: smoothed(other) for name, other in _compared(shown).items()},
        "megabytes": figures["cache_bytes"] / 1e6 if shown.policy.budget is None else None,
    }


def selection(trace: Trace, layer: int, head: int) -> Part | None:
    if (chosen := trace.selection) is None:
        return None
    group = _group(trace, head)
    return {
        "votes": chosen.votes[layer, head],
        "pooled": chosen.pooled[layer, group],
        "kept": chosen.kept[layer, group],
        "window": int(chosen.windows[layer]),
    }


def retention(trace: Trace, index: int) -> Part | None:
    """For each key-value head, the share (0 to 255) that it holds of each stretch of the stream."""
    detail = trace._details.get(index)
    if detail is None or detail.origins.shape[:2] == (1, 1):
        return None
    origins = detail.origins.reshape(-1, detail.origins.shape[-1])
    width = index // 200 + 1
    sizes = np.bincount(np.arange(index + 1) // width)
    held = [np.bincount(own[own != EMPTY] // width, minlength=len(sizes)) for own in origins]
    shares = np.ceil(255 * np.array(held) / sizes).astype(np.uint8)
    return {"index": index, "width": width, "columns": len(sizes), "held": shares}


def _group(trace: Trace, head: int) -> int:
    return head * trace.info.groups // trace.info.heads


def _compared(shown: Playback) -> dict[str, Trace]:
    return {name: other for name, other in shown.baselines.items() if name != "greedy"}


def _lookahead(shown: Playback, index: int) -> Part | None:
    trace, start = shown.trace, index
    figures = trace._figures[: index + 1]
    while start and not figures["starts_pass"][start]:
        start -= 1
    detail = trace._details.get(start)
    if detail is None or detail.guesses is None:
        return None
    generated = figures["generated"]
    part = _guesses(shown, start, detail.guesses)
    part |= {"tokens": int(generated.sum()), "passes": int(figures["starts_pass"][generated].sum())}
    if (greedy := shown.baselines.get("greedy")) is not None:
        timed = np.flatnonzero(generated[: len(greedy)])
        seconds = [float(each._figures["seconds"][timed].sum()) for each in (trace, greedy)]
        part["timing"] = {"tokens": len(timed), "ours": seconds[0], "greedy": seconds[1]}
    return part


def _guesses(shown: Playback, start: int, guesses: Guesses) -> Part:
    def labelled(rows: list[list[int]]) -> list[list[str]]:
        return [[shown.trace._label(token) for token in tokens] for tokens in rows]

    follows = lineage(guesses.parents)
    at = start + follows.sum(1) - 1
    return {
        "current": shown.trace[start].label,
        "grid": labelled(guesses.grid),
        "candidates": labelled(guesses.candidates),
        "agreed": guesses.agreed,
        "pool": labelled(guesses.pool),
        "poolSize": guesses.pool_size,
        "mask": follows & shown.policy_as_run.sees(at[:, None], at),
    }
