import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from numpy.testing import assert_allclose
from torch._dynamo.utils import counters

import explorer as ex
from explorer.core.runtime import compiled
from tests import tiny

IDS = tiny.ids(90)


def stepped(model, policy):
    return tiny.run(model, policy, IDS[:50], *([token] for token in IDS[50:]))


@pytest.mark.compiled
def test_compiled_steps_agree_and_other_settings_compile_nothing_again():
    hf_model = tiny.build(hidden_size=256, intermediate_size=256, num_hidden_layers=3)
    with torch.no_grad():
        for weight in hf_model.model.layers.parameters():
            weight *= 0.3
    fast, plain = ex.wrap(hf_model, compile=True), ex.wrap(hf_model, compile=False)
    before = counters["stats"]["unique_graphs"]
    for policy in (
        ex.Sink(4, 40),
        ex.Sink(0, 36),
        ex.Sink(9, 70, "stale"),
        ex.Dense(),
        ex.H2O(20, 20),
    ):
        ours, theirs = stepped(fast, policy), stepped(plain, policy)
        assert fast.compiled.ready
        assert_allclose(ours.nll, theirs.nll, atol=5e-4)
        assert_allclose(ours.trace.sink_mass, theirs.trace.sink_mass, atol=1e-4)
        assert_allclose(ours.last.attention, theirs.last.attention, atol=1e-4)
    assert counters["stats"]["unique_graphs"] - before == 2  # one layer, and the output head


def test_with_no_compiler_the_plain_step_runs(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (None, "no-such-compiler"))
    monkeypatch.setattr("torch._inductor.config.force_disable_caches", True)
    model = ex.wrap(tiny.build(), compile=True)
    with pytest.warns(UserWarning, match="not compiled, so the plain one runs"):
        stream = stepped(model, ex.Sink(4, 40))
    assert_allclose(stream.nll, stepped(tiny.model(), ex.Sink(4, 40)).nll, atol=1e-5)


def test_a_worker_thread_never_waits_for_the_compiler(monkeypatch):
    started, release = threading.Event(), threading.Event()
    monkeypatch.setitem(compiled._PATIENCE_SECONDS, "cpu", 0)
    monkeypatch.setattr(
        compiled.CompiledStep, "_compile", lambda *_: (started.set(), release.wait(60))
    )
    with ThreadPoolExecutor(1) as worker:
        stream = worker.submit(stepped, ex.wrap(tiny.build()), ex.Sink(4, 40)).result()
    assert started.wait(60)
    assert len(stream) == 90
    assert any(thread.name == "sink-explorer-compile" for thread in threading.enumerate())
    release.set()
