"""The record of the Lookahead pass that a step came from."""

from typing import NotRequired, TypedDict

import numpy as np

from explorer.app.state.playback import Playback
from explorer.decoders.base import lineage


class Timing(TypedDict):
    """Of the first tokens, which greedy decoding has written too."""

    tokens: int
    parted: int | None  # the first in which the two texts differ
    ours: float  # seconds
    greedy: float


class LookaheadRecord(TypedDict):
    current: str
    grid: list[list[str]]
    candidates: list[list[str]]
    agreed: list[int]
    pool: list[list[str]]
    poolSize: int
    mask: np.ndarray
    tokens: int
    passes: int
    timing: NotRequired[Timing]


def lookahead_record(shown: Playback, index: int) -> LookaheadRecord | None:
    records, start = shown.records, index
    numbers = records.numbers[: index + 1]
    while start and not numbers["starts_pass"][start]:
        start -= 1
    kept = records.details.get(start)
    if (guesses := kept.guesses if kept else shown.nearby.guesses.get(start)) is None:
        return None

    def labelled(rows: list[list[int]]) -> list[list[str]]:
        return [[records.label(token) for token in tokens] for tokens in rows]

    mask, generated = lineage(guesses.parents), numbers["generated"]
    if (policy := shown.built_in_policy) and policy.rules.foreseeable:
        at = start + mask.sum(1) - 1
        mask &= policy.as_run(shiftable=True).unwrapped.sees(at[:, None], at)
    record: LookaheadRecord = {
        "current": shown.trace[start].label,
        "grid": labelled(guesses.grid),
        "candidates": labelled(guesses.candidates),
        "agreed": guesses.agreed,
        "pool": labelled(guesses.pool),
        "poolSize": guesses.pool_size,
        "mask": mask,
        "tokens": int(generated.sum()),
        "passes": int(numbers["starts_pass"][generated].sum()),
    }
    if (greedy := shown.greedy) is not None:
        timed = np.flatnonzero(generated[: len(greedy)])
        ours, theirs = (
            float(each["seconds"][timed].sum()) for each in (numbers, greedy.records.numbers)
        )
        differing = timed[numbers["token_id"][timed] != greedy.records.numbers["token_id"][timed]]
        parted = int(differing[0]) if len(differing) else None
        record["timing"] = {"tokens": len(timed), "parted": parted, "ours": ours, "greedy": theirs}
    return record
