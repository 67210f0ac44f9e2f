import copy
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import explorer as ex
from explorer.policies import available
from tests import heads, naive, own, tiny
from tests.core.test_policies import cuts, pieces

IDS = tiny.ids(40)


@given(st.integers(0, 8), st.integers(1, 8), cuts)
def test_h2o_written_as_a_scorer_equals_h2o(heavy, window, places):
    mine = own.scorer(
        lambda view: view.previous + view.attention.mean(1),
        capacity=heavy + window,
        protected=window,
    )
    ours, theirs = (
        tiny.run(tiny.model(), policy, *pieces(IDS, places))
        for policy in (mine, ex.H2O(heavy, window))
    )
    assert_array_equal(ours.nll, theirs.nll)
    for a, b in zip(ours.trace, theirs.trace, strict=True):
        assert_array_equal(a.origins, b.origins)
        assert_allclose(a.scores, b.scores, rtol=1e-5)  # H2O itself runs as a compiled scan


@pytest.mark.parametrize(
    ("policy", "weight"),
    [(own.Loud(9), lambda key: float(key.value.norm())), (own.Fading(9), lambda _: 1)],
)
def test_the_manuals_examples_equal_naive(policy, weight):
    def faded(run, layer, group):
        return [
            weight(k)
            * sum(0.9 ** (run.index - at) * float(a.mean()) for at, a in k.attention.items())
            for k in run.layers[layer][group]
        ]

    stream = tiny.run(tiny.model(), policy, *pieces(IDS, [7, 20, 21]))
    heads.assert_equal(
        stream, heads.Run(tiny.model().hf_model, IDS, heads.keep_best(faded, [9, 9]))
    )


@pytest.mark.parametrize(("when", "places"), [("step", [9]), ("step", [9, 19]), ("prompt", [])])
def test_a_view_holds_what_stock_computes(when, places):
    names = ("origins", "keys", "unrotated_keys", "values", "queries", "attention", "previous")
    seen = {}

    def score(view):
        seen[view.layer, view.index] = {name: getattr(view, name).clone() for name in names}
        for name in names:
            getattr(view, name).zero_()  # which must harm nothing
        return seen[view.layer, view.index]["origins"] + 0.5

    ids, capacity = IDS[:20], 19
    policy = own.scorer(score, capacity=capacity, protected=3, when=when)
    stream = tiny.run(tiny.model(), policy, *pieces(ids, places), [5])
    run = heads.Run(tiny.model().hf_model, ids)
    view, voters = seen[1, 19], range(17 if when == "prompt" else 19, 20)
    for group, held in enumerate(run.layers[1]):
        expected = {
            "origins": range(20),
            "keys": torch.stack([k.key for k in held]),
            "unrotated_keys": torch.stack([k.key @ run.rotation(k.origin) for k in held]),
            "values": torch.stack([k.value for k in held]),
            "queries": run.queries[1][19].chunk(2)[group],
            "attention": torch.stack(
                [sum(k.attention.get(at, 0) for at in voters) for k in held]
            ).T,
            "previous": [*np.arange(19) + 0.5, 0] if when == "step" else np.zeros(20),
        }
        for name, value in expected.items():
            assert_allclose(view[name][group], value, atol=1e-4, err_msg=name)
    window = tiny.run(tiny.model(), ex.Sink(0, capacity, "original"), ids, [5])
    assert_allclose(stream.nll, window.nll, atol=1e-4)


def test_a_views_attention_leaves_a_learned_sink_its_share():
    policy = own.scorer(lambda view: view.attention.mean(1), capacity=5)
    step = tiny.run(tiny.model("gpt_oss"), policy, IDS).last
    assert_allclose(step.scores[:, ::2], step.attention.reshape(2, 2, 2, -1).mean(2), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "score",
    [
        lambda view: (
            view.previous + (view.attention > view.attention.mean(-1, keepdim=True)).sum(1)
        ),
        lambda view: view.attention.mean(1).cumsum(-1).sin() * view.origins.shape[1],
        lambda view: view.keys.std(1, keepdim=True, correction=0).sub(view.keys).norm(dim=-1),
    ],
)
@given(cuts)
def test_any_function_of_a_view_is_independent_of_the_cuts(score, places):
    policy = own.scorer(score, capacity=8)
    cut = tiny.run(tiny.model(), policy, *pieces(IDS, places))
    single = tiny.run(tiny.model(), policy, *([token] for token in IDS))
    assert_allclose(cut.nll, single.nll, atol=2e-4)
    assert_array_equal(cut.last.origins, single.last.origins)


