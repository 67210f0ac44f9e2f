from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import explorer as ex
from tests import tiny

IDS = tiny.ids(24)


def log_chances(model, policy):
    stream = ex.Stream(model, policy)
    parts = (x.logits for part in (IDS[:12], IDS[12:]) for x in stream.chunks(part))
    return torch.cat(list(parts)).double().log_softmax(-1)


def afresh(model, policy, tokens, **where):
    ours, theirs = (log_chances(model, x) for x in (policy, ex.Knockout(policy, tokens, **where)))
    return float((ours.exp() * (ours - theirs)).sum(-1)[min(tokens) + 1 :].mean())


@pytest.mark.parametrize(
    ("family", "policy"),
    [
        ("smollm3", ex.Dense()),
        ("smollm3", ex.H2O(3, 3)),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("smollm3", ex.SnapKV(6, 2)),
                ("smollm3", ex.Pinned(ex.Sink(1, 4), "prompt")),
                ("smollm3", ex.Quantized(ex.RKV(6, 3, 2))),
                ("llama", ex.Recompute(6)),
                *((name, ex.Sink(2, 6)) for name in tiny.FAMILIES | tiny.KINDS),
            ]
        ),
    ],
    ids=lambda each: getattr(each, "label", each),
)
def test_each_layer_equals_a_fresh_run(family, policy):
    model = tiny.model(family)
    result = ex.knockout_map(model, IDS, [3, 7], policy)
    expected = [afresh(model, policy, [3, 7], layers=x) for x in result.to_frame()["layer"]]
    assert_allclose(result.divergence, expected, rtol=2e-3, atol=2e-6)
    assert max(expected) > 1e-7


def test_by_head_on_an_executor_fills_in():
    model, shares, seen = tiny.model(), [], []
    with ThreadPoolExecutor(2) as executor:
        options = {"executor": executor, "progress": shares.append, "on_result": seen.append}
        result = ex.knockout_map(model, IDS, by="head", part="value", **options)
    for layer, head in np.ndindex(2, 4):
        expected = afresh(model, ex.Dense(), [0], layers=layer, heads=head, part="value")
        assert result.divergence[layer, head] == pytest.approx(expected, rel=2e-3, abs=2e-6)
    assert [np.isfinite(each.divergence).sum() for each in seen] == list(range(1, 9))
    assert shares[-1] == 1 and "so far" in seen[0].summary and seen[0].figure().data
    layer, head = np.unravel_index(result.divergence.argmax(), (2, 4))
    assert f"token 0 matters most in layer {layer}, head {head} (" in result.summary


def test_only_what_follows_a_change_runs_again():
    hf_model, rows = tiny.build("smollm3"), [0] * 4

    def count(number):
        return lambda _, inputs, __: rows.__setitem__(number, rows[number] + inputs[0].shape[1])

    for number, layer in enumerate(hf_model.model.layers):
        layer.mlp.register_forward_hook(count(number))
    model = ex.wrap(hf_model, compile=False)
    rows[:] = [0] * 4
    ex.knockout_map(model, IDS, 13)
    assert rows == [24 + 10, 24 + 20, 24 + 30, 24 + 40 + 10]  # the last block is checked once


def test_it_can_be_cancelled_and_refuses_tokens_that_no_query_follows():
    def cancel(share):
        if share > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ex.knockout_map(tiny.model(), IDS, progress=cancel)
    with pytest.raises(ValueError, match="before the last of the text's 24 tokens"):
        ex.knockout_map(tiny.model(), IDS, 23)
