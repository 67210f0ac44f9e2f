"""What only a simulated device can show here. test_gpu.py runs on one too."""

import pytest
import torch
from numpy.testing import assert_allclose

import explorer as ex
from explorer.core.attention import fused, kernels, single
from explorer.loading import precision
from explorer.policies import H2O
from explorer.policies.numbering import SinkNumbering
from tests import tiny
from tests.device.simulated import simulating


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_simulation_objects_as_a_device_would(kind):
    with simulating(kind) as copies:
        there = torch.ones(2, 2).to(kind)[0] * 2
        assert (there.device.type, there.cpu().device.type) == (kind, "cpu")
        assert copies == {"in": 1, "out": 1}
        with pytest.raises(RuntimeError, match="two devices"):
            there + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            there.numpy()


def test_a_step_on_the_device_has_one_copy_each_way(bare_folder):
    with simulating("cuda") as copies:
        stream = tiny.run(ex.load(bare_folder, compile=False), ex.H2O(4, 4), tiny.ids(20), [5])
        copies.clear()
        stream.feed([6])
        assert +copies == {"in": 1, "out": 1}


@pytest.mark.parametrize(
    ("kind", "free", "capability", "scale", "dtype"),
    [
        ("cuda", 1e9, (7, 5), 1, "float32"),
        ("mps", 1e9, (8, 0), 1, "float32"),
        ("cuda", 2e5, (8, 0), 1, "float16"),
        ("mps", 2e5, (8, 0), 1, "float16"),
        ("cuda", 2e5, (8, 0), 1e3, "bfloat16"),  # float16 overflows
        ("cuda", 2e5, (7, 5), 1e3, "float32"),
        ("cuda", 2e5, (8, 0), 1e-3, "bfloat16"),  # float16 passes the self-check, but underflows
    ],
)
def test_the_precision_that_auto_picks(tmp_path, monkeypatch, kind, free, capability, scale, dtype):
    hf_model = tiny.build()
    mlp = hf_model.model.layers[0].mlp
    for name in ("gate_proj", "up_proj"):
        mlp.get_submodule(name).weight.data *= scale * (0.1 if scale < 1 else 1)
    mlp.down_proj.weight.data *= 1e4 if scale < 1 else 1
    if scale < 1:  # so that what underflows matters
        hf_model.model.embed_tokens.weight.data *= 1e-3
        hf_model.model.layers[0].self_attn.o_proj.weight.data *= 1e-3
    hf_model.save_pretrained(tmp_path)
    monkeypatch.setattr(precision, "free_memory", lambda _: free)
    with simulating(kind, capability=capability):
        info = ex.Stream(ex.load(tmp_path)).trace.info
    assert (info.device, info.dtype) == (f"{kind}:0", dtype)
    assert any("float32 would take" in note for note in info.notes) == (dtype != "float32")


@pytest.mark.parametrize(
    ("capability", "dtype", "fuses"),
    [((7, 5), "bfloat16", False), ((7, 5), "float16", True), ((8, 0), "bfloat16", True)],
)
def test_chunks_are_sized_by_the_kernel_that_runs(bare_folder, capability, dtype, fuses):
    with simulating("cuda", capability=capability):
        stream = ex.Stream(ex.load(bare_folder, dtype=dtype), ex.Dense(), memory_mb=0)
        sizes = [len(each.tokens) for each in stream.chunks(tiny.ids(1100))]
    assert sizes == ([1100] if fuses else [512, 512, 76])


def without_masks(query, key, value, mask, **options):
    mask = None if type(mask) is torch.Tensor else mask
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)


def misaligned(queries, keys):
    """Only in a cache that is smaller than any that stock transformers is compared on."""
    return kernels.products(queries, keys.roll(int(keys.shape[1] == 7), 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("owner", "name", "fault", "words"),
    [
        (fused, "scaled_dot_product_attention", without_masks, "fused attention"),
        (H2O, "scan_decay", 0.0, "H2O"),
        (SinkNumbering, "evicted_before", lambda _, index, origins: 0 * origins, "Sink"),
        (single, "products", misaligned, "single attention"),
    ],
)
def test_the_self_check_finds_a_faulty_device(monkeypatch, owner, name, fault, words, dtype):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(ValueError, match=f"failed the self-check: .*{words}"):
        ex.wrap(tiny.build().to(dtype))


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_changes_and_studies_on_the_device(bare_folder, kind):
    ids, policy = tiny.ids(30), ex.Knockout(ex.Pinned(ex.H2O(3, 3), [2, 9]), [0, 4], heads=[0, 3])

    def figures(model):
        studies = ex.knockout_map(model, ids).divergence, ex.eviction_cost(model, ids, policy).kl
        return *studies, tiny.run(model, policy, ids, [5], memory_mb=0).at(12).attention

    with simulating(kind):
        there = figures(ex.load(bare_folder))
    for ours, theirs in zip(there, figures(tiny.model()), strict=True):
        assert_allclose(ours, theirs, atol=1e-4)


def test_the_drop_in_replays_graphs_by_default_for_a_batch_too(bare_folder):
    ids, options = torch.tensor([tiny.ids(9, seed) for seed in range(3)]), {"max_new_tokens": 12}
    with simulating("cuda"):
        model = ex.AutoModelForCausalLM.from_pretrained(bare_folder).to("cuda")
        out = model.generate(ids.to("cuda"), **options, return_dict_in_generate=True)
        assert len(model.sink_model.runner.graphs) == 1
        assert out.sequences.tolist() == tiny.model().hf_model.generate(ids, **options).tolist()


@pytest.mark.parametrize("chunk", [None, 64])
def test_a_long_prompt_takes_flash_attention(bare_folder, monkeypatch, chunk):
    def attend(query, key, value, mask, **options):
        calls.append((type(mask) is torch.Tensor, key.shape[:2], key.shape[3], value.shape[3]))
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)

    calls, ids = [], torch.tensor([tiny.ids(200)])
    with simulating("cuda"):
        model = ex.AutoModelForCausalLM.from_pretrained(bare_folder, dtype=torch.bfloat16).to(
            "cuda"
        )
        model(ids[:, :1].to("cuda"))
        monkeypatch.setattr(fused, "scaled_dot_product_attention", attend)
        options = {"policy": ex.SnapKV(40, 8), "prefill_chunk_size": chunk, "max_new_tokens": 1}
        model.generate(ids.to("cuda"), **options)
    assert calls == [(False, (2, 1), 8, 8)] * (8 if chunk else 2)  # no mask, and the cache as it is
