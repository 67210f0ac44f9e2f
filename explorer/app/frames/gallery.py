"""The record of the All heads tab: a small map of each head, and figures to sort them by."""

from typing import TypedDict

import numpy as np

from explorer.app.state.nearby_steps import RECENT_STEPS
from explorer.app.state.page_state import ORDERS, THUMBNAILS
from explorer.app.state.playback import Playback
from explorer.policies.base import STAND_IN_SINKS
from explorer.record.detail import Detail
from explorer.record.info import EMPTY, RunInfo

_COLUMNS = 32
_DECADES = 4
_MOST_LEADING = 4  # columns for the first tokens


class GalleryRecord(TypedDict):
    index: int
    queries: int  # the rows of a map: the newest steps, oldest first
    columns: int
    order: str
    heads: np.ndarray  # of this page, in order, as layer × heads + head
    levels: np.ndarray  # [heads, queries, columns]: 0 is not held, 1 to 255 are 1e-4 to 1
    sinkMass: np.ndarray
    lookBack: np.ndarray
    copying: np.ndarray | None


def gallery_record(shown: Playback, index: int, order: str, page: int) -> GalleryRecord | None:
    details = dict(sorted(shown.recent_details(index, RECENT_STEPS).items()))
    if not details:
        return None
    info, lead = shown.trace.info, shown.facts.sinks or STAND_IN_SINKS
    mass = shown.records.numbers["sink_mass"][min(details) : index + 1].mean(0).ravel()
    back = _look_back(details, info, lead)
    copying = None if shown.copying is None else shown.copying.ravel()
    figure = dict(zip(ORDERS, (None, mass, back, copying), strict=True))[order]
    heads = np.arange(len(mass)) if figure is None else np.argsort(-figure, stable=True)
    heads = heads[min(page, (len(heads) - 1) // THUMBNAILS) * THUMBNAILS :][:THUMBNAILS]
    return {
        "index": index,
        "queries": len(details),
        "columns": _COLUMNS,
        "order": ORDERS[0] if figure is None else order,
        "heads": heads,
        "levels": _thumbnails(details, info, heads, lead),
        "sinkMass": mass[heads],
        "lookBack": back[heads],
        "copying": None if copying is None else copying[heads],
    }


def _look_back(details: dict[int, Detail], info: RunInfo, lead: int) -> np.ndarray:
    """[layers × heads]: the mean distance in the text of the attention that is not on the sinks."""
    weights, distances = np.zeros((2, info.layers, info.heads))
    for index, detail in details.items():
        origins = detail.origins[:, :, None]
        attention = np.exp(detail.log_attention(), dtype=np.float32)
        attention = attention.reshape(info.layers, info.groups, -1, origins.shape[-1])
        attention *= origins >= lead
        weights += attention.sum(-1).reshape(weights.shape)
        distances += (attention * (index - origins)).sum(-1).reshape(weights.shape)
    return (distances / np.maximum(weights, 1e-30)).ravel()


def _thumbnails(
    details: dict[int, Detail], info: RunInfo, heads: np.ndarray, lead: int
) -> np.ndarray:
    """The first tokens, then the text from the oldest other key on. The strongest key shows."""
    layer, head = np.divmod(heads, info.heads)
    index = max(details)
    later_keys = (each.origins[each.origins >= lead] for each in details.values())
    oldest = min(keys.min(initial=max(index, lead)) for keys in later_keys)
    leading = min(lead, _MOST_LEADING)
    span = max(index + 1 - oldest, _COLUMNS - leading)
    levels = np.zeros((len(heads), len(details), _COLUMNS), np.uint8)
    for line, detail in enumerate(details.values()):
        layers, groups, _ = detail.origins.shape
        origins = detail.origins[layer % layers, (head * info.groups // info.heads) % groups]
        later = leading + (origins - oldest).astype(np.int64) * (_COLUMNS - leading) // span
        columns = np.where(origins < lead, origins * leading // lead, later)
        logs = detail.logits[layer, head] - detail.normalizer[layer, head, None]
        shades = 1.5 + 254 * (1 + logs / (_DECADES * np.log(10))).clip(0, 1)
        held = origins != EMPTY
        places = (np.arange(len(heads))[:, None] * len(details) + line) * _COLUMNS + columns
        np.maximum.at(levels.reshape(-1), places[held], shades[held].astype(np.uint8))
    return levels
