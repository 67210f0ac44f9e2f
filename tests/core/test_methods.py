"""The newer methods, against the naive versions in tests/heads.py."""

import gc
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import explorer as ex
from explorer.core.cache.storage import PackedStorage
from explorer.policies.formats import format_named
from tests import heads, naive, tiny
from tests.core.test_policies import pieces

# No token comes twice, since equal tokens tie in the first layer and rounding would part them.
IDS = (3 + np.random.default_rng(0).permutation(tiny.VOCABULARY - 3)[:40]).tolist()
cuts = st.lists(st.integers(0, 39), max_size=4)
prompts = st.integers(8, 32)
poolings = st.tuples(st.sampled_from([1, 3, 7]), st.sampled_from(["max", "avg"]))
safeguards = st.sampled_from([0, 0.25, 0.5, 1])


@cache
def model(family="llama"):
    more = {"num_hidden_layers": 3} if family == "llama" else {}
    return ex.wrap(tiny.build(family, **more), compile=False)


def check(policy, evict, places, prompt=0, family="llama", bits=None):
    stream = tiny.run(model(family), policy, IDS[:prompt], *pieces(IDS[prompt:], places))
    heads.assert_equal(stream, heads.Run(model(family).hf_model, IDS, evict, bits))
    return stream


@pytest.mark.parametrize(("kind", "score"), [(ex.Knorm, heads.knorm), (ex.KeyDiff, heads.keydiff)])
@given(st.integers(2, 16), st.integers(0, 2), st.one_of(st.none(), prompts), cuts)
@pytest.mark.slow
def test_scores_of_keys(kind, score, capacity, protected, prompt, places):
    policy = kind(capacity, protected, "prompt" if prompt else "step")
    check(policy, heads.keep_best(score, [capacity] * 3, protected, prompt), places, prompt or 0)


@given(st.integers(5, 16), prompts, cuts)
def test_expected_attention(capacity, prompt, places):
    evict = heads.keep_best(heads.expected, [capacity] * 3, prompt=prompt)
    check(ex.ExpectedAttention(capacity), evict, places, prompt)


def test_expected_attention_sums_its_queries_over_chunks(monkeypatch):
    monkeypatch.setattr("explorer.core.chunks.longest", lambda *_: 3)
    check(ex.ExpectedAttention(9), heads.keep_best(heads.expected, [9] * 3, prompt=31), [], 31)


@given(
    st.integers(1, 5), st.integers(1, 12), poolings, st.sampled_from([1, 1.7, 20]), prompts, cuts
)
def test_pyramidkv(window, more, pooling, beta, prompt, places):
    sizes = heads.pyramid(window + more, beta, 3, window, prompt)
    evict = heads.keep_best(heads.votes(window, *pooling), sizes, window, prompt, older_wins=True)
    check(ex.PyramidKV(window + more, window, *pooling, beta), evict, places, prompt)


def test_a_pyramid_is_narrowed_and_not_flattened():
    def capacities(policy, prompt):
        return [each.capacity for each in policy.allowances(5, prompt)]

    assert capacities(ex.PyramidKV(100, 10, beta=5), 1000) == [180, 140, 100, 60, 20]
    assert capacities(ex.PyramidKV(100, 10, beta=5), 150) == [140, 120, 100, 80, 60]
    assert capacities(ex.PyramidKV(100, 40, beta=5), 1000) == [160, 130, 100, 70, 40]


@given(st.integers(1, 5), st.integers(1, 12), poolings, safeguards, prompts, cuts)
def test_adakv(window, more, pooling, safeguard, prompt, places):
    score, sizes = heads.votes(window, *pooling), [window + more] * 3
    evict = heads.keep_best(score, sizes, window, prompt, safeguard, older_wins=True)
    check(ex.AdaKV(window + more, window, *pooling, safeguard), evict, places, prompt)


@pytest.mark.slow
@given(st.integers(2, 12), st.integers(0, 2), safeguards, st.one_of(st.none(), prompts), cuts)
def test_any_scorer_shares_between_layers_and_heads(capacity, protected, safeguard, prompt, places):
    scorer = ex.Knorm(capacity, protected, "prompt" if prompt else "step")
    sizes = heads.pyramid(capacity, 3, 3, protected, prompt or np.inf)
    evict = heads.keep_best(heads.knorm, sizes, protected, prompt, safeguard)
    check(ex.Adaptive(ex.Pyramid(scorer, 3), safeguard), evict, places, prompt or 0)
    check(ex.Pyramid(ex.Adaptive(scorer, safeguard), 3), evict, places, prompt or 0)


