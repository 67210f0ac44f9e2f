import dataclasses
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import explorer as ex
from explorer.policies import POLICIES
from tests import naive, tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

cuts = st.lists(st.integers(1, 39), max_size=5)
SMALL = {"sinks": 2, "window": 5, "heavy": 4, "capacity": 9, "kernel": 3, "full_heads": 0.5}
SMALL |= {"every": 4, "calibration": tiny.ids(20)}


def small(kind):
    return kind(**{name: size for name, size in SMALL.items() if name in kind.knobs()})


def pieces(ids, places):
    return [ids[a:b] for a, b in pairwise([0, *sorted(places), len(ids)])]


def assert_steps_equal(stream, expected, ids, skip=0):
    assert_allclose(stream.nll, expected.nll(ids), atol=2e-4)
    steps = list(stream.trace)[skip:]
    for step, attention, origins in zip(steps, expected.attention, expected.origins, strict=True):
        assert_allclose(step.attention, attention, atol=1e-4)
        origins = np.repeat(origins, 2, axis=1) if np.ndim(origins) == 3 else origins
        assert (step.origins == origins).all()


@given(
    st.integers(0, 6), st.integers(1, 20), st.sampled_from(["shifted", "original", "stale"]), cuts
)
def test_sink_equals_naive_however_the_input_is_cut(sinks, window, positions, places):
    model, ids = tiny.model(), tiny.ids(40)
    stream = tiny.run(model, ex.Sink(sinks, window, positions), *pieces(ids, places))
    expected = naive.sink(model.hf_model, ids, sinks, window, positions)
    assert_steps_equal(stream, expected, ids)
    for step, attention, origins in zip(
        stream.trace, expected.attention, expected.origins, strict=True
    ):
        held = np.array(origins)
        ids_of = {
            "shifted": np.arange(len(held)),
            "original": held,
            "stale": held.clip(max=sinks + window),
        }
        assert (step.positions == ids_of[positions]).all()
        assert_allclose(step.sink_mass, attention[..., held < (sinks or 4)].sum(-1), atol=1e-4)


@given(st.integers(0, 8), st.integers(1, 8), cuts)
def test_h2o_equals_naive(heavy, window, places):
    model, ids = tiny.model(), tiny.ids(40)
    stream = tiny.run(model, ex.H2O(heavy, window), *pieces(ids, places))
    assert_steps_equal(stream, naive.h2o(model.hf_model, ids, heavy, window), ids)


@given(st.integers(1, 16), cuts)
def test_tova_equals_naive(capacity, places):
    model, ids = tiny.model(), tiny.ids(40)
    stream = tiny.run(model, ex.TOVA(capacity), *pieces(ids, places))
    assert_steps_equal(stream, naive.tova(model.hf_model, ids, capacity), ids)
    assert_allclose(stream.last.scores[:, 0], stream.last.attention.mean(1), atol=1e-6)


@given(
    st.integers(1, 6),
    st.integers(1, 12),
    st.sampled_from([1, 3, 7]),
    st.sampled_from(["max", "avg"]),
    st.sampled_from([0, 512]),
)
def test_snapkv_equals_naive(window, more, kernel, pooling, memory):
    model, ids = tiny.model(), tiny.ids(40)
    settings = {"capacity": window + more, "window": window, "kernel": kernel, "pooling": pooling}
    stream = tiny.run(
        model, ex.SnapKV(**settings), ids[:30], ids[30:33], ids[33:], memory_mb=memory
    )
    expected = naive.snapkv(model.hf_model, ids, 30, **settings)
    assert_allclose(stream.nll, expected.nll(ids), atol=2e-4)
    if memory:
        assert_steps_equal(stream, expected, ids, skip=30)
    assert [stream.trace[i].cache_tokens for i in (29, 30, 39)] == [
        window + more,
        window + more + 1,
        window + more + 10,
    ]


