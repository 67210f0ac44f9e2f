"""Studies, against reading their texts once."""

from collections.abc import Iterator
from functools import partial

from explorer.bench.measure import Row, interleaved, ratio
from explorer.bench.steps import token_ids
from explorer.core.stream import Stream
from explorer.loading.load import load
from explorer.policies import Dense
from explorer.studies.knockouts import knockout_map


def knockouts(name: str, device: str) -> Iterator[Row]:
    model = load(name, device, compile=False)
    ids = token_ids(model, 256)
    ours, once = interleaved(
        2, partial(knockout_map, model, ids), lambda: Stream(model, Dense()).feed(ids)
    )
    yield ratio("The knock-out map by layer, 256 tokens", "one reading", ours, once, 20)
