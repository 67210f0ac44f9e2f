"""These tests need only the core's own packages and pytest, and no network."""

from functools import partial

import pytest
import torch

import explorer as ex
from explorer.core.speed import graphs
from tests import tiny, watch

_CUDA = pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=_CUDA)])
def captured(request, monkeypatch):
    """Makes tiny models whose steps are captured: as graphs on CUDA, and as traces on the CPU.

    A model's `counts` has its captures and replays.
    """
    device = request.param
    capture = graphs.CAPTURES.get(device, watch.trace)

    def counting(counts, step):
        replay = capture(step)
        counts["captures"] += 1
        return lambda: counts.update(replays=counts["replays"] + 1) or replay()

    def build(family="llama", dtype=torch.float32, **changes):
        counts = {"captures": 0, "replays": 0}
        with monkeypatch.context() as patch:
            patch.setitem(graphs.CAPTURES, device, partial(counting, counts))
            model = ex.wrap(tiny.build(family, **changes).to(device, dtype))
        model.counts = counts
        return model

    return build