def test_a_score_may_build_on_a_built_in_policys():
    class FadingH2O(ex.H2O):
        def score(self, view):
            return super().score(view) - 0.1 * view.previous

    class LeastVoted(ex.SnapKV):
        def score(self, view):
            return -super().score(view)

    a, b = (tiny.run(tiny.model(), policy, IDS) for policy in (FadingH2O(8, 1), own.Fading(9, 1)))
    assert_array_equal(a.last.origins, b.last.origins)
    assert_allclose(a.nll, b.nll, atol=1e-5)

    def score(*place):
        return [-vote for vote in heads.votes(3, 3, "avg")(*place)]

    stream = tiny.run(tiny.model(), LeastVoted([9, 35], 3, 3, "avg"), IDS[:30], IDS[30:])
    evict = heads.keep_best(score, [9, 35], 3, 30)
    heads.assert_equal(stream, heads.Run(tiny.model().hf_model, IDS, evict))


def test_infinite_and_float64_scores_rank_rightly():
    def kept(score, **settings):
        policy = own.scorer(score, capacity=4, **settings)
        return tiny.run(tiny.model(), policy, IDS[:10], [5]).last.origins[0, 0].tolist()

    for when in ("step", "prompt"):
        always = kept(
            lambda view: torch.where(view.origins < 2, torch.inf, 0), protected=2, when=when
        )
        assert always == [0, 1, 8, 9, 10]
        with pytest.raises(ValueError, match=r"^Mine.*layer 0: score is inf for more keys than"):
            kept(lambda view: torch.where(view.origins < 3, torch.inf, 0), protected=2, when=when)
        assert kept(lambda view: 2**40 - view.origins, when=when) == [0, 1, 2, 3, 10]
        with pytest.raises(ValueError, match=r"^Mine.*complex64, which has no order"):
            kept(lambda view: view.origins * 1j, when=when)
        assert kept(lambda view: 1 - 1e-12 * view.origins.double(), when=when) == [0, 1, 2, 3, 10]


def divides(view):
    return view.previous + 1 / (view.layer - 1)


@pytest.mark.parametrize("when", ["step", "prompt"])
@pytest.mark.parametrize(
    ("score", "words"),
    [
        (lambda view: view.previous / (view.layer - 1), "layer 1: score returned NaN"),
        (lambda view: view.attention, r"layer 0: score must return .* returned shape \[2, 2, "),
        (lambda view: None, "layer 0: score must return a tensor.*NoneType"),
        (
            divides,
            r'layer 1: score raised ZeroDivisionError.*\n(.*\n)*.*own_policies.py", line.*divides',
        ),
    ],
)
def test_a_bad_score_names_the_policy_and_the_layer(score, words, when):
    stream = ex.Stream(tiny.model(), own.scorer(score, "Broken", capacity=4, when=when))
    with pytest.raises(ValueError, match=rf"^Broken\(4.*\), {words}") as caught:
        stream.feed(IDS)
    assert isinstance(caught.value.__cause__, ZeroDivisionError) == (score is divides)
    assert len(stream) == 0


