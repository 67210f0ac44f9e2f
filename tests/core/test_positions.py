"""Position ids that a policy gives out: `Shifted`, and a user's own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import explorer as ex
from tests import heads, naive, own, tiny
from tests.core.test_families import switching
from tests.core.test_policies import cuts, pieces

IDS = tiny.ids(40)


class Thinned(ex.Policy):
    def sees(self, index, origins):
        return (origins % 3 == 0) | (origins >= index - 4)


def thinned(run, layer):
    for head in run.layers[layer]:
        head[:] = [k for k in head if k.origin % 3 == 0 or k.origin >= run.index - 3]


SHIFTED = [
    (ex.H2O(4, 3), heads.keep_best(heads.h2o, [7, 7], 3)),
    (ex.Adaptive(ex.H2O(5, 1)), heads.keep_best(heads.h2o, [6, 6], 1, safeguard=0.2)),
    (ex.Pyramid(ex.H2O(4, 2), 2), heads.keep_best(heads.h2o, [9, 3], 2)),
    (ex.RKV(7, 5, 2, 3), heads.keep_best(heads.rkv(2, 3, 0.07), [7, 7], 2, every=5)),
    (ex.AdaKV(9, 2, 3), heads.keep_best(heads.votes(2, 3, "max"), [9, 9], 2, 20, 0.2, True)),
    (ex.DuoAttention([(1, 0)], 2, 5), heads.duo([(1, 0)], 2, 5)),
    (Thinned(), thinned),
    (ex.Sink(2, 5, "original"), heads.duo([], 2, 5)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "evict"), SHIFTED, ids=[each.label for each, _ in SHIFTED])
@given(cuts, st.sampled_from([0, 512]))
@settings(max_examples=4)
def test_shifted_equals_naive(policy, evict, places, memory):
    expected = heads.Run(tiny.build(), IDS, evict, ids_of=lambda _, held: range(len(held)))
    places = [20, *(at for at in places if at > 20 or not policy.rules.cuts_prompt)]
    stream = tiny.run(tiny.model(), ex.Shifted(policy), *pieces(IDS, places), memory_mb=memory)
    assert_allclose(stream.nll, expected.nll, atol=3e-4)
    for step in map(stream.at, (10, 25, 39)):
        for origins, ids in zip(step.origins[1], step.positions[1], strict=True):
            assert ids[origins >= 0].tolist() == list(range((origins >= 0).sum()))


@pytest.mark.parametrize(
    "family", ["gemma3", "gpt_neox", "gptj", "bloom", "mpt", "gpt_oss", "ministral3", "llama4"]
)
def test_a_shifted_scorer_that_keeps_sinks_and_a_window_equals_sink(family):
    def score(view):
        return torch.where(view.origins < 2, torch.inf, view.origins)

    ours, theirs = (
        tiny.run(tiny.model(family), policy, IDS[:20], [5], IDS[20:])
        for policy in (ex.Shifted(own.scorer(score, capacity=5)), ex.Sink(2, 3))
    )
    assert_allclose(ours.nll, theirs.nll, atol=3e-4)
    assert (ours.last.positions == theirs.last.positions).all()


def test_a_shifted_policy_streams_past_the_last_position():
    model = ex.wrap(switching("longrope"))  # a short first feed leaves it 16
    with pytest.raises(ValueError, match="needs 40 positions"):
        tiny.run(model, ex.H2O(4, 4), IDS[:5], IDS[5:])
    assert tiny.run(model, ex.Shifted(ex.H2O(4, 4)), IDS[:5], IDS[5:]).last.positions.max() == 8


@pytest.mark.parametrize(
    ("family", "policy", "words"),
    [
        ("gpt2", ex.H2O(4, 4), "positions are learned"),
        ("gemma3", ex.SnapKV(12, 4), "a window of its own of 7 tokens"),
        ("ministral3", ex.Adaptive(ex.H2O(4, 4)), "heads would give it different ones"),
    ],
)
def test_shifting_is_refused_where_it_cannot_be_exact(family, policy, words):
    with pytest.raises(ValueError, match=words):
        ex.Stream(tiny.model(family), ex.Shifted(policy))


class Quartered(ex.Policy):
    def position_ids(self, index, origins):
        return origins // 4


class ArrivesQuartered(ex.Policy):
    def arrival(self, index):
        return index // 4


@pytest.mark.parametrize("policy", [Quartered(), ArrivesQuartered()])
def test_own_ids_give_stocks_losses_and_are_shown(policy):
    model, ids = tiny.model(), torch.arange(40)[None] // 4
    mask = torch.ones(1, 40)  # or stock would take repeated ids for packed texts
    logits = naive.stock(model.hf_model, IDS, position_ids=ids, attention_mask=mask).logits[0]
    stream = tiny.run(model, policy, IDS[:9], IDS[9:])
    assert_allclose(stream.nll, naive.losses(logits, IDS), atol=3e-4)
    assert stream.last.positions[1, 2].tolist() == ids[0].tolist()


@given(st.integers(1, 9), st.integers(2, 4), cuts)
@settings(max_examples=6)
def test_ids_that_change_with_the_query_equal_naive(near, group, places):
    def ids_of(index, origins):
        return [
            at if index - at < near else index - near - (index - at) // group + near // group
            for at in origins
        ]

    class Grouped(Thinned):
        def position_ids(self, index, origins):
            return torch.tensor([ids_of(int(index), row) for row in origins.tolist()])

    expected = heads.Run(tiny.build(), IDS, thinned, ids_of=ids_of)
    stream = tiny.run(tiny.model(), Grouped(), *pieces(IDS, places))
    heads.assert_equal(stream, expected)
    assert stream.last.positions[0, 0].tolist() == ids_of(39, stream.last.origins[0, 0].tolist())


def test_a_sink_with_ids_of_its_own_is_like_any_policy_under_a_native_window():
    class Plain(Quartered):
        def sees(self, index, origins):
            return (origins < 2) | (origins >= index - 6)

    kind = type("Own", (ex.Sink,), {"position_ids": Quartered.position_ids})
    ours, plain = (tiny.run(tiny.model("mistral"), each, IDS) for each in (kind(2, 6), Plain()))
    assert_allclose(ours.nll, plain.nll, atol=1e-4)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        (lambda origins: origins / 2, "must return a whole number"),
        (lambda origins: None, "must return a whole number"),
        (lambda origins: origins - 3, "returned a negative id"),
    ],
)
def test_bad_ids_are_refused_by_name(ids, words):
    kind = type("Bad", (ex.Policy,), {"position_ids": lambda _, index, origins: ids(origins)})
    with pytest.raises(ValueError, match=f"^Bad: position_ids {words}"):
        tiny.run(tiny.model(), kind(), IDS)


def test_a_sink_that_sees_one_more_token_numbers_it_as_a_pin():
    class AlsoFive(ex.Sink):
        def sees(self, index, origins):
            return super().sees(index, origins) | (origins == 5)

    ids = tiny.ids(30)
    ours, pinned = (
        tiny.run(tiny.model(), x, ids) for x in (AlsoFive(2, 6), ex.Pinned(ex.Sink(2, 6), 5))
    )
    assert_allclose(ours.nll, pinned.nll, atol=3e-4)
    assert_allclose(tiny.run(tiny.model(), ex.Shifted(AlsoFive(2, 6)), ids).nll, ours.nll)
    assert ours.last.positions[0, 0].tolist() == list(range(10))
    with pytest.raises(ValueError, match="which stale position ids"):
        AlsoFive(2, 6, "stale")
