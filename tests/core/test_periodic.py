"""Policies that evict every so many tokens, or merge keys, against the naive cache."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import explorer as ex
from tests import heads, own, tiny
from tests.core.test_policies import cuts, pieces

IDS = tiny.ids(40)
few = settings(max_examples=12)


def everything(view):
    """Uses all that a period's view shows."""
    asked = (view.recent_queries.sum((1, 2))[:, None] * view.keys).sum(-1) / 20
    return 0.5 * view.previous + view.attention.mean(1) + asked + (view.token_ids % 5) / 7


def naive_everything(protected):
    def score(run, layer, group):
        voters, groups = range(run.index + 1)[-max(1, protected) :], len(run.layers[layer])
        queries = sum(run.queries[layer][at].chunk(groups)[group].sum(0) for at in voters)
        return [
            0.5 * k.score
            + float(sum(k.attention[at].mean() for at in voters if at in k.attention))
            + float(queries @ k.key / 20)
            + run.tokens[k.origin] % 5 / 7
            for k in run.layers[layer][group]
        ]

    return score


@given(
    st.integers(1, 8),
    st.integers(0, 8),
    st.integers(1, 7),
    st.sampled_from(["llama", "mistral"]),
    st.sampled_from(["even", "layers", "heads"]),
    cuts,
)
@settings(max_examples=30)
def test_a_period_equals_naive(capacity, protected, every, family, shared, places):
    model, protected = tiny.model(family), min(protected, capacity)
    policy = own.scorer(everything, capacity=capacity, protected=protected, when=every)
    policy = {"even": policy, "layers": ex.Pyramid(policy, 2), "heads": ex.Adaptive(policy)}[shared]
    capacities = heads.pyramid(capacity, 2, 2, protected) if shared == "layers" else [capacity] * 2
    safeguard = 0.2 if shared == "heads" and protected < capacity else 1
    evict = heads.keep_best(
        naive_everything(protected), capacities, protected, safeguard=safeguard, every=every
    )
    expected = heads.Run(model.hf_model, IDS, evict)
    heads.assert_equal(tiny.run(model, policy, *pieces(IDS, places)), expected)
    fused = tiny.run(model, policy, *pieces(IDS, places), memory_mb=0)
    assert_allclose(fused.nll, expected.nll, atol=3e-4)
    assert fused.at(30).origins[0, 0].max() == 30


@given(st.integers(0, 5), cuts)
@few
def test_every_step_sees_recent_queries_and_token_ids(protected, places):
    def score(view):
        asked = (view.recent_queries.sum((1, 2))[:, None] * view.keys).sum(-1) / 20
        return asked + (view.token_ids % 5) / 7

    def naive(run, layer, group):
        queries = sum(run.queries[layer][-max(1, protected) :]).chunk(2)[group].sum(0)
        held = run.layers[layer][group]
        return [float(queries @ k.key / 20) + run.tokens[k.origin] % 5 / 7 for k in held]

    policy = own.scorer(score, capacity=6, protected=protected)
    expected = heads.Run(tiny.build(), IDS, heads.keep_best(naive, [6, 6], protected))
    heads.assert_equal(tiny.run(tiny.model(), policy, *pieces(IDS, places)), expected)


def test_the_cache_is_a_saw_tooth_and_only_cuts_have_scores():
    calls = []
    policy = own.scorer(lambda view: calls.append(view.index) or view.previous, capacity=4, when=3)
    trace = tiny.run(tiny.model(), policy, IDS[:11]).trace
    assert [step.cache_tokens for step in trace] == [1, 2, 3, 4, 5, 6, 4, 5, 6, 4, 5]
    assert [step.index for step in trace if step.scores is not None] == [6, 9] == calls[::2]
    assert (policy.budget, trace.records.first_eviction) == (6, 7)