def test_snapkv_votes_across_chunks_with_settings_per_layer():
    model, ids = tiny.model(), tiny.ids(600)
    settings = {"capacity": [320, 40], "window": [300, 4], "kernel": [1, 5]}
    stream = tiny.run(model, ex.SnapKV(**settings, pooling="avg"), ids, [5])
    attention = naive.stock(model.hf_model, ids, output_attentions=True).attentions
    for layer, origins in enumerate(stream.last.origins):
        own = {name: values[layer] for name, values in settings.items()}
        kept = naive.snapkv_choice(attention[layer][0].numpy(), 2, **own, pooling="avg")
        assert [head[head >= 0].tolist()[:-1] for head in origins[::2]] == kept
    assert_allclose(stream.last.attention.sum(-1), 1, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_recompute_equals_stock_on_each_window(family):
    model, ids = tiny.model(family), tiny.ids(24)
    stream = tiny.run(model, ex.Recompute(7), ids[:3], ids[3:])
    assert_allclose(stream.nll, naive.recompute(model.hf_model, ids, 7).nll(ids), atol=2e-4)
    fresh = tiny.run(model, ex.Dense(), ids[-8:]).last
    assert stream.last.origins[0, 0].tolist() == list(range(16, 24))
    assert stream.last.positions[0, 0].tolist() == list(range(8))
    assert_allclose(stream.last.value_norms, fresh.value_norms, rtol=1e-4)


def test_window_is_sink_with_no_sinks():
    model, ids = tiny.model(), tiny.ids(30)
    assert_steps_equal(
        tiny.run(model, ex.Window(6), ids), naive.sink(model.hf_model, ids, 0, 6), ids
    )


@pytest.mark.parametrize("kind", POLICIES.values())
class TestEveryPolicy:
    def test_with_room_for_everything_it_equals_dense(self, kind):
        model, ids = tiny.speller(), tiny.ids(30)
        policy = kind.sized(30)
        if "calibration" in kind.knobs():
            policy = dataclasses.replace(policy, calibration=ids)
        stream = tiny.run(model, policy, ids[:20], ids[20:])
        assert_allclose(
            stream.nll, naive.losses(naive.stock(model.hf_model, ids).logits[0], ids), atol=2e-4
        )

    def test_generating_equals_reading_the_same_tokens(self, kind):
        model, ids = tiny.speller(), tiny.ids(20)
        stream = tiny.run(model, small(kind), ids)
        read = tiny.run(model, small(kind), ids, tiny.written(stream, 15))
        assert_allclose(stream.nll, read.nll, atol=2e-4)
        assert (stream.last.origins == read.last.origins).all()

    @pytest.mark.parametrize("family", ["llama", "gemma3"])
    def test_bytes_are_those_of_the_keys_that_the_next_step_sees(self, kind, family):
        stream = tiny.run(tiny.speller(family), small(kind), tiny.ids(200), tiny.ids(56), [5])
        for step, following in pairwise(stream.trace):
            held = (following.origins[:, ::2] >= 0).sum(-1) - 1
            assert (step.cache_tokens, step.cache_bytes) == (held.max(), held.sum() * 2 * 8 * 4)
        spare = stream.engine.cache.allocated_bytes - stream.last.cache_bytes
        places = (small(kind).rules.period or 1) if small(kind).budget else 64
        assert 0 <= spare <= 4 * places * 2 * 8 * 4

    @pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "bloom", "gpt2"])
    def test_cuts_do_not_matter_in_any_family(self, kind, family):
        model, ids = tiny.speller(family), tiny.ids(36)
        whole = tiny.run(model, small(kind), ids[:14], ids[14:])
        single = tiny.run(model, small(kind), ids[:14], *([token] for token in ids[14:]))
        assert_allclose(whole.nll, single.nll, atol=2e-4)
        for ours, theirs in zip(whole.trace, single.trace, strict=True):
            assert (ours.origins == theirs.origins).all()
            assert_allclose(ours.attention, theirs.attention, atol=1e-4)
            is_sink = (ours.origins >= 0) & (ours.origins < (small(kind).rules.sinks or 4))
            for step in (ours, theirs):
                assert_allclose(step.sink_mass, (step.attention * is_sink).sum(-1), atol=1e-5)

    @pytest.mark.slow
    def test_streams_that_share_a_model_do_not_affect_each_other(self, kind):
        model, policy = tiny.speller(), small(kind)
        texts = [pieces(tiny.ids(40, seed), range(20, 40)) for seed in (1, 2)]
        alone = [tiny.run(model, policy, *text).nll for text in texts]
        turns = [ex.Stream(model, policy), ex.Stream(model, policy)]
        for both in zip(*texts, strict=True):
            for stream, piece in zip(turns, both, strict=True):
                stream.feed(piece)
        with ThreadPoolExecutor(2) as pool:
            threaded = list(pool.map(lambda text: tiny.run(model, policy, *text), texts))
        for stream, expected in zip(turns + threaded, alone * 2, strict=True):
            assert_allclose(stream.nll, expected, atol=1e-5)

    def test_it_is_frozen(self, kind):
        with pytest.raises(dataclasses.FrozenInstanceError):
            kind().window = 3


