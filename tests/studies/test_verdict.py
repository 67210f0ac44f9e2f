"""A verdict's first sentence is true by itself, and its figures can go into a paper."""

import re
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats

import explorer as ex
from tests import naive, tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
TOKEN = 256  # bytes in the tiny Llama
TEXTS = [tiny.ids(50, seed) for seed in range(5)]


def first_sentence(result):
    return re.split(r"\.\s", result.summary)[0]


def megabytes(words):
    return float(re.search(r"least budget .*? is ([\d.]+) MB", str(words))[1])


@cache
def pythia():
    return tiny.real("EleutherAI/pythia-70m")


def test_a_verdict_on_a_cut_text_opens_with_the_cut_and_claims_no_fit():
    model = ex.wrap(tiny.build(max_position_embeddings=1024), compile=False)
    result = ex.choose(
        model, [tiny.ids(900)], 0.05, engine="llama.cpp", policies=[ex.Sink], max_tokens=100
    )
    assert first_sentence(result).startswith("Only the first 100 tokens of the text are read")
    assert "900 tokens, for which a dense cache takes 115.2 kB" in result.summary  # in float16
    assert result.best == ex.Dense()
    for claim in ("fits", "run Dense", "-c 256"):
        assert claim not in result.summary


@pytest.mark.slow
def test_where_all_that_fits_ruins_the_model_the_verdict_names_the_least_budget_that_does_not():
    def choose(budget):
        return ex.choose(pythia(), [text], budget, engine="vLLM")

    text = pythia().vocabulary.ids(ex.sample_text("essay"), most=445)
    ruined = choose(3)
    assert ruined.best == ex.Quantized(ex.Dense(), "fp8_e4m3")
    assert ruined.to_frame()["excess"][1] > 0.25
    assert first_sentence(ruined).startswith("Every candidate within 3.0 MB does serious harm")
    assert "--kv-cache-dtype" not in ruined.summary
    assert "Sink" not in ruined.summary and "vLLM can only keep everything" in ruined.summary
    least = megabytes(first_sentence(ruined))
    assert least <= 5.47  # which holds the dense cache
    sound = choose(least)
    assert f"run {sound.best.label}" in first_sentence(sound)
    assert f"for {sound.best.label}" in first_sentence(ruined)
    assert sound.to_frame()["excess"].max(skipna=True) > 0.25  # it is still among the candidates
    assert sound.to_frame().set_index("standing")["excess"]["best"] < 0.25


def test_the_least_harmless_budget_is_searched_among_larger_sizes():
    def choose(budget):
        return ex.choose(tiny.model(), TEXTS, budget, policies=[ex.H2O], bits=[], new_tokens=16)

    least = megabytes(first_sentence(choose(4 * TOKEN / 1e6)))
    assert least < 50 * TOKEN / 1e6
    assert ", run H2O" in first_sentence(choose(least))
    assert "serious harm" in first_sentence(choose(least / 1.2))


@pytest.mark.parametrize("kinds", [[ex.RKV, ex.ExpectedAttention], [ex.SnapKV], [ex.H2O(9, 9)]])
def test_where_nothing_fits_the_error_begins_with_the_least_budget(kinds):
    def choose(budget):
        return ex.choose(tiny.model(), TEXTS[:1], budget, policies=kinds, new_tokens=4)

    with pytest.raises(ValueError, match=r"^the least budget.{,120}$") as error:
        choose(1e-5)
    least = megabytes(error.value)
    assert str(error.value).count(choose(least).best.label) == 1
    with pytest.raises(ValueError, match="Nothing fits"):
        choose(0.98 * least)
    assert megabytes(choose([1e-5, 1]).summary.split("\n")[0]) == least


def test_a_policy_that_cuts_its_prompt_reserves_just_the_reply():
    row = {"text": ex.sample_text()[:1300], "question": "Who?", "answer": "Ann"}
    options = {"policies": [ex.SnapKV], "bits": [], "reply_tokens": 6}
    result = ex.choose(tiny.speaker(), [row], 60 * TOKEN / 1e6, **options)
    assert result.best == ex.SnapKV.sized(60 - 6)
    assert result.to_frame()["cache_bytes"][1] == 60 * TOKEN


def test_recall_says_on_how_many_texts_it_rests():
    story = ex.sample_text()
    sizes = [900, 200, 200, 900, 200, 200]
    texts = [story[sum(sizes[:at]) :][:size] for at, size in enumerate(sizes)]
    result = ex.choose(tiny.speaker(), texts, 0.03, policies=[ex.Quantized(ex.Dense())])
    assert result.to_frame()[["texts", "recall_texts"]].to_numpy().tolist() == [[6, 2]] * 2
    assert result.in_words()["recall"].str.endswith("% in 2 texts").all()
    assert "of 10 facts planted in 2 texts" in result.summary
    assert result.by_text["recall"].notna().sum() == 2 * 2


