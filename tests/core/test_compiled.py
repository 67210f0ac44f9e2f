import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from numpy.testing import assert_allclose
from torch._dynamo.utils import counters
from torch._functorch import config as functorch
from torch._inductor import config as inductor

import explorer as ex
from explorer.core.speed import compiled
from tests import own, tiny

IDS = tiny.ids(90)


def stepped(model, policy):
    return tiny.run(model, policy, IDS[:50], *([token] for token in IDS[50:]))


@pytest.mark.slow
@pytest.mark.compiled
def test_compiled_steps_agree_and_other_settings_compile_nothing_again(monkeypatch):
    hf_model = tiny.build(hidden_size=256, intermediate_size=256, num_hidden_layers=3)
    with torch.no_grad():
        for weight in hf_model.model.layers.parameters():
            weight *= 0.3
    fast, plain = ex.wrap(hf_model, compile=True), ex.wrap(hf_model, compile=False)
    step, calls = compiled._step, []
    monkeypatch.setattr(compiled, "_step", lambda *given: calls.append(1) or step(*given))
    before = counters["stats"]["unique_graphs"]
    for policy in (
        ex.Sink(4, 40),
        ex.Sink(0, 36),
        ex.Sink(9, 70, "stale"),
        ex.Sink(40, 3),
        ex.Sink(1, 3),
        ex.Dense(),
        ex.SnapKV(20, 4, 3, "avg"),
        ex.H2O(20, 20),
    ):
        calls.clear()
        ours, theirs = stepped(fast, policy), stepped(plain, policy)
        assert len(calls) == 40, policy
        assert fast.passes.compiled.ready
        assert_allclose(ours.nll, theirs.nll, atol=5e-4)
        assert_allclose(ours.trace.sink_mass, theirs.trace.sink_mass, atol=1e-4)
        assert_allclose(ours.last.attention, theirs.last.attention, atol=1e-4)
    assert counters["stats"]["unique_graphs"] - before == 2  # one layer, and the output head


@torch.compiler.config.patch(force_disable_caches=True)
def test_with_no_compiler_the_plain_step_runs():
    model, words = ex.wrap(tiny.build(), compile=True), "so the plain one runs.*C.. compiler"
    absent = inductor.patch({"cpp.cxx": (None, "no-such-compiler")})
    with absent, pytest.warns(UserWarning, match=words):
        stream = stepped(model, ex.Sink(4, 40))
    assert_allclose(stream.nll, stepped(tiny.model(), ex.Sink(4, 40)).nll, atol=1e-5)


@pytest.mark.slow
@pytest.mark.compiled
@functorch.patch(enable_autograd_cache=False)
def test_a_real_compile_disturbs_no_step_in_another_thread():
    def score(view):
        untouched = torch.nn.Module.__call__ is call and not torch.compiler.is_compiling()
        seen.append(untouched)
        return view.previous + view.attention.mean(1)

    def keep_stepping():
        runs = [stepped(tiny.model(), policy).nll]
        while not finished.is_set():
            runs.append(stepped(tiny.model(), policy).nll)
        return runs

    call, seen, policy = torch.nn.Module.__call__, [], own.scorer(score, capacity=40)
    expected, fast = stepped(tiny.model(), policy).nll, ex.wrap(tiny.build(), compile=True)
    finished = threading.Event()
    with ThreadPoolExecutor(2) as threads:
        others = [threads.submit(keep_stepping) for _ in range(2)]
        try:
            ours = stepped(fast, policy)
        finally:
            finished.set()
    assert fast.passes.compiled.ready
    assert all(seen)
    for nll in (ours.nll, *others[0].result(), *others[1].result()):
        assert_allclose(nll, expected, atol=2e-4)


def test_only_the_main_thread_compiles_unasked(monkeypatch):
    calls = []
    monkeypatch.setattr(compiled, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(compiled.CompiledStep, "_compile", lambda *_: calls.append(1))
    model = ex.wrap(tiny.build())
    with ThreadPoolExecutor(1) as worker:
        worker.submit(stepped, model, ex.Sink(4, 40)).result()
    assert calls == []
    stepped(model, ex.Sink(4, 40))
    assert calls == [1]
