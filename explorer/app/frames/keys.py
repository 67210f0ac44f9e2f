"""The records of what heads hold: their keys, the tokens behind those, and why they were kept."""

from typing import NotRequired, TypedDict

import numpy as np

from explorer.app.frames.overview import TEXT_TOKENS
from explorer.app.frames.wire import Runs, runs
from explorer.app.state.head_step import Head
from explorer.app.state.nearby_steps import MAP_ROWS
from explorer.app.state.playback import MOST_KEYS, Playback
from explorer.policies import Policy
from explorer.policies.describing import facts_of
from explorer.record.detail import Detail, Selection
from explorer.record.info import EMPTY, PolicyFacts, RunInfo
from explorer.record.records import Records

_EVICTED_SHOWN = 96


class RowRecord(TypedDict):
    """One query's keys in one head."""

    index: int
    origins: Runs
    positions: Runs
    logAttention: np.ndarray
    normalizer: float  # a logit is logAttention + normalizer
    scores: NotRequired[np.ndarray]
    stays: NotRequired[np.ndarray]
    keyNorms: NotRequired[np.ndarray]
    valueNorms: NotRequired[np.ndarray]


def row_record(shown: Playback, index: int, head: Head) -> RowRecord | None:
    """None if the step's attention is not at hand."""
    if (row := shown.row(index, head)) is None:
        return None
    record: RowRecord = {
        "index": index,
        "origins": runs(row.origins),
        "positions": runs(row.positions),
        "logAttention": row.log_attention,
        "normalizer": row.normalizer,
    }
    if row.scores is not None:
        record["scores"] = row.scores
        record["stays"] = _stays(row.scores, shown.facts) if row.stays is None else row.stays
    if row.norms is not None:
        record["keyNorms"], record["valueNorms"] = row.norms
    return record


def _stays(scores: np.ndarray, facts: PolicyFacts) -> np.ndarray:
    """Format 1 did not record which key went, but it was the lowest once the cache was full."""
    stays = np.ones(len(scores), bool)
    if facts.budget and len(scores) > facts.budget:
        stays[scores[: len(scores) - facts.protected].argmin()] = False
    return stays


class PlanRecord(TypedDict):
    index: int
    policy: str
    sinks: int
    summary: str
    scheme: str | None
    origins: Runs
    positions: Runs


def plan_record(policy: Policy, info: RunInfo, index: int, layer: int) -> PlanRecord | None:
    """The cache that `policy` will have at a step, if that is known without running the model."""
    if not policy.rules.foreseeable:
        return None
    rule = policy.as_run(shiftable=not info.learned_positions)
    at, origins = np.array(index), np.arange(index + 1)
    origins = origins[rule.sees(at, origins)][-MOST_KEYS:]
    first = origins[0] if rule.rules.rereads else 0  # which counts from the start of its window
    if info.native_windows and (window := info.native_windows[layer]):
        span = (rule.position_ids(at, at) - first) % window + 1 if info.chunked else window
        origins = origins[rule.rules.numbering.distances(at, origins) < span]
    facts = facts_of(policy, shiftable=not info.learned_positions)
    return {
        "index": index,
        "policy": facts.label,
        "sinks": facts.sinks,
        "summary": facts.summary,
        "scheme": facts.positions,
        "origins": runs(origins),
        "positions": runs(rule.position_ids(at, origins) - first),
    }


def tokens_needed(shown: Playback, index: int, head: Head, reach: int) -> np.ndarray:
    """The stream indices whose text the screen may show. `reach` is the widest window in play."""
    back = min(TEXT_TOKENS, max(reach + _EVICTED_SHOWN, MAP_ROWS))
    spans = [np.arange(min(16, index + 1)), np.arange(max(0, index - back), index + 1)]
    # Any key of a row in the map was held by its oldest row, or has come since.
    for at in (shown.cut_before_the_map(index, head), max(0, index - MAP_ROWS + 1), index):
        if at is not None and (row := shown.row(at, head)) is not None:
            spans.append(row.origins)
    return np.unique(np.concatenate(spans))


