"""`stream.at`, `attention_map`, and the forms that `feed` takes."""

import copy
from itertools import count

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import explorer as ex
from explorer.core.recording import replay
from explorer.decoders import DECODERS
from explorer.policies import POLICIES
from tests import naive, own, tiny
from tests.core.test_policies import small

ARRAYS = ("attention", "attention_logits", "origins", "positions", "key_norms", "scores")
EVERY = [
    *map(small, POLICIES.values()),
    own.Loud(9, 2),
    ex.Adaptive(ex.Pyramid(ex.H2O(6, 2))),
    ex.Quantized(ex.Sink(1, 2), 4),
]


@pytest.mark.slow
@pytest.mark.parametrize("policy", EVERY, ids=lambda policy: policy.label)
def test_any_step_comes_back_as_it_was_recorded(policy, monkeypatch):
    monkeypatch.setattr(replay, "_FIRST_SPACING", 8)
    streams = [ex.Stream(tiny.speller(), policy, memory_mb=size) for size in (512, 0.06)]
    full, short = streams
    for stream in streams:
        list(stream.chunks(tiny.ids(30)))  # `feed` would leave some to another kernel
        for name, kind in DECODERS.items():
            if name != "Lookahead" or not (policy.rules.no_guessing or policy.rules.format):
                tiny.written(
                    stream,
                    25 if name == "Lookahead" else 7,
                    kind(**{"seed": 1} if name == "Sample" else {}),
                )
                list(stream.chunks(tiny.ids(5, 1)))
        list(stream.chunks(tiny.ids(60, 2)))
    old = [step.index for step in short.trace if not step.has_attention]
    assert len(old) > len(short) - 60
    for index in [*old[:90], *old[::-7]]:
        for name in ARRAYS:
            assert_array_equal(getattr(short.at(index), name), getattr(full.trace[index], name))
    assert not short.trace[0].has_attention
    assert tiny.written(short, 9, ex.Contrastive()) == tiny.written(full, 9, ex.Contrastive())
    assert_array_equal(short.nll, full.nll)


@pytest.mark.parametrize("policy", [ex.H2O(8, 8), ex.SnapKV(40, 8)])
def test_with_no_memory_at_all_and_past_one_chunk(policy):
    pieces = tiny.ids(300), tiny.ids(9, 1)
    full, bare = (tiny.run(tiny.model(), policy, *pieces, memory_mb=size) for size in (512, 0))
    for index in (0, 127, 128, 299, 300, -2):
        assert_array_equal(bare.at(index).origins, full.trace[index].origins)
        assert_allclose(bare.at(index).attention, full.trace[index].attention, atol=1e-6)
    with pytest.raises(ValueError, match="index must be a whole number from -309 to 308"):
        bare.at(309)
    with pytest.raises(ValueError, match="index must be a whole number"):
        bare.at(slice(3))


def test_a_replay_does_not_disturb_a_decoder_in_mid_pass():
    plain, visited = (tiny.run(tiny.model(), ex.Sink(1, 2), tiny.ids(5), memory_mb=0) for _ in "ab")
    expected = [step.attention for step in plain.generate(150, ex.Lookahead())]
    for step in visited.generate(150, ex.Lookahead()):
        if step.index > 5:
            assert_array_equal(visited.at(step.index - 1).attention, expected[step.index - 6])
    assert visited.trace.step_compression == plain.trace.step_compression > 1.1


def test_snapshots_are_bounded_and_shorten_the_replay(monkeypatch):
    stream = tiny.run(tiny.model(), ex.Sink(4, 60), tiny.ids(12_000), memory_mb=0.4)
    assert 3 <= len(stream.replayer.snapshots) <= 6
    assert stream.replayer.snapshot_bytes <= 0.1e6
    read = []
    tiny.note_tokens(monkeypatch, stream.model, read.extend)
    assert stream.at(11_000).origins[0, 0, -1] == 11_000
    assert 0 < len(read) <= 4500


@pytest.mark.parametrize("step", [3, 30, 42])  # before any eviction, after it, and a single token
@pytest.mark.parametrize("source", ["random", "counter", "global"])
def test_a_score_that_depends_on_more_than_its_view_cannot_be_replayed(source, step):
    calls, scale = count(), [1]
    scores = {
        "random": lambda view: torch.rand(view.origins.shape),
        "counter": lambda view: view.origins + next(calls),  # which keeps the same keys
        "global": lambda view: view.origins * scale[0],
    }
    torch.manual_seed(0)
    pieces = tiny.ids(40), *([token] for token in tiny.ids(5))
    stream = tiny.run(tiny.model(), own.scorer(scores[source], capacity=6), *pieces, memory_mb=0)
    scale[0] = 2
    with pytest.raises(ValueError, match=r"recomputed: Mine\(6\) depends on more than it is shown"):
        stream.at(step)
    scale[0] = 1
    if source == "global":
        assert stream.at(step).scores[0, 0].tolist() == list(range(step + 1))[-7:]


@pytest.mark.parametrize(("counted", "factor"), [(True, 1.0005), (True, 2), (False, 2)])
def test_a_step_is_not_replayed_with_other_weights(counted, factor):
    hf_model, ids = tiny.build(), tiny.ids(40)
    stream = tiny.run(ex.wrap(hf_model), ex.Sink(2, 9), ids, memory_mb=0)
    weight = hf_model.model.layers[1].self_attn.q_proj.weight
    before, edited = weight.detach().clone(), weight.detach() if counted else weight.data
    edited *= factor
    with pytest.raises(ValueError, match="recomputed: the model has changed since they ran"):
        stream.at(30)
    edited.copy_(before)
    expected = naive.sink(hf_model, ids, 2, 9).attention[30]
    assert_allclose(stream.at(30).attention, expected, atol=1e-4)


