"""The formats, against the engines' own rounding."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import hadamard

import explorer as ex
from explorer.core.cache.storage import PackedStorage
from explorer.policies.formats import FORMATS
from tests import heads, naive, tiny

VECTORS = Path(__file__).parents[3] / "shared/reference/vectors/turboquant.json"


def vectors(channels, dtype=torch.float32):
    """With outliers, a row of zeros, and a row of ties."""
    drawn = torch.randn(200, channels, generator=torch.Generator().manual_seed(0)) ** 3
    drawn[0], drawn[1] = 0, torch.arange(channels) % 17 / 2 - 4
    drawn[2] += 100
    return drawn.to(dtype)


def through(code, given):
    """The rounded vectors, and the bytes of one."""
    storage = PackedStorage(given.shape[-1], given.dtype, code)
    stored = storage.pack(given[None])
    assert stored.shape[2] == storage.empty(1, "cpu").shape[2]
    return storage.unpack(stored)[0], stored.shape[2]


def by_gguf(name, given, turn):
    kind = gguf.GGMLQuantizationType[name.upper()]
    matrix = torch.block_diag(*[torch.tensor(hadamard(turn)) / turn**0.5] * (len(given[0]) // turn))
    packed = gguf.quants.quantize((given @ matrix).numpy(), kind)
    return torch.tensor(gguf.quants.dequantize(packed, kind)) @ matrix, packed.shape[1]


@pytest.mark.parametrize("name", ["q8_0", "q5_0", "q4_0"])
@pytest.mark.parametrize(("channels", "turns"), [(96, (1, 1)), (64, (64, 64)), (384, (128, 64))])
def test_ggml_equals_gguf(name, channels, turns):
    for code, turn in zip(FORMATS[name][1:3], turns, strict=True):
        ours, size = through(code, vectors(channels))
        theirs, their_size = by_gguf(name, vectors(channels), turn)
        assert size == their_size
        # A rotation's last bit can tip a channel to the next level.
        assert ((ours - theirs).abs() <= 1e-4 * (turn > 1)).all(1).sum() >= 200 - 3 * (turn > 1)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mlx_equals_mlx(bits, dtype):
    mx, given = pytest.importorskip("mlx.core"), vectors(128, getattr(torch, dtype))
    parts = mx.quantize(mx.array(given.float().numpy()).astype(getattr(mx, dtype)), 64, bits)
    exact = (parts[0], *(each.astype(mx.float32) for each in parts[1:]))
    theirs = torch.tensor(np.array(mx.dequantize(*exact, 64, bits))).to(given.dtype)
    ours, size = through(FORMATS[f"mlx_{bits}bit"].keys, given)
    assert_allclose(ours.float(), theirs.float(), rtol=1e-6, atol=1e-5)
    assert size * len(given) == sum(each.nbytes for each in parts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fp8_equals_a_clamped_cast(dtype):
    given = vectors(64, dtype) * 30
    ours, size = through(FORMATS["fp8_e4m3"].keys, given)
    assert torch.equal(ours, given.clamp(-448, 448).to(torch.float8_e4m3fn).to(dtype))
    assert size == 64


@pytest.mark.skipif(not VECTORS.exists(), reason="needs the outputs of vLLM's kernels")
def test_turboquant_agrees_with_vllm():
    for case in json.loads(VECTORS.read_text()):
        sizes = []
        for code, part in zip(FORMATS[case["format"]][1:3], ("keys", "values"), strict=True):
            ours, size = through(code, torch.tensor(case[part]))
            assert_allclose(ours, case[f"rounded_{part}"], atol=0.01)
            sizes.append(size)
        assert sum(sizes) == case["bytes_a_head"]


@pytest.mark.parametrize(
    ("name", "size"), [("k8v4", 100), ("4bit_nc", 70), ("k3v4_nc", 62), ("3bit_nc", 54)]
)
def test_turboquant_spares_the_outer_layers_except_in_a_hybrid(name, size):
    policy = ex.Quantized(ex.Dense(), format=f"turboquant_{name}")
    model = ex.wrap(tiny.build(head_dim=64, num_hidden_layers=5))
    step = tiny.run(model, policy, tiny.ids(9), [5]).last
    assert step.cache_bytes == 10 * 2 * (size + 4 * 256)
    assert_array_equal(step.rounding_error > 0.01, [[0, 0, 1, 0, 0]] * 2)
    assert (tiny.run(tiny.model("qwen3_5"), policy, [5]).last.rounding_error > 0.01).all()


def test_a_stream_in_a_pair_of_formats_equals_naive(monkeypatch, tmp_path):
    def rounded(vector, _):
        name = next(names)
        kept = by_gguf(name, vector[None], 64)[0][0]
        squares[name].append([float(x.square().sum()) for x in (kept - vector, vector)])
        return kept

    hf_model, ids = tiny.build(head_dim=64, num_hidden_layers=1), tiny.ids(20)
    names, squares = iter(["q5_0", "q4_0"] * 40), {"q5_0": [], "q4_0": []}
    monkeypatch.setattr(heads, "rounded", rounded)
    policy = ex.Quantized(ex.H2O(4, 5), format="q5_0/q4_0")
    stream = tiny.run(ex.wrap(hf_model), policy, ids[:12], ids[12:13], ids[13:])
    heads.assert_equal(stream, heads.Run(hf_model, ids, heads.keep_best(heads.h2o, [9], 5), True))
    assert stream.last.cache_bytes == 9 * 2 * (44 + 36)
    sums = np.reshape(list(squares.values()), (2, 20, 2, 2)).sum(2)
    errors = [step.rounding_error[:, 0] for step in stream.trace]
    assert_allclose(errors, np.sqrt(sums[..., 0] / sums[..., 1]).T, rtol=1e-3)
    stream.trace.save(tmp_path / "run")
    assert ex.open_trace(tmp_path / "run") == stream.trace


def test_the_shape_of_a_pass_matters_only_where_it_tips_a_channel_to_the_next_level():
    model, policy = tiny.real(tiny.PYTHIA), ex.Quantized(ex.Sink(4, 60), 8)
    ids = model.tokenizer(ex.sample_text())["input_ids"][:60]
    whole, singly = tiny.run(model, policy, ids), tiny.run(model, policy, *([x] for x in ids))
    levels = (x.engine.cache.stores[0].vectors.keys[:, :60, :64].int() for x in (whole, singly))
    gaps = (next(levels) - next(levels)).abs()  # of the first layer, whose input is the same
    assert gaps.max() <= 1 and gaps.float().mean() < 1e-3
    assert abs(whole.nll.mean() - singly.nll.mean()) < 0.05


@pytest.mark.parametrize(
    ("family", "given", "words"),
    [
        ("llama", {"format": "q4_0"}, "multiple of 32, and these have 8"),
        ("mimo", {"format": "turboquant_3bit_nc"}, "a power of two"),
        ("deepseek", {"format": "fp8_e4m3"}, "latents"),
        ("llama", {"format": "q3_k"}, "format must be one of 'q8_0'"),
        ("llama", {"format": "q4_0", "bits": 4}, "not both"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(family, given, words):
    with pytest.raises(ValueError, match=words):
        ex.Stream(tiny.model(family), ex.Quantized(ex.Dense(), **given))


@pytest.mark.parametrize("singly", [False, True])
def test_fp8_rounds_the_queries_too(singly):
    def attend(module, query, key, value, attention_mask, scaling, **_):
        query, key, value = (x.to(torch.float8_e4m3fn).float() for x in (query, key, value))
        options = {"is_causal": True, "scale": scaling, "enable_gqa": True}
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)
        return output.transpose(1, 2), None

    transformers.AttentionInterface.register("all_in_fp8", attend)
    hf_model, ids = tiny.build(), tiny.ids(20)
    hf_model.set_attn_implementation("all_in_fp8")
    pieces = [[token] for token in ids] if singly else [ids]
    stream = tiny.run(tiny.model(), ex.Quantized(ex.Dense(), format="fp8_e4m3"), *pieces)
    expected = naive.losses(naive.stock(hf_model, ids).logits[0], ids)
    np.testing.assert_allclose(stream.nll, expected, atol=1e-3)