class TokensRecord(TypedDict):
    index: Runs
    text: list[str]
    label: list[str]
    loss: np.ndarray
    generated: np.ndarray
    speaker: np.ndarray | None
    drop: NotRequired[np.ndarray]


def tokens_record(shown: Playback, indices: np.ndarray) -> TokensRecord:
    records, numbers = shown.records, shown.records.numbers
    return {
        "index": runs(indices),
        "text": [records.texts[index] for index in indices.tolist()],
        "label": [records.label(token) for token in numbers["token_id"][indices].tolist()],
        "loss": numbers["loss"][indices],
        "generated": numbers["generated"][indices],
        "speaker": shown.speakers(indices),
    }


class NormsRecord(TypedDict):
    index: Runs
    key: np.ndarray
    value: np.ndarray


def norms_record(records: Records, indices: np.ndarray, layer: int, head: int) -> NormsRecord:
    where, numbers = (indices, layer, records.info.group_of(head)), records.numbers
    return {
        "index": runs(indices),
        "key": numbers["key_norm"][where],
        "value": numbers["value_norm"][where],
    }


class ContestRecord(TypedDict):
    """How the cut went in the layers whose heads competed with this one for a budget."""

    cutOff: float | None  # the best score among the keys that were evicted
    scores: list[float]  # the lowest, the lowest above 0 and the highest, which set the scale
    fewest: int  # of the prompt's keys that a head kept
    most: int
    isEveryLayer: bool


def _contest_record(chosen: Selection, windows: list[int | None], layer: int) -> ContestRecord:
    """`windows` are the layers' own. Only layers with the same window compete."""
    rivals = [window == windows[layer] for window in windows]
    pooled = chosen.pooled[rivals]
    kept = chosen.kept[rivals]
    is_ranked = np.isfinite(pooled)
    scores = pooled[is_ranked]
    losers = pooled[is_ranked & ~kept]
    highest = scores.max(initial=0)
    ends = scores.min(initial=highest), scores.min(initial=highest, where=scores > 0), highest
    counts = kept.sum(-1)
    return {
        "cutOff": float(losers.max()) if len(losers) else None,
        "scores": [float(end) for end in ends],
        "fewest": int(counts.min()),
        "most": int(counts.max()),
        "isEveryLayer": all(rivals),
    }


class SelectionRecord(TypedDict):
    votes: np.ndarray
    pooled: np.ndarray
    kept: np.ndarray
    window: int
    contest: ContestRecord | None


def selection_record(records: Records, layer: int, head: int) -> SelectionRecord | None:
    if (chosen := records.selection) is None:
        return None
    group = records.info.group_of(head)
    facts = records.info.policy_facts
    contest = None
    if facts and facts.one_budget:
        contest = _contest_record(chosen, records.info.native_windows, layer)
    return {
        "votes": chosen.votes[layer, head],
        "pooled": chosen.pooled[layer, group],
        "kept": chosen.kept[layer, group],
        "window": int(chosen.windows[layer]),
        "contest": contest,
    }


class RetentionRecord(TypedDict):
    index: int
    width: int  # tokens in a stretch
    columns: int
    held: np.ndarray  # for each key-value head, the share (0 to 255) that it holds of each stretch


def retention_record(detail: Detail | None, index: int) -> RetentionRecord | None:
    if detail is None or detail.origins.shape[:2] == (1, 1):
        return None
    origins = detail.origins.reshape(-1, detail.origins.shape[-1])
    width = index // 200 + 1
    sizes = np.bincount(np.arange(index + 1) // width)
    held = [np.bincount(own[own != EMPTY] // width, minlength=len(sizes)) for own in origins]
    shares = np.ceil(255 * np.array(held) / sizes).astype(np.uint8)
    return {"index": index, "width": width, "columns": len(sizes), "held": shares}