@given(
    st.integers(1, 4),
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([1, 3, 7]),
    st.sampled_from([0.07, 0.5]),
    cuts,
)
@few
def test_rkv_equals_naive(window, more, every, kernel, mix, places):
    capacity, model = window + more, tiny.model()
    evict = heads.keep_best(heads.rkv(window, kernel, mix), [capacity] * 2, window, every=every)
    stream = tiny.run(model, ex.RKV(capacity, every, window, kernel, mix), *pieces(IDS, places))
    heads.assert_equal(stream, heads.Run(model.hf_model, IDS, evict))


@pytest.mark.slow
@given(st.integers(2, 12), st.integers(2, 9), cuts)
@settings(max_examples=6)
def test_triattention_equals_naive(capacity, every, places):
    model, calibration = tiny.model(), tiny.ids(30, 1)
    score = heads.triattention(model.hf_model, calibration)
    stream = tiny.run(model, ex.TriAttention(capacity, every, calibration), *pieces(IDS, places))
    evict = heads.keep_best(score, [capacity] * 2, every=every)
    heads.assert_equal(stream, heads.Run(model.hf_model, IDS, evict))


def test_triattention_calibrates_on_todays_weights_and_on_a_bundled_text():
    tokenizer = tiny.speaker().tokenizer
    model = ex.wrap(tiny.build(vocab_size=len(tokenizer)), tokenizer)
    essay = tokenizer(ex.sample_text("essay"))["input_ids"][:256]
    for _ in range(2):
        default = tiny.run(model, ex.TriAttention(8, 4), IDS)
        given_ids = tiny.run(ex.wrap(model.hf_model), ex.TriAttention(8, 4, essay), IDS)
        assert_array_equal(default.trace[39].scores, given_ids.trace[39].scores)
        with torch.no_grad():
            model.hf_model.model.layers[0].self_attn.q_proj.weight.neg_()
    with pytest.raises(ValueError, match="Give token ids as its calibration"):
        tiny.run(tiny.model(), ex.TriAttention(8, 4), IDS)


@dataclass(frozen=True)
class Merging(ex.Scorer):
    """Every key that stays takes a tenth of those that go."""

    def score(self, view):
        return view.unrotated_keys[..., 0]

    def merge(self, view, kept):
        lost = [(x * ~kept[..., None]).sum(1, keepdim=True) for x in (view.keys, view.values)]
        return view.keys + lost[0] / 10, view.values + lost[1] / 10


@given(st.sampled_from(["step", "prompt", 1, 4]), st.integers(3, 9), cuts)
@few
def test_merging_equals_naive(when, capacity, places):
    def score(run, layer, group):
        return [float((k.key @ run.rotation(k.origin))[0]) for k in run.layers[layer][group]]

    prompt, every = 20 if when == "prompt" else None, when if isinstance(when, int) else 1
    cut = heads.keep_best(score, [capacity] * 2, prompt=prompt, every=every)

    def evict(run, layer):
        before = [list(head) for head in run.layers[layer]]
        cut(run, layer)
        for old, head in zip(before, run.layers[layer], strict=True):
            lost = [k for k in old if all(k is not other for other in head)]
            for k in head:
                k.key = k.key + sum(each.key for each in lost) / 10
                k.value = k.value + sum(each.value for each in lost) / 10
        if run.index == 38:
            norms[layer] = [float(k.value.norm()) for k in run.layers[layer][0]]

    ids, norms = np.random.default_rng(0).permutation(np.arange(3, 96))[:40].tolist(), {}
    parts = pieces(ids, [20, *(at for at in places if at > 20)])
    stream = tiny.run(tiny.model(), Merging(capacity, 0, when), *parts)
    heads.assert_equal(stream, heads.Run(tiny.build(), ids, evict))
    assert_allclose(stream.last.value_norms[1, 0, :-1], norms[1], rtol=1e-3)