@cache
def named():
    policies = {"ours": ex.H2O, "StreamingLLM": ex.Sink(4, 42), "twin": ex.Sink(4, 42)}
    options = {"policies": policies | {"full": ex.Dense}, "bits": [], "new_tokens": 8}
    return ex.choose(tiny.model(), TEXTS, 46 * TOKEN / 1e6, **options, race=False)


def test_a_dictionary_names_the_policies():
    sink = ex.Sink(4, 42)
    expected = {"full": ex.Dense(), "ours": ex.H2O(23, 23), "StreamingLLM": sink, "twin": sink}
    assert named().policies == expected
    assert set(named().to_frame()["policy"]) == set(expected)
    budgets = [size * TOKEN / 1e6 for size in (46, 48)]
    several = ex.choose(tiny.model(), TEXTS[:1], budgets, policies={"ours": ex.H2O}, bits=[])
    assert list(several.policies) == ["Dense", "ours: H2O(23, 23)", "ours: H2O(24, 24)"]


def test_each_texts_figures_and_the_interval_between_two_policies_are_naives():
    stock = tiny.model().hf_model
    runs = {
        "full": [naive.sink(stock, ids, 0, 99) for ids in TEXTS],
        "ours": [naive.h2o(stock, ids, 23, 23) for ids in TEXTS],
        "StreamingLLM": [naive.sink(stock, ids, 4, 42) for ids in TEXTS],
    }
    logs = {
        name: torch.stack([torch.stack(run.logits[-9:-1]) for run in own]).log_softmax(-1)
        for name, own in runs.items()
    }
    by_text = named().by_text.sort_values("document")
    losses, divergences = {}, {}
    for name, own in runs.items():
        losses[name] = np.array(
            [np.mean(x.nll(ids)[-8:]) for x, ids in zip(own, TEXTS, strict=True)]
        )
        divergences[name] = (
            (logs["full"].exp() * (logs["full"] - logs[name])).sum(-1).mean(1).numpy()
        )
        rows = by_text[by_text["policy"] == name]
        assert rows["tokens"].tolist() == [8] * 5
        assert rows["perplexity"].tolist() == pytest.approx(np.exp(losses[name]), rel=1e-3)
        assert rows["divergence"].tolist() == pytest.approx(divergences[name], abs=1e-4)

    found = named().between("ours", "StreamingLLM")
    paired = stats.ttest_rel(losses["ours"], losses["StreamingLLM"]).confidence_interval()
    ratio = found.loc["perplexity_ratio"]
    assert [ratio["low"], ratio["high"]] == pytest.approx(np.exp(paired), rel=1e-3)
    paired = stats.ttest_rel(divergences["ours"], divergences["StreamingLLM"]).confidence_interval()
    assert found.loc["divergence_gap", ["low", "high"]].tolist() == pytest.approx(paired, abs=1e-4)
    ratio = divergences["ours"].mean() / divergences["StreamingLLM"].mean()
    assert found["value"]["divergence_ratio"] == pytest.approx(ratio, rel=1e-2)
    assert found["texts"].tolist() == [5] * 3
    assert "divergence_ratio" not in named().between("ours", "full").index
    with pytest.raises(ValueError, match="second must be one of 'full'"):
        named().between("ours", "theirs")


def test_the_usual_formats():
    model = ex.wrap(tiny.build(head_dim=32), compile=False)
    result = ex.choose(model, TEXTS[:1], 0.02, policies=[ex.Dense])
    formats = {policy.format for policy in list(result.policies.values())[1:]}
    assert formats == {"q8_0", "q8_0/q5_0", "q5_0", "q4_0"}


def test_it_opens_with_rows_that_were_left_out_and_claims_no_fit():
    rows = [{"messages": []}] * 9 + [{"text": ex.sample_text()[:100]}]
    result = ex.choose(tiny.speaker(), rows, 5, policies=[ex.Sink], formats=[])
    assert first_sentence(result).startswith("Only 1 of the 10 rows or texts could be used")
    assert "cache fits" not in result.summary
    assert "9 rows had to be left out" in result.summary.splitlines()[-1]


def test_it_opens_with_a_text_that_was_shortened_for_its_question(monkeypatch):
    model, text = tiny.speaker(), ex.sample_text()[:300]
    monkeypatch.setattr(type(model), "trained_length", len(model.vocabulary.ids(text)) + 5)
    rows = [{"text": text, "question": "Who?", "answer": "Ann"}]
    result = ex.choose(model, rows, 5, policies=[ex.Sink], formats=[])
    assert first_sentence(result).startswith("For the question the text had to be shortened")
    assert "cache fits" not in result.summary