def test_500_evictions_later():
    model, ids = tiny.model(), tiny.ids(520)
    stream = tiny.run(model, ex.Sink(4, 15), ids)
    assert stream.last.origins[1, 3].tolist() == [0, 1, 2, 3, *range(504, 520)]
    assert_allclose(stream.nll, naive.sink(model.hf_model, ids, 4, 15).nll(ids), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("length", [255, 256, 257, 3817])
def test_a_long_prompt_equals_token_by_token(length):
    model, ids = tiny.model(), tiny.ids(length)
    single = tiny.run(model, ex.Sink(4, 252), *([token] for token in ids), memory_mb=0)
    assert_allclose(tiny.run(model, ex.Sink(4, 252), ids).nll, single.nll, atol=2e-4)


def test_when_all_scores_tie_the_window_stays():
    hf_model = tiny.build()
    with torch.no_grad():
        for layer in hf_model.model.layers:
            layer.self_attn.q_proj.weight.zero_()
    model, ids = ex.wrap(hf_model), tiny.ids(30)

    def kept(policy):
        return tiny.run(model, policy, ids, [7]).last.origins[1, 0].tolist()

    assert kept(ex.H2O(2, 4)) == [0, 1, 26, 27, 28, 29, 30]
    assert kept(ex.SnapKV(6, 4, 3, "max")) == [0, 1, 26, 27, 28, 29, 30]
    assert kept(ex.TOVA(4)) == [26, 27, 28, 29, 30]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ex.Sink(sinks=-1), "sinks must be a whole number of at least 0"),
        (lambda: ex.Sink(window=0), "window must be a whole number of at least 1"),
        (lambda: ex.Sink(window=2.5), "window must be a whole number"),
        (lambda: ex.Sink(sinks=True), "sinks must be a whole number"),
        (lambda: ex.Sink(positions="moved"), "positions must be one of 'shifted'"),
        (lambda: ex.Sink(size=3), "no argument 'size'; it takes sinks, window, positions"),
        (lambda: ex.SnapKV(kernel=4), "kernel must be odd"),
        (lambda: ex.SnapKV(capacity=32, window=32), "capacity .* must be larger than window"),
        (lambda: ex.SnapKV(capacity=[64, 65], kernel=[3, 3, 5]), "capacity lists 2 layers"),
        (lambda: ex.Sample(top_p=2), "top_p must be a number from"),
        (lambda: ex.Lookahead(level=2), "level must be a whole number of at least 3"),
        (lambda: ex.Stream(tiny.model(), "sink"), "policy must be a cache policy"),
        (lambda: ex.Stream("gpt2"), "model must come from load"),
        (lambda: ex.Stream(tiny.model(), sinks=4), "no argument 'sinks'; it takes model, policy"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()
