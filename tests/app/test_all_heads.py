"""The records behind All heads and Sink tokens, against loops over a Stream's steps."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import explorer as ex
from explorer.core.hidden_sizes import HiddenSizes
from tests import naive_views, tiny

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
POLICIES = [ex.Sink(6, 20), ex.H2O(12, 12), ex.AdaKV(32, 8), ex.Recompute(24), ex.Dense()]


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: policy.label)
@pytest.mark.slow
def test_the_gallery_and_the_sink_tokens(show, policy):
    view = show(policy)
    trace = view.assert_equals_fresh_run(tiny.speaker()).trace
    index, lead = view.parts["step"]["index"], policy.rules.sinks or 4
    view.use("Tab", "All heads").use("Sort by", "how far back they look")
    naive_views.assert_gallery(view.rest().parts["gallery"], trace, index, lead)
    assert (np.diff(view.parts["gallery"]["lookBack"]) <= 0).all()

    sinks = view.use("Tab", "Sink tokens").rest().parts["sinks"]
    naive_views.assert_sinks(sinks, trace, index, queries=1 if policy == ex.Recompute(24) else 32)
    # Where nothing was evicted before it, a token's states are those of the stock model.
    start = index - 24 if policy == ex.Recompute(24) else 0
    stock = naive_views.hidden_sizes(tiny.speaker(), trace.token_ids[start : index + 1])
    early = sinks["origins"] - start <= (policy.budget or 159)
    ours = sinks["hiddenSizes"].reshape(2, -1)[:, early]
    assert early.any()
    assert_allclose(ours, stock[:, sinks["origins"][early] - start], rtol=1e-3)


@pytest.mark.parametrize("index", [9, 27, 33])
def test_the_gallery_at_the_start_of_a_run(view, index):
    view.use("Tab", "All heads").do("seek", index)
    trace = view.assert_equals_fresh_run(tiny.speaker()).trace
    naive_views.assert_gallery(view.parts["gallery"], trace, index, lead=4)


def test_a_large_model_sends_a_page_of_thumbnails_at_a_time(show):
    model = tiny.speaker(num_hidden_layers=10, num_attention_heads=32, hidden_size=64, head_dim=2)
    view = show(model=model).use("Tab", "All heads")
    first = view.use("Sort by", "copying score").rest().parts["gallery"]
    second = view.use("Heads", "1").rest().parts["gallery"]
    assert sorted([*first["heads"], *second["heads"]]) == list(range(320))
    scores = np.concatenate([first["copying"], second["copying"]])
    assert (np.diff(scores) <= 0).all()
    assert scores[0] == ex.retrieval_heads(model).scores.max()


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "bloom", "gemma4", "qwen3_5", "mixtral"])
def test_hidden_sizes_are_those_of_stock_transformers(kind):
    model, ids = ex.wrap(tiny.build(kind), compile=False), tiny.ids(12)
    sizes = HiddenSizes(model, ex.Dense())
    sizes.read(ids[:-1])
    sizes.read(ids[-1:])
    numbers = [layer.number for layer in model.anatomy.layers]
    with torch.no_grad():
        states = model.hf_model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    assert_allclose(sizes.norms.T, [states[at][0].norm(dim=-1) for at in numbers], rtol=1e-3)
