import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import explorer as ex
from explorer.decoders import DECODERS
from tests import naive, tiny

policies = st.one_of(
    st.just(ex.Dense()),
    st.builds(
        ex.Sink,
        st.integers(0, 5),
        st.integers(1, 14),
        st.sampled_from(["shifted", "original", "stale"]),
    ),
    st.builds(ex.Window, st.integers(1, 14)),
    st.just(ex.SnapKV(6, 2, 3, "max")),
)
lookaheads = st.builds(ex.Lookahead, st.integers(3, 6), st.integers(1, 8), st.integers(1, 8))


def test_greedy_equals_stock():
    model, ids = tiny.model(), tiny.ids(8)
    expected = model.hf_model.generate(
        torch.tensor([ids]), max_new_tokens=20, do_sample=False, eos_token_id=None
    )
    assert tiny.written(tiny.run(model, ex.Dense(), ids), 20) == expected[0, 8:].tolist()


@pytest.mark.slow
def test_sample_draws_from_the_distribution_that_stock_would():
    model, ids = tiny.model(), tiny.ids(3)
    scores = naive.stock(model.hf_model, ids).logits[:, -1]
    for warp in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(8), TopPLogitsWarper(0.8)):
        scores = warp(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    draws = [
        tiny.written(tiny.run(model, ex.Dense(), ids), 1, ex.Sample(0.7, 8, 0.8, seed))[0]
        for seed in range(400)
    ]
    assert set(draws) == set(np.flatnonzero(expected))
    assert_allclose(np.bincount(draws, minlength=tiny.VOCABULARY) / 400, expected, atol=0.07)


@given(st.floats(0.05, 2), st.integers(0, 30), st.floats(0.01, 1), st.integers(0, 99))
def test_a_seed_draws_as_numpy_does(temperature, top_k, top_p, seed):
    stream = tiny.run(tiny.model(), ex.Sink(2, 9), tiny.ids(3))
    for _ in range(8):
        logits = stream.logits.astype(np.float64) / temperature
        tokens = np.argsort(-logits, kind="stable")[: top_k or None]
        chances = np.exp(logits[tokens] - np.logaddexp.reduce(logits[tokens]))
        chances[chances.cumsum() - chances >= top_p] = 0
        expected = np.random.default_rng([seed, len(stream)]).choice(
            tokens, p=chances / chances.sum()
        )
        assert tiny.written(stream, 1, ex.Sample(temperature, top_k, top_p, seed)) == [expected]


@pytest.mark.parametrize(
    ("family", "policy"),
    [("llama", ex.Dense()), ("mistral", ex.Dense()), ("llama", ex.Recompute(10))],
)
def test_contrastive_equals_naive(family, policy):
    model, ids = tiny.model(family), tiny.ids(44)
    got = tiny.written(tiny.run(model, policy, ids), 15, ex.Contrastive(4, 0.6))
    assert got == naive.contrastive(model.hf_model, ids, 15, 4, 0.6, policy.budget)
    assert got != tiny.written(tiny.run(model, policy, ids), 15)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_contrastive_compares_with_the_tokens_that_the_policy_keeps(family):
    engine = tiny.run(tiny.model(family), ex.Sink(2, 20), tiny.ids(200)).engine
    assert len(engine.cached_hidden_states()) == 22


@pytest.mark.parametrize(
    "policy", [ex.Sink(2, 6), ex.H2O(3, 4), ex.TOVA(6), ex.Recompute(6), ex.SnapKV(6, 2, 3)]
)
def test_contrastive_leaves_no_rejected_token_behind(policy):
    model, ids = tiny.model(), tiny.ids(12)
    stream = tiny.run(model, policy, ids)
    read = tiny.run(model, policy, ids, tiny.written(stream, 20, ex.Contrastive()))
    assert_allclose(stream.nll, read.nll, atol=2e-4)
    assert_allclose(stream.last.attention, read.last.attention, atol=1e-4)


@given(policies, lookaheads, st.integers(1, 12))
def test_lookahead_equals_greedy_in_tokens_and_records(policy, decoder, prompt):
    model, ids = tiny.model(), tiny.ids(prompt, seed=prompt)
    ahead, greedy = tiny.run(model, policy, ids), tiny.run(model, policy, ids)
    assert tiny.written(ahead, 50, decoder) == tiny.written(greedy, 50)
    assert_allclose(ahead.nll, greedy.nll, atol=2e-4)
    for ours, theirs in zip(ahead.trace, greedy.trace, strict=True):
        assert (ours.origins == theirs.origins).all()
        assert (ours.positions == theirs.positions).all()
        assert_allclose(ours.attention, theirs.attention, atol=1e-4)


def looping():
    """A stream whose greedy text falls into a loop, so that guesses are accepted."""
    return tiny.run(tiny.model(), ex.Sink(1, 2), tiny.ids(5))


def test_step_compression_counts_forward_passes(monkeypatch):
    stream, passes = looping(), []
    tiny.note_tokens(monkeypatch, stream.model, passes.append)
    tiny.written(stream, 300, ex.Lookahead())
    assert stream.trace.step_compression == 300 / len(passes) > 1.2


def test_each_guess_sees_its_row_and_its_column():
    model, ids = tiny.model(), tiny.ids(9)
    stream = tiny.run(model, ex.Dense(), ids)
    current, _ = tiny.written(stream, 2, ex.Lookahead(4, 3, 2))
    first, second = (
        np.array(stream.trace.records.details[index].guesses.grid) for index in (9, 10)
    )
    assert (second[:-1] == first[1:]).all()
    for column in range(3):
        context = [*ids, current, *first[0, : column + 1], *first[1:, column]]
        assert second[-1, column] == naive.stock(model.hf_model, context).logits[0, -1].argmax()


def test_feeding_in_the_middle_of_a_pass_drops_its_remaining_tokens():
    ahead, greedy = looping(), looping()
    outputs = []
    for stream, decoder in ((ahead, ex.Lookahead()), (greedy, ex.Greedy())):
        for number, _ in enumerate(stream.generate(300, decoder)):
            if number > 200 and number % 23 == 0:
                stream.feed([9])
        outputs.append(stream.trace.token_ids.tolist())
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("policy", [ex.H2O(4, 4), ex.TOVA(8), ex.Recompute(8)])
def test_lookahead_is_refused_where_it_cannot_be_exact(policy):
    stream = tiny.run(tiny.model(), policy, tiny.ids(5))
    with pytest.raises(ValueError, match=re.escape(f"cannot be exact under {policy.label}: ")):
        stream.generate(5, ex.Lookahead())


@pytest.mark.parametrize("kind", DECODERS.values())
def test_two_calls_write_what_one_does_and_stopping_early_adds_nothing(kind):
    decoder = kind(seed=3) if "seed" in kind.knobs() else kind()
    once, twice = looping(), looping()
    whole = tiny.written(once, 40, decoder)
    for step in twice.generate(1_000_000, decoder):
        if step.index == 29:
            break
    assert len(twice) == 30
    assert tiny.written(twice, 15, decoder) == whole[25:]
    assert twice.trace.info.decoders == [{**decoder.describe(), "start": 5}]


def test_lookahead_is_refused_where_rounding_would_part_it_from_greedy():
    stream = tiny.run(tiny.model(), ex.Quantized(ex.Sink(4, 60)), tiny.ids(9))
    with pytest.raises(ValueError, match="Lookahead cannot be exact in the format 8 bits"):
        stream.generate(9, ex.Lookahead())
