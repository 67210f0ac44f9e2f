"""The record of the Sink tokens tab: which cached tokens soak up attention, and what marks them."""

from typing import TypedDict

import numpy as np

from explorer.app.state.playback import Playback
from explorer.record.detail import Detail
from explorer.record.info import EMPTY

NEAR = 8  # queries this close to a token read it for its meaning, and are not counted
_STRONGEST, _FIRST, _MOST = 32, 8, 96  # tokens shown; the newest fill up the rest


class SinksRecord(TypedDict):
    index: int
    queries: int
    near: int
    held: int  # the tokens that have a figure, of which `origins` are shown
    origins: np.ndarray
    labels: list[str]
    # Each is [layers, origins], and NaN where a layer does not hold the token.
    received: np.ndarray
    keyNorms: np.ndarray
    valueNorms: np.ndarray
    hiddenSizes: np.ndarray | None


def sinks_record(shown: Playback, index: int) -> SinksRecord | None:
    details, records = shown.recent_details(index), shown.records
    if not details:
        return None
    now, layers = details[index], shown.trace.info.layers
    tokens = np.unique(now.origins[(now.origins != EMPTY) & (now.origins <= index - NEAR)])
    # Where keys are made afresh for every query, those of earlier queries were other keys.
    details = details if now.norms is None else {index: now}
    sums, queries = np.zeros((layers, len(tokens))), np.zeros(len(tokens))
    for at, detail in details.items():
        counted = tokens <= at - NEAR
        attention = np.exp(detail.log_attention(), dtype=np.float32)
        by_group = attention.reshape(layers, shown.trace.info.groups, -1, attention.shape[-1])
        sums += counted * _by_token(by_group.mean(2), detail, tokens).sum(1)
        queries += counted
    received = sums / (queries * shown.trace.info.groups)

    strongest = np.argsort(-received.mean(0))[:_STRONGEST]
    wanted = [*strongest.tolist(), *range(len(tokens))[:_FIRST], *reversed(range(len(tokens)))]
    chosen = sorted(list(dict.fromkeys(wanted))[:_MOST])
    origins = tokens[chosen]
    if now.norms is None:
        norms = [records.numbers[name][origins].mean(2).T for name in ("key_norm", "value_norm")]
    else:
        norms = [_by_token(each, now, origins).mean(1) for each in now.norms]
    holds = _by_token(np.ones(now.origins.shape), now, origins).any(1)
    hidden = shown.hidden_sizes(index, origins)
    return {
        "index": index,
        "queries": len(details),
        "near": NEAR,
        "held": len(tokens),
        "origins": origins,
        "labels": [records.label(int(x)) for x in records.numbers["token_id"][origins]],
        "received": np.where(holds, received[:, chosen], np.nan),
        "keyNorms": np.where(holds, norms[0], np.nan),
        "valueNorms": np.where(holds, norms[1], np.nan),
        "hiddenSizes": None if hidden is None else hidden.T,
    }


def _by_token(values: np.ndarray, detail: Detail, tokens: np.ndarray) -> np.ndarray:
    """[layers, groups, keys] becomes [layers, groups, tokens], with 0 where one is not held."""
    places = tokens.searchsorted(detail.origins)
    places[np.append(tokens, -2)[places] != detail.origins] = len(tokens)
    spread = np.zeros((*values.shape[:2], len(tokens) + 1), values.dtype)
    np.put_along_axis(spread, np.broadcast_to(places, values.shape), values, -1)
    return spread[..., :-1]
