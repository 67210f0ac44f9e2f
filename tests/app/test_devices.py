import pytest

import explorer as ex
from tests import tiny
from tests.device.simulated import simulating


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_worker_on_a_simulated_device(show, model_folder, kind):
    with simulating(kind):
        view = show(ex.H2O(8, 8), model_folder, text=ex.sample_text()[:200], memory_mb=1)
        assert view.parts["run"]["machine"].startswith(f"{kind}:0 · float32")
        for tab in ("Sink tokens", "All heads", "Live"):
            assert not view.use("Tab", tab).error
        assert view.parts["sinks"]["hiddenSizes"] is not None
        view.do("change", "hide", 0, 0, 20, False).use("Mode", "Generate").do("play", False)
        assert not view.rest().do("seek", 40).error
    view.assert_equals_fresh_run(tiny.speaker())
