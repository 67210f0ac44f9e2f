"""Which tokens the perplexity covers. They are the same in all lanes."""

from collections.abc import Sequence
from typing import NamedTuple

from explorer.app.state.playback import Playback


class Scored(NamedTuple):
    first: int = 1  # a stream index
    words: str = "so far"


def scored_tokens(lanes: Sequence[Playback], index: int) -> Scored:
    """Return the tokens since the latest event before step `index`."""
    events = scoring_events(lanes).items()
    begun = (Scored(step + 1, f"since {name}") for name, step in events if step < index)
    return max(begun, default=Scored())


def scoring_events(lanes: Sequence[Playback]) -> dict[str, int]:
    """Return the steps after which the perplexity starts afresh, by name.

    They are the first eviction, and a knock-out in which alone two lanes differ. A saved run has
    those that were on show, which may be its neighbour's.
    """
    if not lanes:
        return {}
    events = dict(lanes[0].records.scored_after)
    if evictions := [x.records.first_eviction for x in lanes if x.records.first_eviction]:
        events.setdefault("first eviction", min(evictions))
    first, last = lanes[0].facts, lanes[-1].facts
    is_what_if = first.label in last.label and first.pins == last.pins
    change = min((x["start"] for x in last.knockouts if x not in first.knockouts), default=0)
    if is_what_if and change:
        events["the change"] = change
    return events
