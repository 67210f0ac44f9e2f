"""An engine that is handed the shared past ends as one that read everything itself."""

import numpy as np
import pytest

import explorer as ex
from explorer.studies.choosing.measuring import measure
from explorer.studies.choosing.task import scoring
from tests import tiny
from tests.own import Loud

IDS = tiny.ids(44)
TASK = scoring(IDS, np.arange(34, 44))
POLICIES = [ex.Sink(2, 20), ex.H2O(5, 6), ex.SnapKV(12, 3), ex.RKV(14, 5, 2)]
MORE = [
    *(ex.Window(9), ex.TOVA(16), ex.AdaKV(12, 3), ex.PyramidKV(12, 3), ex.ExpectedAttention(12)),
    *(ex.DuoAttention(0.5, 2, 9), ex.Pyramid(ex.H2O(8, 8)), ex.Shifted(ex.H2O(9, 9)), Loud(15)),
    *(ex.Pinned(ex.Sink(1, 12), [5, 9]), ex.Pinned(ex.H2O(3, 3), "prompt"), ex.Recompute(38)),
    *(ex.Knockout(ex.Sink(2, 30), 3), ex.Quantized(ex.Dense()), ex.Quantized(ex.Knorm(12))),
]


def assert_as_alone(model, policies):
    for policy, [outcome] in zip(policies, measure(model, [TASK], policies), strict=True):
        alone = tiny.run(model, policy, IDS[: TASK.prompt], IDS[TASK.prompt :])
        limit = 0.05 if policy.rules.format else 2e-3
        assert outcome.losses == pytest.approx(alone.nll[-10:], abs=limit), policy.label


def test_every_kind_of_policy():
    assert_as_alone(tiny.model(), POLICIES + MORE)


@pytest.mark.parametrize(
    "family", ["gpt2", "falcon-alibi", "gpt_oss", "gemma4", "llama4", "lfm2", "deepseek"]
)
def test_other_kinds_of_model(family):
    assert_as_alone(tiny.model(family), POLICIES)


def test_frequencies_that_depend_on_the_policy_are_not_shared():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = ex.wrap(tiny.build(max_position_embeddings=24, rope_parameters=rope), compile=False)
    [[forked]] = measure(model, [TASK], [ex.Sink(2, 20)])
    assert forked.losses == pytest.approx(tiny.run(model, ex.Sink(2, 20), IDS).nll[-10:], abs=2e-3)


def test_the_model_reads_the_common_tokens_once(monkeypatch):
    read = []
    tiny.note_tokens(monkeypatch, tiny.model(), read.extend)
    measure(tiny.model(), [TASK], [ex.Sink(2, 20), ex.SnapKV(12, 3), ex.Knorm(12)])
    assert len(read) == 44 + (44 - 23) + 2 * (44 - TASK.prompt)
