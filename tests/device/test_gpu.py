"""On this machine's GPU, and on simulated ones."""

from contextlib import nullcontext

import pytest
import torch
from numpy.testing import assert_allclose

import explorer as ex
from explorer.loading import parts as loading
from explorer.policies import POLICIES
from tests import tiny
from tests.device.simulated import simulating

_REAL = [
    pytest.mark.gpu,
    pytest.mark.skipif(loading.pick_device("auto").type == "cpu", reason="no GPU"),
]


@pytest.fixture(
    params=[pytest.param(None, id="real", marks=_REAL), "cuda", "mps"], scope="module", autouse=True
)
def gpu(request):
    with simulating(request.param) if request.param else nullcontext():
        yield


@pytest.fixture(scope="module")
def model(gpu, bare_folder):
    return ex.load(bare_folder)


@pytest.mark.parametrize("memory_mb", [512, 0])
@pytest.mark.parametrize(
    "policy",
    [
        *(
            kind.sized(9)
            for name, kind in POLICIES.items()
            if name not in ("TriAttention", "KVzip")
        ),
        ex.TriAttention(9, 4, tiny.ids(20)),
        *(wrapper(ex.H2O(4, 5)) for wrapper in (ex.Adaptive, ex.Shifted)),
    ],
    ids=lambda policy: policy.label,
)
@pytest.mark.slow
def test_float32_equals_the_cpu(model, policy, memory_mb):
    pieces = tiny.ids(16), tiny.ids(7, 1), [5], [6]
    here, there = (
        tiny.run(each, policy, *pieces, memory_mb=memory_mb) for each in (model, tiny.model())
    )
    assert_allclose(here.nll, there.nll, atol=2e-3)
    assert_allclose(here.trace.sink_mass, there.trace.sink_mass, atol=2e-3)


def test_questions_on_a_context_that_kvzip_has_cut(model):
    on_the_cpu = tiny.speller()
    here, there = (
        tiny.run(each, ex.KVzip(9), tiny.ids(20)).ask(["Who?", "And when?"], 5)
        for each in (ex.wrap(model.hf_model, on_the_cpu.tokenizer), on_the_cpu)
    )
    assert here == there


@pytest.mark.parametrize(
    "decoder", [ex.Greedy(), ex.Sample(0.8, 20, 0.9, seed=1), ex.Contrastive(), ex.Lookahead()]
)
def test_decoders_write_what_they_do_on_the_cpu(model, decoder):
    here, there = (
        tiny.written(tiny.run(each, ex.Sink(2, 9), tiny.ids(20)), 12, decoder)
        for each in (model, tiny.model())
    )
    assert here == there


def test_the_drop_in_writes_what_stock_does(bare_folder):
    device = loading.pick_device("auto")
    ours = ex.AutoModelForCausalLM.from_pretrained(bare_folder, device_map=device, compile=True)
    ids, settings = torch.tensor([tiny.ids(20)], device=device), {"repetition_penalty": 1.2}
    settings |= {"min_new_tokens": 30, "max_new_tokens": 30, "suppress_tokens": [5]}
    assert ours.generate(ids, **settings).equal(tiny.build().to(device).generate(ids, **settings))


def test_float32_on_the_gpu_is_the_default(model):
    assert model.dtype == "float32" and not model.device.startswith("cpu")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_each_layers_cache_lives_with_its_layer(bare_folder):
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    second = dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1)
    model = ex.load(bare_folder, dtype="float32", device_map=first | second)
    here, there = (
        tiny.run(each, ex.Sink(2, 9), tiny.ids(60), [5]) for each in (model, tiny.model())
    )
    assert [each.vectors.keys.device.index for each in here.engine.cache.stores] == [0, 1]
    assert_allclose(here.nll, there.nll, atol=2e-3)
