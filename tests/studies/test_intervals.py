"""On simulated losses, whose true mean is known."""

import numpy as np
import pytest
from scipy import stats

from explorer.studies import intervals

ROUNDS = 1500


def simulated(rng, documents, truth):
    """Documents differ in length and level, and tokens have a long tail."""
    levels = rng.normal(truth, 0.05, documents)
    return [level + 0.2 * (rng.exponential(size=rng.integers(40, 129)) - 1) for level in levels]


@pytest.mark.parametrize("documents", [2, 3, 8, 30])
def test_intervals_over_documents_cover_the_truth(documents):
    rng = np.random.default_rng(documents)
    found = [intervals.estimate(simulated(rng, documents, 0.1)) for _ in range(ROUNDS)]
    assert 0.93 < np.mean([each.low < 0.1 < each.high for each in found]) < 0.97


def test_the_interval_of_one_text_covers_the_truth_although_neighbours_are_alike():
    texts = np.random.default_rng(0).normal(size=(ROUNDS, 250)).repeat(8, axis=1)
    found = [intervals.estimate([text]) for text in texts]
    assert 0.92 < np.mean([each.low < 0 < each.high for each in found]) < 0.97


def test_with_equal_lengths_it_is_the_paired_t_interval():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 7, 20))
    expected = stats.ttest_rel(ours.mean(1), theirs.mean(1)).confidence_interval()
    assert intervals.difference(list(ours), list(theirs))[1:] == pytest.approx(tuple(expected))


@pytest.mark.parametrize("contenders", [2, 12])
def test_the_truly_best_is_seldom_told_from_whichever_leads(contenders):
    rng, wrong = np.random.default_rng(0), 0
    for _ in range(ROUNDS):
        equals = rng.normal(size=(contenders, 8, 1))
        leader = equals[equals.mean((1, 2)).argmin()]
        gap = intervals.difference(equals[0], leader, intervals.rival_tail(contenders))
        wrong += intervals.excludes_zero(gap)
    assert 0.005 < wrong / ROUNDS < 0.06


def test_a_few_scores_that_agree_by_chance_prove_nothing():
    ours, theirs = np.array([1.0, 1, 0, 0, 0]), np.array([1.0, 0, 0, 0, 0])
    assert not intervals.excludes_zero(
        intervals.share_difference([ours] * 2, [theirs] * 2, 2 * len(ours))
    )
    assert intervals.excludes_zero(
        intervals.share_difference([ours] * 20, [theirs] * 20, 20 * len(ours))
    )


@pytest.mark.parametrize(("between", "within"), [(0.05, 0.2), (0.1, 0.02)])
def test_two_long_texts_among_eight_short_ones(between, within):
    rng, lengths = np.random.default_rng(0), [128] * 2 + [8] * 8
    found = [
        intervals.estimate([rng.normal(rng.normal(0, between), within, n) for n in lengths])
        for _ in range(ROUNDS)
    ]
    assert 0.94 < np.mean([each.low < 0 < each.high for each in found]) < 0.98


@pytest.mark.parametrize("spread", [0.3, 1])
@pytest.mark.parametrize("lengths", [[32] * 3, [32] * 8, [128] * 2 + [8] * 8])
def test_a_divergences_interval_covers_the_truth_although_some_texts_cost_far_more(spread, lengths):
    rng = np.random.default_rng(0)

    def text(length):
        return rng.lognormal(-(spread**2) / 2, spread) * rng.lognormal(-0.5, 1, length)

    found = [intervals.positive_estimate([*map(text, lengths)]) for _ in range(ROUNDS)]
    assert 0.935 < np.mean([each.low < 1 < each.high for each in found]) < 0.985
