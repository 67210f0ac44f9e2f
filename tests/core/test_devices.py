import pickle
from functools import partial

import pytest
import torch
from numpy.testing import assert_allclose

import explorer as ex
from explorer.loading import parts as loading
from tests import naive, tiny


def expected():
    return tiny.run(tiny.model(), ex.Sink(2, 9), tiny.ids(60))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_half_precision_is_close_and_halves_the_cache(bare_folder, dtype, tolerance):
    model = ex.load(bare_folder, device="cpu", dtype=dtype)
    stream = tiny.run(model, ex.Sink(2, 9), tiny.ids(60))
    assert model.dtype == dtype
    assert abs(stream.nll - expected().nll).mean() < tolerance
    assert stream.last.cache_bytes * 2 == expected().last.cache_bytes
    assert len(tiny.written(stream, 10, ex.Lookahead())) == 10


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_layers_offloaded_to_disk(tmp_path, family):
    hf_model = tiny.build(family)
    hf_model.save_pretrained(tmp_path)
    prefix, base = hf_model.base_model_prefix, hf_model.base_model
    layers = "layers" if family == "llama" else "h"
    places = {f"{prefix}.{name}": "cpu" for name, _ in base.named_children() if name != layers}
    places |= {"lm_head": "cpu", f"{prefix}.{layers}.0": "cpu", f"{prefix}.{layers}.1": "disk"}
    model = ex.load(tmp_path, device_map=places, offload_folder=tmp_path / "offload", compile=True)
    assert any(weight.is_meta for weight in model.hf_model.parameters())
    streams = [
        tiny.run(each, ex.Sink(2, 9), tiny.ids(40), [5]) for each in (model, tiny.model(family))
    ]
    assert_allclose(streams[0].nll, streams[1].nll, atol=1e-4)


@pytest.mark.parametrize(
    ("cuda", "mps", "kind"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_the_best_device_is_chosen(monkeypatch, cuda, mps, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.mps, "is_available", lambda: mps)
    assert loading.pick_device("auto").type == kind


@pytest.mark.parametrize("threads", [1, 3, 4])
def test_the_faster_weight_products_equal_stock(threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    hf_model = tiny.build(hidden_size=256, intermediate_size=384, mlp_bias=True)
    with torch.no_grad():
        for name, weight in hf_model.model.layers.named_parameters():
            weight.normal_(1 if "norm" in name else 0, 0.05)
    ids = tiny.ids(100)
    stream = tiny.run(ex.wrap(hf_model), ex.Dense(), ids[:80], ids[80:98], ids[98:99], ids[99:])
    assert_allclose(stream.nll, naive.losses(naive.stock(hf_model, ids).logits[0], ids), atol=2e-4)


def test_models_travel_to_other_processes(bare_folder):
    by_name = pickle.dumps(ex.load(bare_folder, device="cpu"))
    assert len(by_name) < 1000
    for data in (by_name, pickle.dumps(ex.wrap(tiny.build()))):
        assert_allclose(
            tiny.run(pickle.loads(data), ex.Sink(2, 9), tiny.ids(60)).nll, expected().nll, atol=1e-5
        )


def test_pythia_is_refused_in_half_precision_for_its_attention():
    with pytest.raises(ValueError, match=r"rounding moves \d+% of its attention; load it in"):
        ex.load(tiny.PYTHIA, "cpu", "bfloat16")


def test_the_advice_for_a_wrapped_model_that_overflows_works():
    hf_model = tiny.build().half()
    for name in ("gate_proj", "up_proj"):
        hf_model.model.layers[0].mlp.get_submodule(name).weight.data *= 1000
    with pytest.raises(ValueError, match=r"overflows.*\.float\(\)") as refusal:
        ex.wrap(hf_model)
    assert "dtype=" not in str(refusal.value)
    assert ex.wrap(hf_model.float()).dtype == "float32"