@pytest.mark.parametrize(
    ("merge", "words"),
    [
        (lambda view: view.keys, "must return keys and values"),
        (lambda view: (view.keys[:, 1:], view.values), "must return keys and values"),
        (lambda view: (view.keys / 0, view.values), "returned NaN or inf"),
        (lambda view: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_bad_merge_is_refused_and_harms_nothing(merge, words):
    kind = type("Bad", (Merging,), {"merge": lambda _, view, kept: merge(view)})
    stream = tiny.run(tiny.model(), kind(4, 0, 3), IDS[:6])
    with pytest.raises(ValueError, match=rf"^Bad\(4, when=3\), layer 0: merge {words}"):
        stream.feed(IDS[6:])
    assert len(stream) == 6


@pytest.mark.parametrize("when", [0, -1, 2.5, True, "sometimes"])
def test_a_bad_period_is_refused(when):
    with pytest.raises(ValueError, match="when must be"):
        own.Loud(when=when)


@pytest.mark.parametrize(
    "policy",
    [
        ex.RKV(8, 5, 2),
        ex.Quantized(ex.TriAttention(8, 5, IDS)),
        ex.Shifted(ex.RKV(8, 5, 2)),
        ex.Shifted(ex.H2O(4, 4)),
        Merging(8, 2, 5),
    ],
    ids=lambda policy: policy.label,
)
def test_studies_saved_runs_replays_and_the_drop_in(policy, bare_folder, tmp_path):
    model = tiny.model()
    stream, bare = (tiny.run(model, policy, IDS, memory_mb=size) for size in (512, 0))
    assert_array_equal(bare.at(22).origins, stream.trace[22].origins)
    assert_array_equal(bare.at(22).positions, stream.trace[22].positions)
    stream.trace.save(tmp_path / "run.sinktrace")
    assert ex.open_trace(tmp_path / "run.sinktrace") == stream.trace
    losses = ex.eviction_cost(model, IDS, policy).to_frame()["loss"][1:]
    assert_allclose(losses, stream.nll, atol=1e-4)
    drop_in = ex.AutoModelForCausalLM.from_pretrained(bare_folder, policy=policy)
    for decoder in (ex.Greedy(), ex.Contrastive()):
        out = drop_in.generate(
            torch.tensor([IDS]), max_new_tokens=12, eos_token_id=None, decoder=decoder
        )
        assert out[0, 40:].tolist() == tiny.written(stream.fork(), 12, decoder)
    with pytest.raises(ValueError, match="Lookahead cannot be exact"):
        stream.generate(1, ex.Lookahead())


@pytest.mark.parametrize("family", ["bloom", "smollm3"])
def test_triattention_ties_equal_keys_however_they_are_fed(family):
    model, policy = tiny.model(family), ex.TriAttention(4, 3, tiny.ids(20, 5))
    whole, singly = tiny.run(model, policy, [7] * 20), tiny.run(model, policy, *[[7]] * 20)
    assert_array_equal(whole.last.origins, singly.last.origins)


@pytest.mark.parametrize("when", ["step", "prompt", 3])
def test_a_merge_that_changes_nothing_records_and_writes_the_same(when):
    kind = type("Same", (own.Loud,), {"merge": lambda _, view, kept: (view.keys, view.values)})
    ours, plain = (tiny.run(tiny.model(), each(4, 1, when), IDS[:10]) for each in (kind, own.Loud))
    assert_allclose(
        ours.trace.records.numbers["key_norm"], plain.trace.records.numbers["key_norm"], 1e-4
    )
    assert_allclose(ours.last.value_norms, plain.last.value_norms, 1e-4)
    assert tiny.written(ours, 5, ex.Contrastive(3)) == tiny.written(plain, 5, ex.Contrastive(3))


def test_a_head_that_loses_no_key_is_not_merged():
    class Uneven(ex.Scorer):
        def score(self, view):
            return view.previous + torch.arange(2.0)[:, None]

        def merge(self, view, kept):
            return view.keys, 2 * view.values

    stream = tiny.run(tiny.model(), ex.Adaptive(Uneven(8, 0, "prompt")), IDS[:10], [5])
    dense, step = tiny.run(tiny.model(), ex.Dense(), IDS[:10]).last, stream.last
    assert_allclose(step.value_norms[0, 0, -7:-1], 2 * dense.value_norms[0, 0, 4:], 1e-4)
    assert_allclose(step.value_norms[0, 2, :-1], dense.value_norms[0, 2], 1e-4)
