import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import explorer as ex
from explorer.plots.stacking import stacked
from explorer.studies.sweep import _verdict
from tests import naive, tiny
from tests.own import Loud

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
IDS = tiny.ids(50)


def perplexity(losses):
    return pytest.approx(np.exp(losses.mean()), rel=1e-3)


def test_compare_scores_all_policies_on_the_same_tokens():
    model, stock = tiny.model(), tiny.model().hf_model
    policies = [ex.Dense(), ex.Window(8), ex.Recompute(10), ex.Sink(2, 8)]
    result = ex.compare(model, IDS, policies, recompute_samples=5)
    table = result.to_frame().set_index("policy")
    sink = naive.sink(stock, IDS, 2, 8).nll(IDS)
    assert table.loc["Sink(2, 8)", "perplexity"] == perplexity(sink[11:])
    assert table.loc["Window(8)", "perplexity"] == perplexity(
        naive.sink(stock, IDS, 0, 8).nll(IDS)[11:]
    )
    sample = result.tokens.query("policy == 'Recompute(10)'")["token"].to_numpy() - 1
    assert table.loc["Recompute(10)", "perplexity_on_sample"] == perplexity(
        naive.recompute(stock, IDS, 10).nll(IDS)[sample]
    )
    assert table.loc["Sink(2, 8)", "perplexity_on_sample"] == perplexity(sink[sample])
    assert np.isnan(table.loc["Recompute(10)", "perplexity"])
    assert table["cache_bytes"].tolist() == [256 * tokens for tokens in (49, 8, 10, 10)]
    assert "a sample of 5" in result.summary


def test_policies_with_one_label_keep_their_own_rows_and_bytes():
    twins = [ex.DuoAttention([head], 1, 4) for head in ((0, 0), (1, 1))]
    result = ex.compare(tiny.model(), IDS, [*twins, ex.Quantized(ex.Recompute(5))])
    table = result.to_frame()
    assert table["policy"][1] == f"{twins[0].label} #2"
    assert table["cache_bytes"].tolist() == [64 * (49 + 15), 64 * (49 + 15), 20 * 4 * 5]
    assert table["perplexity"][0] != table["perplexity"][1]


def test_eviction_cost_where_every_layer_has_a_native_window():
    model = tiny.model("mistral")
    cost = ex.eviction_cost(model, IDS, ex.Window(4))
    dense = torch.cat(naive.stock(model.hf_model, IDS, output_attentions=True).attentions)
    assert_allclose(cost.lost[40], dense[:, :, 40, :36].sum(-1), atol=1e-4)


def test_compare_marks_the_first_eviction_and_the_trained_length():
    figure = ex.compare(tiny.model(), tiny.ids(300), [ex.Sink(2, 8)]).figure()
    marks = {note.text: note.x for note in figure.layout.annotations}
    assert (marks["first eviction"], marks["trained length"]) == (11, 256)


