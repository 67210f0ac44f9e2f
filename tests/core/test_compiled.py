import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from transformers.models.llama import modeling_llama

import explorer as ex
from explorer.core.attention.single import Single
from explorer.core.speed import compiled
from tests import tiny

IDS = tiny.ids(90)


def stepped(model, policy):
    return tiny.run(model, policy, IDS[:50], *([token] for token in IDS[50:]))


def wide():
    hf_model = tiny.build(hidden_size=256, intermediate_size=256, num_hidden_layers=3)
    with torch.no_grad():
        for weight in hf_model.model.layers.parameters():
            weight *= 0.3
    return hf_model


@pytest.fixture(scope="module", autouse=True)
def packages(tmp_path_factory):
    """The folder of compiled code, which starts empty."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(home := tmp_path_factory.mktemp("torch")))
        yield home / "hub" / "sink-explorer"


@pytest.fixture
def python_layers(monkeypatch):
    """Counts the layers that run a single token in Python."""
    calls, attend = [], Single.attend
    monkeypatch.setattr(Single, "attend", lambda *given: calls.append(1) or attend(*given))
    return calls


@pytest.mark.slow
@pytest.mark.compiled
def test_steps_go_on_while_it_compiles_unasked_and_are_replayed_as_they_ran(monkeypatch):
    monkeypatch.setattr(compiled, "_PATIENCE_SECONDS", 0)
    model = ex.wrap(wide())
    stream = ex.Stream(model, ex.H2O(8, 8), memory_mb=0)
    seen = stream.feed(IDS[:9]) or [step.attention for step in stream.generate(20)]
    assert not model.runner.is_compiled
    model.runner.compiled._compilation._process.wait()
    seen += [step.attention for step in stream.generate(20)]
    assert model.runner.is_compiled
    for index, attention in enumerate(seen, 9):
        assert_array_equal(stream.at(index).attention, attention)


@pytest.mark.slow
@pytest.mark.compiled
def test_compiled_steps_agree_and_other_settings_compile_nothing_again(packages, python_layers):
    fast, plain = ex.wrap(wide(), compile=True), ex.wrap(wide(), compile=False)
    stepped(fast, ex.Sink(4, 40))
    for policy in (
        *(ex.Sink(4, 40), ex.Sink(0, 36), ex.Sink(9, 70, "stale"), ex.Sink(40, 3), ex.Window(1)),
        *(ex.Dense(), ex.SnapKV(20, 4, 3, "avg"), ex.H2O(20, 20), ex.RKV(20, 9)),
    ):
        python_layers.clear()
        ours = stepped(fast, policy)
        assert python_layers == []
        theirs = stepped(plain, policy)
        assert_allclose(ours.nll, theirs.nll, atol=5e-4)
        assert_allclose(ours.trace.sink_mass, theirs.trace.sink_mass, atol=1e-4)
        assert_allclose(ours.last.attention, theirs.last.attention, atol=1e-4)
    assert len(list(packages.iterdir())) == 2  # one layer, and the output head


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize("change", ["values", "shape", "code"])
def test_compiled_steps_follow_new_weights_and_patched_code(monkeypatch, change):
    fast = ex.wrap(hf_model := wide(), compile=True)
    before, layer = stepped(fast, ex.Sink(4, 40)).nll, hf_model.model.layers[1]
    if change == "values":
        layer.mlp.up_proj.weight.data.neg_()
    elif change == "shape":
        layer.input_layernorm.weight.data = torch.tensor([3.0])
    else:
        monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, states: states)
    after = stepped(fast, ex.Sink(4, 40)).nll
    assert_allclose(after, tiny.run(fast, ex.Sink(4, 40), IDS).nll, atol=5e-4)
    assert abs(after - before).max() > 0.01


@pytest.mark.slow
def test_with_no_compiler_the_plain_step_runs(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="so the plain one runs.*compiler"):
        stream = stepped(ex.wrap(tiny.build(), compile=True), ex.Sink(4, 40))
    assert_allclose(stream.nll, stepped(tiny.model(), ex.Sink(4, 40)).nll, atol=1e-5)
