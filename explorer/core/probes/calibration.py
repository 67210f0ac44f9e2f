"""Adds up a model's queries over a scorer's calibration text, in one dense reading."""

from torch import Tensor

from explorer.core import limits
from explorer.core.engine import Engine
from explorer.core.model.guards import on_device
from explorer.core.preparation import Runnable
from explorer.policies import Dense
from explorer.policies.base import ScoreBasedPolicy


def query_totals(model: Runnable, scorer: ScoreBasedPolicy, ids: list[int]) -> list[Tensor]:
    """Return by layer the sum of the scorer's `query_total`, up to the trained length of `ids`."""
    engine = Engine(model, Dense())
    anatomy = engine.anatomy
    most = min(anatomy.trained_length or len(ids), limits.longest_stream(engine.spec))
    totals: list[Tensor] = []
    for tried in engine.read(ids[:most]):
        with on_device():
            found = []
            for layer, result in zip(anatomy.layers, tried.outcome.output.results, strict=True):
                queries = result.queries.reshape(*result.queries.shape[:2], len(tried.tokens), -1)
                origins = tried.outcome.plan.arrivals.index_on(layer.device)
                partners = layer.rotary.partners(layer.device)
                found.append(scorer.query_total(queries.float(), origins, partners))
            totals = [a + b for a, b in zip(totals, found, strict=True)] if totals else found
    return totals
