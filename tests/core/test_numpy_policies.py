"""Policies in the first release's forms, which work on numpy arrays."""

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import explorer as ex
from explorer.core.policies import PromptPolicy
from explorer.record.parts import Selection
from tests import heads, own, tiny
from tests.core.test_policies import cuts, pieces

IDS = tiny.ids(40)


def assert_follows(policy, evict, *parts):
    stream = tiny.run(tiny.model(), policy, *parts)
    heads.assert_equal(stream, heads.Run(tiny.model().hf_model, IDS, evict))


@pytest.mark.parametrize("count", [3, 30, 32])
def test_a_prompt_policy_selects_however_many_queries_vote(count):
    class MostVoted(PromptPolicy):
        def voters(self, prompt, layers):
            return np.full(layers, count)

        def select(self, votes, groups):
            pooled = votes.reshape(len(votes), groups, -1, votes.shape[-1]).mean(2)
            pooled[..., -3:] = np.inf
            kept = pooled >= np.sort(pooled)[..., -9, None]
            return Selection(votes, pooled, kept, np.full(len(votes), 3))

    score = heads.votes(3, 1, "avg") if count == 3 else heads.h2o
    assert_follows(MostVoted(), heads.keep_best(score, [9, 9], 3, 30), IDS[:30], IDS[30:])


def test_a_subclass_of_snapkv_may_select():
    class LeastVoted(ex.SnapKV):
        def select(self, votes, groups):
            return super().select(-votes, groups)

    def score(*place):
        return [-vote for vote in heads.votes(3, 3, "avg")(*place)]

    evict = heads.keep_best(score, [9, 35], 3, 30)
    assert_follows(LeastVoted([9, 35], 3, 3, "avg"), evict, IDS[:30], IDS[30:])


def test_a_subclass_of_snapkv_may_choose_its_voters():
    class OneVoter(ex.SnapKV):
        def voters(self, prompt, layers):
            return np.minimum(super().voters(prompt, layers), 1)

    def score(run, layer, group):
        return [float(key.attention[29].mean()) for key in run.layers[layer][group]]

    assert_follows(OneVoter(9, 3, 1), heads.keep_best(score, [9, 9], 3, 30), IDS[:30], IDS[30:])
    with pytest.raises(ValueError, match="override only score"):
        type("Shared", (ex.AdaKV,), {"voters": OneVoter.voters})()


def test_scores_may_build_on_a_built_in_policys_and_be_one_row_for_all_groups():
    class FadingH2O(ex.H2O):
        def score(self, scores, attention):
            return super().score(0.9 * scores, attention)

    class SameTOVA(ex.TOVA):
        def score(self, scores, attention):
            return super().score(scores, attention)[0]

    faded = own.scorer(lambda v: 0.9 * v.previous + v.attention.mean(1), capacity=9, protected=1)
    for ours, theirs in ((FadingH2O(8, 1), faded), (SameTOVA(9), ex.TOVA(9))):
        a, b = (tiny.run(tiny.model(), policy, IDS) for policy in (ours, theirs))
        assert_array_equal(a.last.origins, b.last.origins)
        assert_allclose(a.nll, b.nll, atol=1e-5)


@given(cuts)
def test_sees_beside_score_hides_keys(places):
    class Near(ex.H2O):
        def sees(self, index, origins):
            return (origins < 2) | (origins >= index - 6)

    ours = tiny.run(tiny.model(), Near(40, 1), *pieces(IDS, places))
    theirs = tiny.run(tiny.model(), ex.Sink(2, 6, "original"), IDS)
    assert_allclose(ours.nll, theirs.nll, atol=2e-4)
    assert ours.last.cache_tokens == 40