def test_a_pyramid_leaves_expected_attention_its_first_four_tokens():
    step = tiny.run(model(), ex.Pyramid(ex.ExpectedAttention(32)), tiny.ids(200), [5]).last
    for head in step.origins.reshape(-1, step.origins.shape[-1]):
        assert head[head >= 0][:4].tolist() == [0, 1, 2, 3]
    assert (step.origins[:, 0] >= 0).sum(1).tolist() == [59 + 1, 32 + 1, 5 + 1]


@pytest.mark.slow
@given(st.integers(0, 8), st.integers(1, 4), safeguards, st.sampled_from(["llama", "gemma3"]), cuts)
def test_h2o_shared_between_heads_and_under_a_native_window(heavy, window, share, family, places):
    evict = heads.keep_best(heads.h2o, [heavy + window] * 3, window, safeguard=share)
    check(ex.Adaptive(ex.H2O(heavy, window), share), evict, places, family=family)


@given(st.integers(1, 9), prompts, cuts)
def test_a_prompt_is_cut_under_a_native_window(capacity, prompt, places):
    evict = heads.keep_best(heads.knorm, [capacity] * 2, prompt=prompt)
    check(ex.Knorm(capacity), evict, places, prompt, "mistral")


pairs = st.sets(st.tuples(st.integers(0, 2), st.integers(0, 1)))


@given(pairs, st.integers(0, 3), st.integers(1, 12), cuts)
def test_duoattention(full, sinks, window, places):
    check(ex.DuoAttention(full, sinks, window), heads.duo(full, sinks, window), places)


def test_full_heads_need_not_be_neighbours():
    wide = ex.wrap(tiny.build(num_key_value_heads=4), compile=False)
    full = [(0, 0), (0, 2), (1, 1), (1, 3)]
    stream = tiny.run(wide, ex.DuoAttention(full, 1, 4), IDS[:30], IDS[30:31], IDS[31:])
    heads.assert_equal(stream, run := heads.Run(wide.hf_model, IDS, heads.duo(full, 1, 4)))
    for group, held in enumerate(run.layers[1]):
        assert_allclose(stream.last.attention[1, group, -1], held[-1].attention[39], atol=1e-5)
        assert_allclose(stream.last.key_norms[1, group, -1], held[-1].key.norm(), rtol=1e-4)


def break_ties_alike(monkeypatch):
    """A product's last bit can tip a channel to the next level, so both round the same floats."""
    given, pack, rounded = [], PackedStorage.pack, heads.rounded

    def noting(storage, vectors):
        given.append(vectors.flatten(0, -2).clone())
        return pack(storage, vectors)

    def rounding(vector, bits):
        ours = torch.cat(given)
        same = ours[(ours - vector).abs().amax(1).argmin()]
        assert_allclose(same, vector, atol=1e-4)
        return rounded(same, bits)

    monkeypatch.setattr(PackedStorage, "pack", noting)
    monkeypatch.setattr(heads, "rounded", rounding)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("channels", [8, 80])
@pytest.mark.parametrize(
    ("policy", "evict"),
    [
        (ex.Dense(), None),
        (ex.H2O(4, 5), heads.keep_best(heads.h2o, [9, 9], 5)),
        (ex.DuoAttention([(0, 1)], 2, 5), heads.duo([(0, 1)], 2, 5)),
    ],
)
def test_quantized(policy, evict, channels, bits, monkeypatch):
    break_ties_alike(monkeypatch)
    hf_model = tiny.build(head_dim=channels)
    stream = tiny.run(ex.wrap(hf_model), ex.Quantized(policy, bits), *pieces(IDS[:24], [9, 10]))
    heads.assert_equal(stream, heads.Run(hf_model, IDS[:24], evict, bits))
    exact = tiny.run(ex.wrap(hf_model), policy, IDS[:24])
    assert abs(stream.nll - exact.nll).max() > 3e-3
    vector = channels * bits // 8 + 2 * -(-channels // 32)
    assert stream.last.cache_bytes == exact.last.cache_bytes * vector // (4 * channels)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_rounding_itself_is_exact(bits):
    vectors = torch.randn(100, 80, generator=torch.Generator().manual_seed(0))
    storage = PackedStorage(80, torch.float32, format_named(bits).keys)
    expected = torch.stack([heads.rounded(vector, bits) for vector in vectors])
    assert torch.equal(storage.unpack(storage.pack(vectors)), expected)