@pytest.mark.parametrize(
    ("policy", "make", "first"),
    [
        (ex.Sink(2, 8), lambda stock: naive.sink(stock, IDS, 2, 8), 11),
        (ex.H2O(4, 6), lambda stock: naive.h2o(stock, IDS, 4, 6), 11),
        (
            ex.SnapKV(9, 3, 3, "avg"),
            lambda stock: naive.snapkv(
                stock, IDS, 25, capacity=9, window=3, kernel=3, pooling="avg"
            ),
            25,
        ),
    ],
)
def test_eviction_cost_equals_naive(policy, make, first):
    stock, cost = tiny.model().hf_model, ex.eviction_cost(tiny.model(), IDS, policy)
    dense, bounded = naive.stock(stock, IDS, output_attentions=True), make(stock)
    ideal, actual = dense.logits[0].log_softmax(-1), torch.stack(bounded.logits).log_softmax(-1)
    assert_allclose(cost.kl, (ideal.exp() * (ideal - actual)).sum(-1), atol=2e-4)
    assert not cost.lost[:first].any()
    assert cost.kl[:first].max() < 1e-9 < cost.kl[first:].min()

    on_evicted = torch.cat(dense.attentions)[:, :, 48].numpy().copy()
    origins = bounded.origins[-2]
    for layer, head in np.ndindex(2, 4):
        on_evicted[layer, head, origins if np.ndim(origins) == 1 else origins[layer][head // 2]] = 0
    assert_allclose(cost.lost[48], on_evicted.sum(-1), atol=1e-4)
    assert cost.missed(49)["token"].tolist() == np.argsort(-on_evicted.mean((0, 1)))[:8].tolist()
    assert cost.heads()["lost_attention"][0] == cost.lost[first:].mean(0).max()


def test_sweep_cells_equal_naive_and_trade_offs_are_unbeaten():
    stock, table = tiny.model().hf_model, ex.sweep(tiny.model(), IDS, [0, 2], [4, 8, 10]).to_frame()
    dense = naive.sink(stock, IDS, 0, 99).nll(IDS)[13:]
    for cell in table.itertuples():
        losses = naive.sink(stock, IDS, cell.sinks, cell.window).nll(IDS)[13:]
        assert cell.perplexity == perplexity(losses)
        blocks = stats.ttest_1samp((losses - dense).reshape(6, 6).mean(1), 0).confidence_interval()
        assert_allclose([cell.excess_low, cell.excess_high], np.expm1(blocks), atol=1e-3)
        beaten = (table["cache_bytes"] <= cell.cache_bytes) & (
            table["perplexity"] < cell.perplexity
        )
        assert cell.best_trade_off == (not beaten.any())


def test_sweep_marks_its_winner_and_whatever_is_clickable_names_its_cache():
    result = ex.sweep(tiny.model(), tiny.ids(230), [0, 2], [4, 8, 12], tolerance=99)
    table = result.to_frame().set_index(["sinks", "window"])
    assert result.smallest == ex.Sink(0, 4)
    assert not replace(result, smallest=None).figure().layout.shapes
    figure = replace(result, smallest=ex.Sink(2, 12)).figure()
    (frame,), grid, ring = figure.layout.shapes, figure.data[0], figure.data[-1]
    assert grid.customdata[int(frame.y0 + 0.5)][int(frame.x0 + 0.5)][:2] == [2, 12]
    assert (*ring.x, *ring.y) == (256 * 14 / 1e6, table["excess"][2, 12] + 1)
    points = [each for each in figure.data[1:] if each.hoverinfo != "skip"]
    named = {tuple(at[:2]): y for p in points for at, y in zip(p.customdata, p.y, strict=True)}
    assert named == (table["excess"] + 1).to_dict()


def test_compare_ranks_only_caches_of_one_size():
    policies = [ex.SnapKV(8, 2), ex.TOVA(8), ex.H2O(4, 4)]
    small, large, *_ = ex.compare(tiny.model(), IDS, policies).summary.split(". ")
    assert small.startswith("Perplexity at 2.0 kB: ")
    assert ("TOVA(8)" in small, "H2O(4, 4)" in small, "SnapKV" in small) == (True, True, False)
    assert large.startswith("Perplexity at 8.2 kB: SnapKV(8, 2, 7)")


def test_compare_pools_several_texts_and_pairs_its_interval_over_them():
    stock, texts = tiny.model().hf_model, [tiny.ids(30, seed) for seed in range(4)]
    result = ex.compare(tiny.model(), [*texts, tiny.ids(9, seed=9)], [ex.Sink(2, 8), ex.Dense()])
    sink, dense = (
        np.array([naive.sink(stock, ids, 2, window).nll(ids)[11:] for ids in texts])
        for window in (8, 99)
    )
    row = result.to_frame().iloc[0]
    expected = stats.ttest_rel(sink.mean(1), dense.mean(1)).confidence_interval()
    assert row["perplexity"] == perplexity(sink)
    assert_allclose([row["excess_low"], row["excess_high"]], np.expm1(expected), atol=1e-3)
    assert "72 tokens of 4 of the 5 texts are scored" in result.summary


def test_compare_measures_excess_only_within_the_trained_length():
    stock, ids = tiny.build(max_position_embeddings=30), IDS
    model, policies = ex.wrap(stock, compile=False), [ex.Dense(), ex.Sink(2, 8)]
    dense, sink = (naive.sink(stock, ids, 2, window).nll(ids)[11:] for window in (99, 8))
    result = ex.compare(model, ids, policies)
    table = result.to_frame()
    assert table["perplexity"].tolist() == [perplexity(dense), perplexity(sink)]
    assert table["excess"][1] == pytest.approx(np.expm1((sink - dense)[:19].mean()), abs=1e-3)
    assert table["excess_tokens"].tolist() == [19, 19]  # tokens 12 to 30
    assert "trained length of 30 tokens" in result.summary
    assert "only on the 19" in result.summary

    nothing = ex.compare(model, tiny.ids(70), [ex.Dense(), ex.SnapKV(9, 2)])
    assert nothing.to_frame()["excess"].isna().all()
    assert "excess is measured on none" in repr(nothing)
    for first, is_limited in ((ex.Window(10), False), (ex.Sink(2, 8, "original"), True)):
        table = ex.compare(model, ids, [first, ex.Sink(2, 8)]).to_frame()
        assert ("excess_tokens" in table) == is_limited


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_sweep_and_a_cost_end_at_the_trained_length(family):
    model = ex.wrap(tiny.build(family, max_position_embeddings=30), compile=False)
    for study in (
        partial(ex.sweep, model, sinks=[2], windows=[8]),
        partial(ex.eviction_cost, model, policy=ex.Sink(2, 8)),
    ):
        within, past = study(IDS[:30]), study(IDS)
        pd.testing.assert_frame_equal(past.to_frame(), within.to_frame())
        assert "Only the first 30 tokens are measured" in past.summary
        assert "Only" not in within.summary + study(IDS, max_tokens=30).summary
    with pytest.raises(ValueError, match=r"windows must be smaller.*trained length of 30"):
        ex.sweep(model, IDS, [2], [32])


def test_every_study_names_the_stale_positions_that_run_on_gpt2():
    tokenizer, asked, runs = tiny.speaker().tokenizer, ex.Sink(2, 8), ex.Sink(2, 8, "stale")
    model = ex.wrap(tiny.build("gpt2", vocab_size=len(tokenizer)), tokenizer, compile=False)
    ids, label = tiny.ids(70), "Sink(2, 8, stale)"
    compared = ex.compare(model, ids, [asked, runs, ex.Quantized(ex.Window(8)), ex.H2O(4, 4)])
    labels = [label, "Quantized(Sink(0, 8, stale), 8)", "H2O(4, 4)"]
    assert compared.to_frame()["policy"].tolist() == labels
    chosen = ex.choose(model, [ids], 0.006, policies=[asked], new_tokens=8)
    recalled = ex.recall(model, [asked], [16], trials=1)
    assert (chosen.best, recalled.to_frame()["policy"][0]) == (runs, label)
    cost, profile = ex.eviction_cost(model, ids, asked), ex.sink_profile(model, ids, asked)
    for result in (compared, chosen, recalled, cost, profile):
        assert label in repr(result)
        assert label in result.figure().to_json()
        assert "cannot be shifted" in result.summary
    swept = ex.sweep(model, tiny.ids(220), [2], [8], tolerance=99)
    assert (swept.smallest, swept.to_frame()["positions"][0]) == (runs, "stale")
    assert label in swept.summary
    assert "stale positions" in swept.figure().layout.annotations[0].text


def test_the_worst_tokens_are_those_with_most_loss_above_dense():
    stock = tiny.model().hf_model
    extra = naive.sink(stock, IDS, 2, 8).nll(IDS) - naive.sink(stock, IDS, 2, 99).nll(IDS)
    worst = ex.eviction_cost(tiny.model(), IDS, ex.Sink(2, 8)).worst(3)
    assert worst["token"].tolist() == (np.argsort(-extra)[:3] + 1).tolist()


@pytest.mark.parametrize("start", ["", " " * 50_000], ids=["plain", "long tokens"])
def test_the_start_of_a_long_text_costs_no_more_than_it_needs(start, monkeypatch):
    model, text = tiny.speaker(), start + ex.sample_text() * 9
    expected = ex.compare(model, model.tokenizer(text)["input_ids"][:300], [ex.Sink(2, 8)])
    encode, lengths = model.vocabulary.encode, []
    monkeypatch.setattr(
        model.vocabulary, "encode", lambda x, **how: lengths.append(len(x)) or encode(x, **how)
    )
    got = ex.compare(model, text + "x " * 4_900_000, [ex.Sink(2, 8)], max_tokens=300)
    assert got.tokens["loss"].tolist() == expected.tokens["loss"].tolist()
    assert sum(lengths) < 150_000


@pytest.mark.parametrize(
    ("tolerance", "scored", "smallest", "words"),
    [
        (0.05, 999, ex.Sink(4, 64), "A smaller one may do too"),
        (0.10, 999, ex.Sink(4, 32), "The smallest cache within 10% of dense is Sink(4, 32)"),
        (0.10, 50, None, "too short to tell"),
        (0.02, 999, None, "too short to tell"),
        (0.00, 999, None, "None of these"),
    ],
)
def test_the_verdict_follows_the_interval(tolerance, scored, smallest, words):
    cells = {"sinks": 4, "window": [32, 64], "cache_bytes": [1, 2], "excess": [0.06, 0.02]}
    table = pd.DataFrame({**cells, "excess_low": [0.04, 0.01], "excess_high": [0.08, 0.03]})
    found, verdict = _verdict(table, tolerance, scored)
    assert found == smallest
    assert words in verdict


@pytest.fixture(params=["threads", pytest.param("dask", marks=pytest.mark.slow)])
def executor(request):
    if request.param == "threads":
        with ThreadPoolExecutor(2) as pool:
            yield pool
        return
    from distributed import Client

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(host="127.0.0.1", **options) as cluster:
        yield cluster.get_executor()


def test_studies_on_an_executor(executor, tmp_path):
    tiny.build().save_pretrained(tmp_path)
    model = ex.load(tmp_path, device="cpu")
    kinds, texts = [ex.Sink, ex.SnapKV, Loud], [IDS, IDS[::-1]]
    studies = [
        partial(ex.sweep, model, IDS, [0, 2], [4, 8]),
        partial(ex.choose, model, texts, 0.005, policies=kinds, bits=[], new_tokens=8),
    ]
    for study in studies:
        shares = []
        got = study(executor=executor, progress=shares.append).to_frame()
        pd.testing.assert_frame_equal(got, study().to_frame(), atol=1e-4)
        assert shares[0] < shares[-1] == 1
        with pytest.raises(ZeroDivisionError):
            study(executor=executor, progress=lambda _: 1 / 0)


@pytest.mark.slow
def test_sinks_keep_the_real_model_fluent_but_give_it_no_longer_memory():
    policies = [ex.Dense(), ex.Window(64), ex.Sink(4, 60), ex.DuoAttention(0.25, 4, 12)]
    table = (
        ex.recall(tiny.real(), policies, [16, 128], trials=2)
        .to_frame()
        .set_index(["policy", "distance"])
    )
    assert table["success"]["Sink(4, 60)"].tolist() == [1, 0]
    assert table["success"]["Dense"].tolist() == [1, 1]
    assert table["success"]["DuoAttention(25%, 4, 12)", 128] == 1
    sizes = table["cache_bytes"][:, 128]
    assert sizes["DuoAttention(25%, 4, 12)"] < sizes["Sink(4, 60)"] == 64 * 30 * 3 * 2 * 64 * 4
    far = table["filler_loss"][:, 128]
    assert far["Sink(4, 60)"] < far["Dense"] + 0.5 < far["Window(64)"]


@pytest.mark.slow
def test_sink_profile_equals_stock():
    model = tiny.real(tiny.PYTHIA)
    ids = model.tokenizer(ex.sample_text())["input_ids"][:100]
    result = ex.sink_profile(model, ids, ex.Sink(4, 28))
    model.hf_model.set_attn_implementation("eager")
    with torch.no_grad():
        stock = model.hf_model(torch.tensor([ids[:64]]), output_attentions=True, use_cache=True)
    rates = (torch.cat(stock.attentions)[..., 0].mean(-1) > 0.3).float()
    assert result.to_frame()["sink_rate"].tolist() == rates.mean(1).tolist()
    assert result.sink_rate > 0
    values = [layer.values[0, :, :4].norm(dim=-1).mean() for layer in stock.past_key_values.layers]
    assert_allclose(result.to_frame()["value_norm_sinks"], values, rtol=1e-2)
    breaks = tiny.run(model, ex.Sink(4, 28), model.tokenizer("\n")["input_ids"] * 4 + ids[4:])
    assert result.line_breaks["perplexity"].iloc[-1] == perplexity(breaks.nll[33:])


TEXT = "=1+1 <b>x</b> $a_b$ " * 12
STUDIES = {
    "choose": lambda **options: ex.choose(
        tiny.speaker(), [TEXT * 2], 0.01, policies=[ex.Sink], **options
    ),
    "budgets": lambda **options: ex.choose(
        tiny.speaker(), [TEXT * 2], [0.01, 0.02], policies=[ex.Sink], bits=[], **options
    ),
    "compare": lambda **options: ex.compare(
        tiny.speaker(), TEXT, [ex.Sink(1, 9), ex.SnapKV(9, 3)], **options
    ),
    "eviction": lambda **options: ex.eviction_cost(tiny.speaker(), TEXT, ex.Sink(1, 9), **options),
    "sweep": lambda **options: ex.sweep(tiny.speaker(), TEXT, [1], [4, 8], **options),
    "recall": lambda **options: ex.recall(
        tiny.speaker(), [ex.TOVA(9)], [16, 32], trials=1, **options
    ),
    "depths": lambda **options: ex.recall(
        tiny.speaker(), [ex.TOVA(9), ex.Dense()], lengths=[40], depths=[0, 1], trials=1, **options
    ),
    "profile": lambda **options: ex.sink_profile(tiny.speaker(), TEXT, ex.Sink(1, 9), **options),
}


def check_stacked(wide):
    before, narrow = json.loads(wide.to_json()), stacked(wide)
    assert json.loads(wide.to_json()) == before
    assert json.loads(narrow.to_json())["data"] == before["data"]
    assert {axis.domain for axis in narrow.select_xaxes()} == {(0, 1)}
    spans = [axis.domain for axis in narrow.select_yaxes()]
    assert all(above[0] > below[1] for above, below in pairwise(spans))
    titles = {
        note.y: note.text.replace("<br>", " ") for note in narrow.layout.annotations[: len(spans)]
    }
    for x, y, (low, high) in zip(wide.select_xaxes(), wide.select_yaxes(), spans, strict=True):
        own = {"x": sum(x.domain) / 2, "y": y.domain[1]}
        assert titles[high] == next(wide.select_annotations(own)).text
        assert (high - low) * narrow.layout.height > 150


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_every_study_reports_progress_draws_exports_and_cancels(study, tmp_path):
    shares = []
    result = study(progress=shares.append)
    assert shares == sorted(shares)
    assert shares[0] < shares[-1] > 0.7
    assert len(result.figure().data) > 1
    check_stacked(result.figure())
    result.to_csv(tmp_path / "result.csv")
    assert pd.read_csv(tmp_path / "result.csv").shape == result.to_frame().shape

    def cancel(_):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        study(progress=cancel)
    with pytest.raises(ValueError, match="no argument 'speed'"):
        study(speed=1)


def test_a_users_text_stays_text_in_figures_and_spreadsheets(tmp_path):
    result = STUDIES["eviction"]()
    assert not {"<", "$"} & set("".join(result.figure().data[0].text))
    result.to_csv(tmp_path / "cost.csv")
    cells = pd.read_csv(tmp_path / "cost.csv", keep_default_na=False)["text"]
    assert cells[0] == "'="
    assert not cells.str.lstrip().str.startswith(("=", "+")).any()


def test_a_study_that_cannot_fit_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr("explorer.core.cache.memory.free_memory", lambda _: 20e6)
    book, model = tiny.ids(100_000), ex.wrap(tiny.build(max_position_embeddings=10**5))
    with pytest.raises(ValueError, match=r"Dense would hold 100,000 tokens"):
        ex.compare(model, book, [ex.Sink(), ex.Dense()], progress=pytest.fail)
    with pytest.raises(ValueError, match=r"Dense would hold 100,000 tokens"):
        ex.eviction_cost(model, book, progress=pytest.fail)


def test_a_dictionary_names_the_policies_of_compare_and_recall():
    policies = {"Full": ex.Dense(), "Ours": ex.Sink(2, 20)}
    named, plain = (
        ex.compare(tiny.model(), tiny.ids(60), given).to_frame()
        for given in (policies, [*policies.values()])
    )
    assert (named.policy.tolist(), named.excess.tolist()) == ([*policies], plain.excess.tolist())
    recalled = ex.recall(tiny.speller(), policies, lengths=[100], depths=[0], trials=1)
    assert recalled.to_frame().policy.tolist() == [*policies]