def test_fields_of_every_sort():
    @dataclass(frozen=True)
    class Tuned(own.Loud):
        protected: int = 8
        mix: float = ex.knob(0.9, "A real number")
        shift: float = ex.knob(-1, "Annotated as real, and negative")
        depth: int = ex.knob(2, "A whole number", most=4)
        mode: str = "plain"
        layers: list = field(default_factory=lambda: [1, 2])
        weights: torch.Tensor = None

    policy = Tuned(16, decay=-3, mix=2.5, shift=-0.5, weights=torch.ones(2))
    assert (policy.decay, policy.mix, policy.shift, Tuned().mix) == (-3, 2.5, -0.5, 0.9)
    assert policy.label.startswith("Tuned(16, decay=-3, mix=2.5, shift=-0.5")
    assert policy.describe()["weights"] == "tensor([1., 1.])"
    assert len(ex.compare(tiny.model(), IDS, [policy, policy, Tuned.sized(4)]).to_frame()) == 2
    for given_, words in (({"depth": 5}, "from 0 to 4"), ({"protected": -1}, "at least 0")):
        with pytest.raises(ValueError, match=f"must be a whole number .*{words}"):
            Tuned(**given_)


@pytest.mark.parametrize("array", [torch.tensor, np.array])
def test_policies_that_differ_only_in_an_array_are_told_apart(array):
    @dataclass(frozen=True)
    class Learned(ex.Scorer):
        weights: object = None

        def score(self, view):
            return view.keys[..., :2] @ torch.as_tensor(self.weights).float()

    first, second = Learned(8, weights=array([1, 0])), Learned(8, weights=array([0, 1]))
    assert first == Learned(8, weights=first.weights) != second
    table = ex.compare(tiny.model(), IDS, [first, second, first]).to_frame()
    assert table["perplexity"].nunique() == len(table) == 2


def test_mistakes_in_a_class_are_named():
    class Bare(own.Loud):
        mix: float = ex.knob(0.5, "Never becomes a field")

    @dataclass(frozen=True)
    class Hiding(own.Loud):
        budget: int = 3

    class Both(own.Loud):
        def sees(self, index, origins):
            return origins > 0

    @dataclass(frozen=True)
    class Untyped(own.Loud):
        when = "prompt"

    class Undecorated(own.Loud):
        protected: int = 8

    class Selecting(ex.SnapKV):
        def select(self, votes, groups):
            return None

    for kind, words in (
        (Selecting, "select would never run"),
        (type("Near", (ex.H2O,), {"sees": Both.sees}), "both sees"),
        (Untyped, "sets its field when as a plain attribute"),
        (Undecorated, "sets its field protected as a plain attribute"),
        (Bare, "needs @dataclass"),
        (Hiding, "has a 'budget'"),
        (Both, "both sees"),
    ):
        with pytest.raises(ValueError, match=words):
            kind()


def test_a_plain_attribute_is_refused_only_where_it_would_be_ignored():
    class Narrow(ex.Sink):
        window = 10

    with pytest.raises(ValueError, match="sets its field window as a plain attribute"):
        Narrow()
    assert copy.deepcopy(Narrow(4, 60)).budget == 64


def test_defining_a_class_again_replaces_it():
    first, second = (type(own.scorer(divides, "Again")) for _ in range(2))
    twin = type(own.scorer(divides, "H2O"))
    assert available()["Again"] is second is not first
    assert (available()["H2O"], available()["H2O (yours)"]) == (ex.H2O, twin)
    assert "Scorer" not in available()


class HidesOne(ex.Policy):
    def sees(self, index, origins):
        origins -= 5  # which must harm nothing
        return (origins != 0) | (index < 12)


@given(cuts)
def test_evictions_are_observed_and_final(places):
    def evict(run, layer):
        if run.index == 11:
            run.layers[layer][:] = [head[:5] + head[6:] for head in run.layers[layer]]

    stream = tiny.run(tiny.model(), HidesOne(), *pieces(IDS, places))
    heads.assert_equal(stream, heads.Run(tiny.model().hf_model, IDS, evict))
    assert [step.cache_tokens for step in stream.trace[10:13]] == [11, 11, 12]


def test_studies_report_the_eviction_of_one_token():
    assert ex.eviction_cost(tiny.model(), IDS, HidesOne()).summary.startswith("From step 12 on")
    assert "Tokens 13 to 39 are scored" in ex.compare(tiny.model(), IDS, [HidesOne()]).summary