def test_the_attention_map_equals_naive():
    model, ids = tiny.model(), tiny.ids(30)
    expected, run = np.zeros((30, 30)), naive.h2o(model.hf_model, ids, 4, 3)
    for row, attention, origins in zip(expected, run.attention, run.origins, strict=True):
        row[origins[1][1]] = attention[1, 2]
    trace = tiny.run(model, ex.H2O(4, 3), ids).trace
    assert_allclose(trace.attention_map(1, 2), expected, atol=1e-5)
    assert_allclose(trace.attention_map(1, 2, queries=slice(-4, None)), expected[-4:], atol=1e-5)
    bare = tiny.run(model, ex.H2O(4, 3), ids, memory_mb=0).trace.attention_map(1, 2)
    assert np.isnan(bare[:-1]).all()
    assert_allclose(bare[-1], expected[-1], atol=1e-5)
    with pytest.raises(ValueError, match="head must be a whole number from 0 to 3"):
        trace.attention_map(0, 4)


def test_too_large_a_map_is_refused():
    trace = tiny.run(tiny.model(), ex.Sink(1, 1), tiny.ids(23_000), memory_mb=0).trace
    with pytest.raises(ValueError, match=r"23,000 × 23,000 takes 2.1 GB.*queries="):
        trace.attention_map(0, 0)


def test_logits_stay_real_where_the_probability_underflows():
    model = tiny.real(tiny.PYTHIA)
    ids = model.tokenizer(ex.sample_text())["input_ids"][:200]
    step, caught = tiny.run(model, ex.Dense(), ids).last, []
    projection = model.hf_model.gpt_neox.layers[5].attention.query_key_value
    with projection.register_forward_hook(lambda *call: caught.append(call[-1])), torch.no_grad():
        keys = model.hf_model(torch.tensor([ids]), use_cache=True).past_key_values.layers[5].keys[0]
    query = caught[0][0, -1].view(8, 3, 64)[:, 0]
    cos, sin = (x[0] for x in model.hf_model.gpt_neox.rotary_emb(query, torch.tensor([[199]])))
    query[:, :16] = query[:, :16] * cos + torch.cat([-query[:, 8:16], query[:, :8]], 1) * sin
    assert (step.attention[5] == 0).any()
    ours, theirs = step.attention_logits[5], (keys @ query[..., None])[..., 0].numpy() / 8
    # They reach 50,000, and rounding moves all of a head's by the same few units.
    assert_allclose(ours, theirs, atol=1e-3 * abs(theirs).max())
    assert_allclose(ours - ours[:, -1:], theirs - theirs[:, -1:], atol=0.5)


def test_feed_reports_progress_and_can_be_stopped():
    stream, shares = tiny.run(tiny.model(), ex.Sink(2, 9), [5]), []
    stream.feed(tiny.ids(320), progress=shares.append)
    assert shares == [0.4, 0.8, 1]
    with pytest.raises(ZeroDivisionError):
        stream.feed(tiny.ids(320), progress=lambda _: 1 / 0)
    assert len(stream) == 321 + 128
    with pytest.raises(ValueError, match="progress must be a function"):
        stream.feed([5], progress=True)


def test_feed_takes_what_a_tokenizer_returns():
    model, chat = tiny.speaker(), [{"role": "user", "content": "Hello"}]
    template, text = model.tokenizer.apply_chat_template, "Hello there"
    expected = model.tokenizer(template(chat, tokenize=False))["input_ids"]
    for given in (template(chat), template(chat, return_tensors="pt"), torch.tensor([expected])):
        assert tiny.run(model, ex.Dense(), given).trace.token_ids.tolist() == expected
    padded = model.tokenizer([text], padding="max_length", max_length=9, return_tensors="np")
    assert tiny.run(model, ex.Dense(), padded).trace.text == text


def test_a_template_that_spells_out_the_start_token_gives_one_sink():
    tokenizer = copy.deepcopy(tiny.speaker().tokenizer)
    tokenizer.add_bos_token = True
    tokenizer.chat_template = "{{ bos_token }}{% for x in messages %}{{ x.content }}{% endfor %}"
    model, chat = ex.wrap(tiny.speaker().hf_model, tokenizer), [{"role": "user", "content": "Hi"}]
    expected = [tokenizer.bos_token_id, *tokenizer("Hi", add_special_tokens=False)["input_ids"]]
    for text in ("Hi", tokenizer.apply_chat_template(chat, tokenize=False)):
        trace = tiny.run(model, ex.Dense(), text).trace
        assert (trace.token_ids.tolist(), trace.text) == (expected, text)


def test_per_token_numbers_that_cannot_fit_are_refused_beforehand(monkeypatch):
    sizes = {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    hf_model = tiny.build(hidden_size=64, head_dim=2, intermediate_size=2, **sizes)
    with torch.no_grad():
        for weight in hf_model.model.layers.parameters():
            weight *= 0.1
    stream = ex.Stream(ex.wrap(hf_model), ex.Sink(2, 9), memory_mb=0)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 20e9}))
    with pytest.raises(ValueError, match=r"2,000,000 tokens need 51\.3 GB.*20\.0 GB is free"):
        stream.feed([5] * 2_000_000)
    assert len(stream) == 0