@pytest.mark.parametrize("wrapper", [ex.Pyramid, ex.Adaptive])
@pytest.mark.parametrize("scorer", [ex.TOVA(800), ex.KeyDiff(40)])
def test_with_room_for_everything_sharing_equals_dense(wrapper, scorer):
    stream = tiny.run(model(), wrapper(scorer), IDS[:30], IDS[30:])
    dense = naive.losses(naive.stock(model().hf_model, IDS).logits[0], IDS)
    assert_allclose(stream.nll, dense, atol=2e-4)


def tensor_bytes():
    """All that torch has allocated, found without asking the cache."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return sum(
        {each.data_ptr(): each.nbytes() for each in storages if each.device.type == "cpu"}.values()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        ex.AdaKV(500, 4, 1, safeguard=0),
        ex.DuoAttention([(0, 0)], 4, 28),
        ex.Quantized(ex.DuoAttention([(0, 0)], 4, 28), 4),
        ex.Adaptive(ex.Knorm(500, when="step"), 0),
    ],
    ids=lambda policy: policy.label,
)
def test_a_ragged_cache_really_takes_less_memory(policy):
    hf_model = tiny.build(head_dim=256, max_position_embeddings=2048, num_hidden_layers=1)
    with torch.no_grad():  # one head attends evenly, and has short keys
        hf_model.model.layers[0].self_attn.k_proj.weight[:256] *= 1e-3
    wide = ex.wrap(hf_model, compile=False)
    before = tensor_bytes()
    stream = tiny.run(wide, policy, tiny.ids(1200), [5], memory_mb=0)
    allocated, last = tensor_bytes() - before, stream.last
    held = (last.origins[0, ::2] >= 0).sum(-1)
    key = 2 * (144 if policy.rules.format else 1024)
    assert held.max() - held.min() > 4 * 64  # so padding could not hide in the blocks
    assert last.cache_bytes == pytest.approx(held.sum() * key, abs=2 * key)
    bookkeeping = 20 * (held.sum() + 2 * 64) + 100
    assert last.cache_bytes <= allocated <= last.cache_bytes + 2 * 64 * key + bookkeeping


def test_a_sliding_layer_holds_what_stock_holds():
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    hf_model = tiny.build("gemma3", num_hidden_layers=6, layer_types=kinds, sliding_window=16)
    ids = tiny.ids(200)
    with torch.no_grad():
        layers = hf_model(torch.tensor([ids]), use_cache=True).past_key_values.layers
    stream = tiny.run(ex.wrap(hf_model), ex.Dense(), ids)
    assert stream.last.cache_bytes == sum(x.keys.nbytes + x.values.nbytes for x in layers) == 35_200
    assert stream.trace.records.first_eviction is None


def test_capacities_per_layer_have_their_own_bytes():
    stream = tiny.run(model(), ex.SnapKV([63, 17, 17], 16), tiny.ids(100))
    assert stream.last.cache_bytes == 97 * 128
    assert stream.engine.cache.allocated_bytes == (112 + 80 + 80) * 128


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ex.Quantized(ex.Sink(), 3), "bits must be one of 8, 4"),
        (lambda: ex.RKV(10, 4, 2, kernel=10**7 + 1), "kernel must be a whole number from 1 to 1"),
        (lambda: ex.Quantized("sink"), "takes a cache policy"),
        (lambda: ex.Quantized(ex.Quantized(ex.Sink())), "cannot be wrapped in Quantized again"),
        (lambda: ex.Pyramid(ex.Sink()), "needs a policy that scores keys"),
        (lambda: ex.Adaptive(ex.AdaKV()), "gives all heads the same capacity"),
        (lambda: ex.AdaKV(safeguard=2), "safeguard must be a number from 0 to 1"),
        (lambda: ex.Knorm(4, 5), r"protected \(5\) cannot exceed capacity \(4\)"),
        (lambda: ex.ExpectedAttention(4), "capacity must be a whole number of at least 5"),
        (lambda: ex.DuoAttention([1, 2]), "list of .layer, group. pairs or a share"),
        (lambda: ex.DuoAttention(25), "full_heads must be a number from 0 to 1"),
        (lambda: ex.Stream(model(), ex.DuoAttention([(0, 2)])), "3 layers of 2 key-value heads"),
        (lambda: tiny.run(model(), ex.PyramidKV([9, 8, 7], 2), IDS), "all must start equal"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()