def test_the_cost_of_rounding_is_reported_where_nothing_is_evicted():
    cost = ex.eviction_cost(tiny.model(), IDS, ex.Quantized(ex.Dense(), 4))
    assert cost.kl.mean() > 1e-4
    assert f"changes the predictions by {cost.kl.mean():.2g} nats" in cost.summary


def test_memory_is_given_back_when_many_keys_go_at_once():
    class Forgets(ex.Policy):
        def sees(self, index, origins):
            return origins // 200 == index // 200

    ids = tiny.ids(230)
    stream = tiny.run(tiny.model(), Forgets(), ids[:199], ids[199:202], ids[202:])
    assert stream.engine.cache.allocated_bytes == 64 * 256
    forecast = ex.Stream(tiny.model(), Forgets()).engine.cache.forecast(230)
    assert forecast == max(step.cache_bytes for step in stream.trace)
    fresh = naive.losses(naive.stock(tiny.model().hf_model, ids[200:]).logits[0], ids[200:])
    assert_allclose(stream.nll[200:], fresh, atol=3e-4)


def test_the_drop_in_takes_an_own_policy(bare_folder):
    model, policy = ex.AutoModelForCausalLM.from_pretrained(bare_folder), ex.Quantized(own.Loud(6))
    out = model.generate(torch.tensor([IDS]), max_new_tokens=20, eos_token_id=None, policy=policy)
    assert out[0, 40:].tolist() == tiny.written(tiny.run(tiny.model(), policy, IDS), 20)
    assert out[0, 40:].tolist() != tiny.written(tiny.run(tiny.model(), ex.Dense(), IDS), 20)


@pytest.mark.parametrize("size", [1, 40])
@pytest.mark.parametrize(
    ("sees", "words"),
    [
        (
            lambda index, origins: (origins > 3) | (index < 9) | (index >= 20),
            "sees hides token 0 and shows it again to token 20",
        ),
        (lambda index, origins: origins >= origins.max() - 4, "what sees says .* those two alone"),
        (lambda index, origins: origins <= origins.min() + 4, "what sees says .* those two alone"),
        (lambda index, origins: origins * torch.nan, "sees must return true or false"),
        (lambda index, origins: None, "sees must return true or false.* returned None"),
        (lambda index, origins: torch.ones(7, 3, dtype=bool), r"sees must return .* \[7, 3\]"),
    ],
)
def test_a_sees_that_no_cache_can_follow_is_refused_by_name(sees, words, size):
    kind = type("Bad", (ex.Policy,), {"sees": lambda _, *given: sees(*given)})
    with pytest.raises(ValueError, match=f"^Bad: {words}"):
        tiny.run(tiny.model(), kind(), *(IDS[at : at + size] for at in range(0, 40, size)))


def test_scores_within_rounding_of_each_other_tie():
    model, policy = tiny.real(tiny.PYTHIA), ex.Knorm(4, 0, "step")
    whole, singly = tiny.run(model, policy, [510] * 20), tiny.run(model, policy, *[[510]] * 20)
    assert (whole.last.origins == singly.last.origins).all()
    assert whole.last.origins[0, 0].tolist() == [15, 16, 17, 18, 19]


def test_lookahead_goes_on_when_memory_is_given_back_within_a_pass():
    class Forgets(ex.Policy):
        def sees(self, index, origins):
            return (index < 260) | (origins >= 255)

    ahead, greedy = (tiny.run(tiny.model(), Forgets(), [5, 6] * 100) for _ in range(2))
    assert tiny.written(ahead, 80, ex.Lookahead()) == tiny.written(greedy, 80)
    for ours, theirs in zip(ahead.trace[250:], greedy.trace[250:], strict=True):
        assert_allclose(ours.attention, theirs.attention, atol=1e-4)


def test_sizing_a_scorer_leaves_its_scores_something_to_decide():
    @dataclass(frozen=True)
    class Guarded(own.Loud):
        protected: int = 32

    assert [Guarded.sized(size).protected for size in (16, 32, 33)] == [8, 16, 32]
    with pytest.raises(ValueError, match=r"'step', 'prompt', or a whole number, not 0\.9"):
        Guarded(64, 4, 0.9)
