"""The race: in simulation, where the truth is known, and on a model."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import explorer as ex
from explorer.core.divergence import Predictions
from explorer.core.engine import Engine
from explorer.core.shared_past import SharedPast
from explorer.studies import intervals
from explorer.studies.choosing import race
from explorer.studies.choosing.ranking import Entry
from tests import tiny


def raced(texts, by):
    """`texts` holds, for each text, every candidate's values."""
    entries, look = [Entry(str(n), ex.Window(1 + n)) for n in range(len(texts[0]))], 0
    for numbers in race.rounds(len(texts)):
        for at, entry in enumerate(entries):
            for measure in {by, "divergence"} if not entry.dropped_at else ():
                entry.values[measure] += [texts[number][at] for number in numbers]
        if numbers.stop >= race.FIRST_LOOK:
            race.drop_those_behind(entries, [1], by, look := look + 1)
    return entries


def divergences(rng, means, spreads, lengths):
    """Texts differ in how much they cost, for all candidates alike and for each."""
    means, spreads = np.array(means), np.array(spreads)
    levels = (
        means * rng.lognormal(-0.125, 0.5) * rng.lognormal(-(spreads**2) / 2, spreads)
        for _ in lengths
    )
    return [
        level[:, None] * rng.gamma(2, 0.5, (len(means), n))
        for level, n in zip(levels, lengths, strict=True)
    ]


FIELDS = {
    "close": ([1] + [1.02] * 7, [0.4] * 8, [16] * 10),
    "a noisy best": ([1] + [1.1] * 7, [0.8] + [0.15] * 7, [16] * 10),
    "a noisy rival": ([1, 1.1, 2, 2, 3, 5], [0.2, 0.8, 0.2, 0.2, 0.2, 0.2], [16] * 10),
    "two, of unequal texts": ([1, 1.05], [0.4, 0.4], [128, 8, 8, 8] * 5),
}


@pytest.mark.parametrize("field", FIELDS.values(), ids=FIELDS)
def test_the_truly_best_is_seldom_dropped(field):
    rng = np.random.default_rng(0)
    wrong = [raced(divergences(rng, *field), "divergence")[0].dropped_at > 0 for _ in range(300)]
    assert np.mean(wrong) < 0.05


def test_nor_by_perplexity():
    rng = np.random.default_rng(0)
    wrong = [raced(rng.normal(size=(20, 4, 1)), "perplexity")[0].dropped_at > 0 for _ in range(300)]
    assert 0 < np.mean(wrong) < 0.05


def test_those_far_behind_go_early_and_their_intervals_still_cover_the_truth():
    rng, means, covered, looks = np.random.default_rng(0), [1, 1.5, 2, 3, 5, 30], [], []
    for _ in range(300):
        entries = raced(divergences(rng, means, [0.3] * 6, [16] * 10), "divergence")
        found = [intervals.positive_estimate(x.values["divergence"], x.tail) for x in entries]
        covered.append([x.low < mean < x.high for x, mean in zip(found, means, strict=True)])
        looks.append(entries[-1].dropped_at)
    assert np.mean(covered, 0).min() > 0.93
    assert np.mean(covered) > 0.95
    assert np.mean(np.equal(looks, 1)) > 0.9


TEXTS = [tiny.ids(60, seed) for seed in range(7)]
FIELD = {"policies": [ex.Sink, ex.Knorm, ex.Quantized(ex.Dense())], "bits": [], "new_tokens": 8}


def test_a_row_says_when_it_was_dropped_and_the_table_fills_in(tmp_path):
    shown, shares = [], []
    result = ex.choose(
        tiny.model(), TEXTS, 0.005, **FIELD, on_result=shown.append, progress=shares.append
    )
    table, whole = (
        x.to_frame().set_index("policy")
        for x in (result, ex.choose(tiny.model(), TEXTS, 0.005, **FIELD, race=False))
    )
    assert table["standing"].tolist() == ["", "best", "dropped", "dropped"]
    assert table["texts"].tolist() == [7, 7, 3, 3]
    assert whole["texts"].tolist() == [7] * 4
    pd.testing.assert_frame_equal(table[:2], whole[:2])
    assert table["perplexity"][2:].isna().all()  # of other texts than the rest
    assert [each.to_frame()["texts"][0] for each in shown] == [1, 2, 3, 4, 5, 7]
    assert shown[1].summary.startswith("So far, after 2 of 7 texts, there is no winner")
    assert shown[1].to_frame()["standing"].tolist() == [""] + ["unfinished"] * 3
    assert len(shown[1].by_text) == 4 * 2  # later scores do not reach it
    stopped = shown[2].stopped()
    assert stopped.summary == "The study was stopped after 3 of 7 texts, so there is no winner."
    stopped.to_csv(tmp_path / "stopped.csv")
    standings = pd.read_csv(tmp_path / "stopped.csv")["standing"].tolist()
    assert standings[1:] == ["stopped", "dropped", "dropped"]
    for each in (shown[1], stopped):
        assert sum(len(points.y) for points in each.figure().data) == 4 * 2
    assert result.stopped() is result
    assert shares == sorted(shares) and shares[-1] == 1
    with ThreadPoolExecutor(2) as pool:
        parallel = ex.choose(tiny.model(), TEXTS, 0.005, **FIELD, executor=pool)
    pd.testing.assert_frame_equal(parallel.to_frame(), result.to_frame())


@pytest.mark.parametrize("long", [(0, 1), (3, 8), (7, 9)])
def test_one_that_evicts_only_from_the_long_texts_drops_no_better_one(long):
    texts = [tiny.ids(250 if at in long else 80, at) for at in range(10)]
    kinds = [ex.Sink(2, 12), ex.Window(97), ex.Quantized(ex.Dense())]
    result = ex.choose(tiny.model(), texts, 0.025, policies=kinds)
    assert result.best == ex.Quantized(ex.Dense())


def test_each_budget_has_its_own_race():
    result = ex.choose(tiny.model(), TEXTS, [0.002, 0.005], **FIELD)
    table = result.to_frame().set_index("policy")
    assert table["texts"][result.best_by_budget[0.002].label] == 7
    assert result.best == ex.Quantized(ex.Dense())


def test_recall_is_read_only_for_those_left_unless_it_ranks():
    texts = [ex.sample_text()[at : at + 900] for at in range(0, 2700, 900)]
    options = {"policies": [ex.Sink, ex.Quantized(ex.Dense())], "bits": [], "new_tokens": 8}
    usual, ranked = (
        ex.choose(tiny.speaker(), texts, 0.02, **options, by=by) for by in (None, "recall")
    )
    assert set(usual.facts["policy"]) == {"Dense", "Quantized(Dense, 8)"}
    assert set(ranked.facts["policy"]) == set(ranked.policies)


def test_recall_is_read_for_a_budgets_best_four():
    kinds, texts = [ex.Sink(2, 8 + n) for n in range(6)], [ex.sample_text()[:900]]
    result = ex.choose(tiny.speaker(), texts, 0.02, policies=kinds, new_tokens=8)
    assert result.to_frame()["recall"].notna().tolist() == [True] * 5 + [False] * 2


def test_no_cache_or_prediction_outlives_its_text():
    def count(_):
        counts.append(
            sum(type(each) in (Engine, Predictions, SharedPast) for each in gc.get_objects())
        )

    counts = []
    gc.collect()
    gc.disable()
    try:
        count(None)
        ex.choose(tiny.model(), TEXTS[:3], 0.005, **FIELD, on_result=count)
    finally:
        gc.enable()
    assert counts == counts[:1] * 4
