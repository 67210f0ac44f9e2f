"""Pinned and Knockout, against naive caches that apply the same masks."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import explorer as ex
from explorer.compat.streaming import streaming
from explorer.policies.describing import built_in
from tests import heads, naive, own, tiny, whole
from tests.core.test_policies import cuts, pieces
from tests.core.test_positions import Thinned, thinned

IDS = tiny.ids(40)
slow = pytest.mark.slow


def some(most, size=6):
    return st.lists(st.integers(0, most), min_size=1, max_size=size, unique=True)


tokens = some(44) | st.builds(
    lambda at, n: range(at, at + n), st.integers(0, 25), st.integers(1, 9)
)
knockouts = st.fixed_dictionaries(
    {
        "tokens": tokens,
        "layers": st.none() | some(1),
        "heads": st.none() | some(3),
        "start": st.integers(0, 20),
        "stop": st.none() | st.integers(20, 45),
        "part": st.sampled_from(["key", "value"]),
    }
)


def places(_, held):
    return range(len(held))


POLICIES = [
    (ex.Sink(2, 5), heads.duo([], 2, 5), places),
    (ex.H2O(4, 3), heads.keep_best(heads.h2o, [7, 7], 3), None),
    (ex.SnapKV(9, 2, 3), heads.keep_best(heads.votes(2, 3, "max"), [9, 9], 2, 20, 1, True), None),
    (ex.Dense(), None, None),
    (ex.Window(6), heads.duo([], 0, 6), places),
    (ex.Sink(2, 5, "original"), heads.duo([], 2, 5), None),
    (ex.Adaptive(ex.H2O(5, 1)), heads.keep_best(heads.h2o, [6, 6], 1, safeguard=0.2), None),
    (ex.Shifted(ex.H2O(4, 3)), heads.keep_best(heads.h2o, [7, 7], 3), places),
    (ex.RKV(7, 5, 2, 3), heads.keep_best(heads.rkv(2, 3, 0.07), [7, 7], 2, every=5), None),
    (ex.DuoAttention([(1, 0)], 2, 5), heads.duo([(1, 0)], 2, 5), None),
    (Thinned(), thinned, None),
]
CASES = [
    pytest.param(*case, id=case[0].label, marks=[slow] * (at > 2))
    for at, case in enumerate(POLICIES)
]


def changed(policy, pins, knocks):
    policy = ex.Pinned(policy, pins)
    for knock in knocks:
        policy = ex.Knockout(policy, **knock)
    return policy


@pytest.mark.parametrize(("policy", "evict", "ids_of"), CASES)
@given(tokens | st.just([]), st.lists(knockouts, max_size=2), cuts, st.sampled_from([0, 512]))
@settings(max_examples=6)
def test_pins_and_knockouts_equal_naive(policy, evict, ids_of, pins, knocks, ends, memory):
    if policy.rules.cuts_prompt:
        ends = [20, *(at for at in ends if at > 20)]
    expected = heads.Run(tiny.build(), IDS, evict, ids_of=ids_of, pins=pins, knocks=knocks)
    stream = tiny.run(
        tiny.model(), changed(policy, pins, knocks), *pieces(IDS, ends), memory_mb=memory
    )
    assert_allclose(stream.nll, expected.nll, atol=3e-4)
    for step in map(stream.at, (9, 24, 39)):
        for layer, head in np.ndindex(2, 4):
            held = step.origins[layer, head] >= 0
            origins, shares = expected.attention[step.index, layer, head]
            assert step.origins[layer, head, held].tolist() == origins
            assert_allclose(step.attention[layer, head, held], shares, atol=1e-4)
            ids = ids_of(step.index, origins) if ids_of else origins
            assert step.positions[layer, head, held].tolist() == list(ids)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[slow] * (name not in ("llama", "gpt2", "gemma3")))
        for name in tiny.FAMILIES | tiny.KINDS
    ],
)
def test_pinning_the_first_tokens_gives_sink_and_hiding_the_old_ones_a_window(family):
    model, parts = tiny.model(family), (IDS[:17], IDS[17:18], IDS[18:30])
    ours, theirs = (
        tiny.run(model, x, *parts) for x in (ex.Pinned(ex.Sink(2, 3), range(5)), ex.Sink(5, 3))
    )
    assert_allclose(ours.nll, theirs.nll, atol=3e-4)
    assert (ours.last.positions == theirs.last.positions).all()
    hiding = ex.Dense()
    for token in range(2, 30):
        hiding = ex.Knockout(hiding, token, start=token + 5)
    ours, theirs = (tiny.run(model, x, *parts) for x in (hiding, ex.Sink(2, 4, "original")))
    assert_allclose(ours.nll, theirs.nll, atol=3e-4)


@slow
@pytest.mark.parametrize("family", ["mistral", "gpt_oss", "gemma4", "llama4", "qwen3_5"])
@pytest.mark.parametrize("size", [(3, 2), (12, 4)])
@given(tokens, cuts)
@settings(max_examples=4)
def test_pins_beside_a_models_own_window(family, size, pins, ends):
    def evict(head, index, held):
        stay = whole.h2o(*size)(head, index, [j for j in held if j not in pins])
        return [j for j in held if j in pins or j in stay]

    stream = tiny.run(tiny.model(family), ex.Pinned(ex.H2O(*size), pins), *pieces(IDS, ends))
    whole.assert_equal(stream, whole.Run(tiny.build(family), IDS, evict))


@pytest.mark.parametrize("family", ["gptj", "bloom"])
def test_a_pin_under_sink_is_numbered_as_shifted_numbers_it(family):
    class Plain(ex.Policy):
        def sees(self, index, origins):
            return (origins < 2) | (origins >= index - 5)

    ours, theirs = (
        tiny.run(tiny.model(family), policy, IDS[:21], IDS[21:30])
        for policy in (ex.Pinned(ex.Sink(2, 5), [7, 15]), ex.Shifted(ex.Pinned(Plain(), [7, 15])))
    )
    assert_allclose(ours.nll, theirs.nll, atol=3e-4)


def test_a_scorer_never_sees_a_pin_and_the_prompt_is_the_first_feed():
    shown = set()

    def score(view):
        shown.update(view.origins.flatten().tolist())
        return view.origins

    stream = ex.Stream(tiny.model(), ex.Pinned(own.scorer(score, capacity=4), "prompt"))
    with pytest.raises(ValueError, match="text"):
        stream.feed([*IDS[:20], 10**6])
    stream.feed(IDS[:6])
    stream.feed(IDS[6:])
    assert shown == set(range(6, 40))
    assert stream.last.origins[0, 0].tolist() == [*range(6), *range(35, 40)]
    assert np.isposinf(stream.last.scores[..., :6]).all()
    assert stream.trace.info.policy_facts.pins == [[0, 6]]


CHANGED = ex.Knockout(ex.Pinned(ex.Sink(1, 6), [3, 9]), range(3), layers=1, heads=[0, 3], start=12)


@pytest.mark.parametrize("decoder", [ex.Lookahead(3, 3, 3), ex.Contrastive(3, 0)])
def test_trees_and_the_drop_in_write_what_single_tokens_do(decoder):
    expected = tiny.written(tiny.run(tiny.model(), CHANGED, IDS[:10]), 16)
    assert tiny.written(tiny.run(tiny.model(), CHANGED, IDS[:10]), 16, decoder) == expected
    model = streaming(tiny.build(eos_token_id=None), CHANGED)
    written = model.generate(torch.tensor([IDS[:10]]), max_new_tokens=16, do_sample=False)
    assert written[0, 10:].tolist() == expected


def test_recompute_hides_a_token_in_every_reading():
    stream = tiny.run(tiny.model(), ex.Knockout(ex.Recompute(5), 10), IDS[:16])
    alone = tiny.run(tiny.model(), ex.Knockout(ex.Dense(), 2), IDS[8:15])
    assert stream.nll[13] == pytest.approx(alone.nll[5], abs=1e-4)
    assert stream.nll[13] != pytest.approx(
        naive.recompute(tiny.build(), IDS[:15], 5).nll(IDS[:15])[13]
    )


def test_changes_are_saved_and_pickled(tmp_path):
    stream = tiny.run(tiny.model(), CHANGED, IDS)
    stream.trace.save(tmp_path / "run")
    opened = ex.open_trace(tmp_path / "run")
    assert opened == stream.trace
    assert built_in(opened.info.policy) == CHANGED == pickle.loads(pickle.dumps(CHANGED))


@pytest.mark.parametrize(
    ("before", "after", "shared"),
    [
        (ex.Sink(2, 9), ex.Knockout(ex.Sink(2, 9), 0, start=100), 80),
        (ex.Sink(2, 30), ex.Pinned(ex.Sink(2, 30), 55), 80),
        (ex.H2O(5, 5), ex.Pinned(ex.H2O(5, 5), 55), 40),
        (ex.Knockout(ex.RKV(20, 20, 2), 1, start=130), ex.RKV(20, 20, 2), 120),
        (ex.SnapKV(9, 2), ex.Knockout(ex.SnapKV(9, 2), 39, start=50, part="value"), 40),
        (ex.SnapKV(9, 2), ex.Pinned(ex.SnapKV(9, 2), 20), 0),
        (ex.Sink(2, 9), ex.Knockout(ex.Sink(2, 8), 0, start=100), 0),
    ],
    ids=lambda each: getattr(each, "label", each),
)
def test_a_changed_stream_takes_over_what_came_before_the_change(before, after, shared):
    ids, model = tiny.ids(160), tiny.model()
    parts = pieces(ids, [40, 80, 120])
    parent = ex.Stream(model, before)
    parent.replayer.keeps_recent = True
    for part in parts:
        parent.feed(part)
    losses, stream = parent.nll, ex.Stream(model, after, memory_mb=0)
    stream.resume(parent)
    assert len(stream) == shared
    for part in parts[shared // 40 :]:
        stream.feed(part)
    fresh = tiny.run(model, after, *parts)
    assert_allclose(stream.nll, fresh.nll, atol=1e-4)
    assert [x.cache_bytes for x in stream.trace] == [x.cache_bytes for x in fresh.trace]
    for index in (20, 90, 150):
        assert_allclose(stream.at(index).attention, fresh.at(index).attention, atol=1e-4)
    assert (parent.nll == losses).all()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ex.Pinned(ex.Recompute(8), 0), "holds no token to pin"),
        (lambda: ex.Pinned(ex.Sink(), "system"), "a list or a range"),
        (lambda: ex.Pinned(ex.Sink(), [-1]), "whole number from 0"),
        (lambda: ex.Pinned(ex.Sink(), [0, 10**9]), "one range"),
        (lambda: ex.Knockout(ex.Sink(), 1.5), "a list or a range"),
        (lambda: ex.Knockout(ex.Sink(), [True]), "whole number"),
        (lambda: replace(CHANGED, stop=3), "stop must be"),
        (lambda: replace(CHANGED, part="query"), "part must be"),
        (lambda: ex.Stream(tiny.model(), replace(CHANGED, layers=2)), "attention are 0–1"),
        (lambda: ex.Stream(tiny.model(), replace(CHANGED, heads=4)), "heads are 0–3"),
        (lambda: ex.serving_options(CHANGED, "llama.cpp"), "cannot run"),
    ],
)
def test_refusals(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_a_pin_far_ahead_takes_no_memory():
    far, near = (ex.Pinned(ex.Sink(4, 8), tokens) for tokens in ([5, 9_000_000], [5]))
    expected = tiny.run(tiny.model(), near, tiny.ids(40)).nll
    tracemalloc.start()
    found = tiny.run(tiny.model(), far, tiny.ids(40)).nll
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert peak < 10e6
