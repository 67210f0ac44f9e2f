"""The step is captured once and replayed, against the naive versions."""

import gc
import random
import weakref
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import explorer as ex
from explorer.compat.generation import step_together
from explorer.core.engine import Engine
from explorer.core.speed import graphs
from explorer.core.speed.agreement import agree
from tests import heads, naive, own, tiny

pytestmark = pytest.mark.filterwarnings("error:The step is no CUDA graph")
PROMPT, STEPS = 30, 500
IDS = tiny.ids(PROMPT + STEPS + 10)


def stepped(model, policy, length=80):
    return tiny.run(model, policy, IDS[:PROMPT], *([token] for token in IDS[PROMPT:length]))


def assert_same(ours, theirs):
    assert_allclose(ours.nll, theirs.nll, atol=1e-3)
    assert_allclose(ours.trace.sink_mass, theirs.trace.sink_mass, atol=1e-3)
    for a, b in zip(ours.trace, theirs.trace, strict=True):
        assert_array_equal(a.origins, b.origins)
        assert_array_equal(a.positions, b.positions)
        assert_allclose(a.attention, b.attention, atol=1e-3)
        assert a.cache_bytes == b.cache_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "reference"),
    [
        (ex.Sink(3, 9), partial(naive.sink, sinks=3, window=9)),
        (ex.Sink(3, 9, "stale"), partial(naive.sink, sinks=3, window=9, positions="stale")),
        (ex.Window(12), partial(naive.sink, sinks=0, window=12)),
        (ex.H2O(5, 6), partial(naive.h2o, heavy=5, window=6)),
        (ex.TOVA(11), partial(naive.tova, capacity=11)),
        (ex.Dense(), partial(naive.sink, sinks=0, window=9999)),
        (
            ex.SnapKV(16, 4, 3, "avg"),
            partial(naive.snapkv, prompt=PROMPT, capacity=16, window=4, kernel=3, pooling="avg"),
        ),
    ],
    ids=lambda each: getattr(each, "label", ""),
)
def test_500_replays_equal_naive(captured, policy, reference):
    model = captured()
    stream, expected = stepped(model, policy, len(IDS)), reference(tiny.build(), IDS)
    assert_allclose(stream.nll, expected.nll(IDS), atol=1e-3)
    pairs = zip(expected.attention, expected.origins, strict=True)
    for step, (attention, origins) in zip(stream.trace[::-1], list(pairs)[::-1], strict=False):
        assert_allclose(step.attention, attention, atol=1e-3)
        assert (step.origins[:, ::2] == np.array(origins)).all()
    sizes = 1 if policy.budget else 9  # a growing cache has a graph for every 64 places
    assert model.counts["captures"] == sizes
    assert model.counts["replays"] == STEPS + 10 - 4 * sizes
    assert len(model.runner.graphs) == 1


def test_steps_of_a_users_scorer_equal_naive(captured):
    def score(view):
        edge = view.index
        edge -= 3  # which must harm nothing
        age = (edge + 3 - view.origins) / 50
        product = view.queries.mean(1, keepdim=True) * view.keys
        worth = product.sum(-1) + view.values[..., 0] + view.unrotated_keys[..., 0] - age
        return 0.5 * view.previous + view.attention.mean(1) + worth

    def evict(run, layer):
        for held, queries in zip(run.layers[layer], run.queries[layer][-1].chunk(2), strict=True):
            for k in held:
                worth = queries.mean(0) @ k.key + k.value[0] + (k.key @ run.rotation(k.origin))[0]
                worth += k.attention[run.index].mean() - (run.index - k.origin) / 50
                k.score = 0.5 * k.score + float(worth)
            if len(held) > 7:
                del held[np.argmin([k.score for k in held[:-2]])]

    model = captured()
    stream = stepped(model, own.scorer(score, capacity=7, protected=2))
    heads.assert_equal(stream, heads.Run(tiny.build(), IDS[:80], evict))


@pytest.mark.slow
def test_500_replays_of_duo_attention_equal_naive(captured):
    model = captured()
    stream = stepped(model, ex.DuoAttention([(1, 0)], 2, 6), len(IDS))
    heads.assert_equal(stream, heads.Run(tiny.build(), IDS, heads.duo([(1, 0)], 2, 6)))
    assert model.counts == {"captures": 9, "replays": STEPS + 10 - 36}


@pytest.mark.parametrize(
    ("family", "policy"),
    [
        *((family, ex.Sink(2, 9)) for family in ("gemma2", "gpt_neox", "opt", "qwen3", "bloom")),
        ("gemma3", ex.H2O(5, 6)),
        ("gemma3", ex.SnapKV(12, 4, 3, "avg")),
        ("llama", ex.AdaKV(12, 4, 3, "avg")),
        ("llama", ex.Quantized(ex.Sink(2, 9))),
        ("llama", ex.Pyramid(ex.H2O(5, 3), 2)),
        ("llama", ex.Pinned(ex.H2O(3, 3), [1, 20, 36])),
        ("llama", ex.Pinned(ex.Sink(2, 9), range(5))),
        ("llama", ex.KeyDiff(9, 2, "step")),
        ("llama", ex.RKV(9, 12, 3)),
        ("llama", ex.RKV(30, 15, 3)),  # captured before the first cut
        ("llama", own.Loud(3, 2, 9)),  # its code runs only in the cuts, which are not replayed
        ("llama", own.Loud(12, 4, "prompt")),  # its code has finished before the first step
    ],
    ids=lambda each: getattr(each, "label", each),
)
def test_replays_equal_reading_in_chunks(captured, family, policy):
    model = captured(family)
    assert_same(stepped(model, policy), tiny.run(model, policy, IDS[:PROMPT], IDS[PROMPT:80]))
    assert model.counts["replays"] > 30


@pytest.mark.parametrize(
    "decoder", [ex.Greedy(), ex.Sample(0.8, 20, 0.9, seed=1), ex.Contrastive()]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_writing_feeding_and_looking_back_take_turns(captured, decoder, dtype):
    model = captured(dtype=dtype)
    streams = [
        tiny.run(each, ex.H2O(5, 6), IDS[:PROMPT], memory_mb=0)
        for each in (model, ex.wrap(model.hf_model, compile=False))
    ]
    for stream in streams:
        for _ in range(2):
            tiny.written(stream, 15, decoder)
            stream.at(len(stream) - 3)
            tiny.written(stream, 5, decoder)
            stream.feed(IDS[:3])
    assert_array_equal(streams[0].trace.token_ids, streams[1].trace.token_ids)
    assert_array_equal(streams[0].at(45).attention, streams[1].at(45).attention)
    assert model.counts["replays"] > 30


def counting_scorer():
    calls = count()
    return own.scorer(lambda view: view.origins * (1 if next(calls) < 100 else -1), capacity=9)


def random_scorer():
    draws = random.Random(0)
    return own.scorer(lambda view: (view.origins * draws.random()).sin(), capacity=9)


def counting_window():
    calls = count()

    class Shrinking(ex.Policy):
        def sees(self, index, origins):
            return origins >= index - (9 if next(calls) < 20 else 5)

    return Shrinking()


@pytest.mark.parametrize("policy", [counting_scorer, random_scorer, counting_window])
def test_a_users_code_runs_at_every_step(captured, policy):
    model = captured()
    plain = stepped(ex.wrap(model.hf_model, compile=False), policy())
    assert_array_equal(stepped(model, policy()).nll, plain.nll)
    assert model.counts["captures"] == 0


def test_a_users_module_runs_at_every_step(captured):
    class Counted(torch.nn.SiLU):
        def forward(self, values):
            calls.append(1)
            return super().forward(values)

    model, calls = captured(), []
    model.hf_model.model.layers[0].mlp.act_fn = Counted()
    stream = stepped(model, ex.Sink(2, 9), 50)
    calls.clear()
    tiny.written(stream, 20)
    assert len(calls) == 20


def test_a_replay_that_differs_is_given_up(captured, monkeypatch):
    calls, model = count(), captured()
    monkeypatch.setattr(ex.TOVA, "scan_decay", None)
    monkeypatch.setattr(ex.TOVA, "score", lambda _, view: view.origins + next(calls))
    with pytest.warns(UserWarning, match="its first replay differs from the plain step"):
        stream = stepped(model, ex.TOVA(9))
    assert model.counts == {"captures": 1, "replays": 1}
    assert_same(stream, stepped(tiny.model(), ex.Sink(0, 9, "original")))


@pytest.mark.parametrize(
    "extra",
    [
        lambda view: view.index % 7 == 0 and 1,
        lambda view: view.attention[view.attention > 0.1].sum(),
        lambda view: view.keys[..., :2] @ view.keys.new_tensor([1, 2]),
        lambda view: float(view.previous.cpu().numpy().sum() > 0),
    ],
)
def test_a_step_that_needs_the_host_is_not_captured(captured, monkeypatch, extra):
    model = captured()
    monkeypatch.setattr(ex.TOVA, "scan_decay", None)
    monkeypatch.setattr(ex.TOVA, "score", lambda _, view: view.previous + extra(view))
    with pytest.warns(UserWarning, match="no CUDA graph, so the plain one runs") as caught:
        stream = stepped(model, ex.TOVA(9))
    assert (len(caught), model.counts["replays"]) == (1, 0)
    assert_array_equal(stream.nll, stepped(ex.wrap(model.hf_model, compile=False), ex.TOVA(9)).nll)


def test_a_replay_that_fails_is_given_up(captured):
    model = captured()
    stream = stepped(model, ex.Sink(2, 9), 50)
    del model.counts["replays"]  # which makes the next one raise
    with pytest.warns(UserWarning, match="no CUDA graph, so the plain one runs: 'replays'"):
        for token in IDS[50:80]:
            stream.feed([token])
    assert_same(stream, stepped(tiny.model(), ex.Sink(2, 9)))


def test_a_model_that_needs_the_host_takes_the_plain_step(captured):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = captured(rope_parameters=rope)
    with pytest.warns(UserWarning, match="no CUDA graph.*needs the host") as caught:
        for policy in (ex.Sink(2, 9), ex.H2O(4, 4)):
            assert_same(stepped(model, policy, 50), stepped(tiny.model(), policy, 50))
    assert len(caught) == 1


@pytest.mark.parametrize("policy", [ex.Sink(2, 9), ex.H2O(4, 4)], ids=lambda each: each.label)
@pytest.mark.parametrize("fault", [None, "logits", "keys"])
def test_a_replay_may_differ_by_rounding_but_not_in_its_keys(policy, fault):
    engine = stepped(tiny.model(), policy, 40).engine
    with torch.inference_mode():
        replayed, plain = (engine.step(5).outcome for _ in range(2))
        replayed.output.logits.mul_(1.01 if fault == "logits" else 1 + 1e-5)
        if fault == "keys":
            origins = replayed.edits[0].origins[0]
            newest, freed = origins.argmax(), origins.argmin()
            origins[freed], origins[newest] = plain.plan.columns[0].origins[0, freed], -1
        assert agree(replayed, plain) == (fault is None)


def test_eight_bit_layers_are_never_captured(bare_folder, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setitem(graphs.CAPTURES, "cpu", lambda _: pytest.fail("captured"))
    with pytest.warns(UserWarning, match="8-bit layers read values on the host"):
        model = ex.load(bare_folder, "cpu", "bfloat16", compile=True, load_in_8bit=True)
    assert len(stepped(model, ex.Sink(2, 9), 40)) == 40


def test_graphs_are_bounded_and_go_with_their_streams(captured):
    model = captured()
    streams = [stepped(model, ex.Sink(2, 9), 31) for _ in range(graphs.MOST_GRAPHS + 3)]
    for token in IDS[31:70]:
        for stream in streams:
            stream.feed([token])
    assert model.counts["captures"] == len(model.runner.graphs) == graphs.MOST_GRAPHS
    assert_same(streams[0], streams[-1])

    tiny.written(streams[-1], 270)  # the others are idle now, so one gives way
    assert (model.counts["captures"] - 1, len(model.runner.graphs)) == (graphs.MOST_GRAPHS,) * 2
    keys = weakref.ref(streams[-1].engine.cache.stores[0].vectors.keys)
    del streams, stream
    gc.collect()
    assert (len(model.runner.graphs), keys()) == (0, None)


def test_weights_that_have_moved_are_captured_again(captured):
    model = captured()
    stream, weight = stepped(model, ex.Sink(2, 9), 50), model.hf_model.lm_head.weight
    old, weight.data = weight.data, weight.data.clone()
    old.zero_()
    for token in IDS[50:80]:
        stream.feed([token])
    assert model.counts["captures"] == 2
    assert_same(stream, stepped(tiny.model(), ex.Sink(2, 9)))


def test_a_replay_that_gives_nan_changes_nothing(captured):
    model = captured()
    stream, embedding = stepped(model, ex.Sink(2, 9), 50), model.hf_model.get_input_embeddings()
    embedding.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="not a number"):
        stream.feed([0])
    stream.feed(IDS[50:80])
    assert_same(stream, stepped(tiny.model(), ex.Sink(2, 9)))


@pytest.mark.parametrize("kind", ["qwen3_5", "falcon_h1", "gemma4", "llama4"])
@pytest.mark.parametrize("policy", [ex.Sink(2, 9), ex.H2O(2, 2)], ids=lambda each: each.label)
def test_replays_of_other_kinds_of_model_equal_their_plain_steps(captured, kind, policy):
    model = captured(kind)
    assert_same(stepped(model, policy, 60), stepped(tiny.model(kind), policy, 60))
    assert model.counts["replays"] >= 10


def test_a_hook_added_later_runs_at_every_step(captured):
    model, calls = captured(), []
    stream = stepped(model, ex.Sink(2, 9), 50)
    model.hf_model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    tiny.written(stream, 20)
    assert len(calls) == 20


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_batch_is_replayed_as_one_graph(captured, family):
    model = captured(family)
    policies = [ex.Sink(2, 9), ex.H2O(4, 4), ex.Sink(2, 9), ex.Adaptive(ex.H2O(4, 4)), ex.H2O(4, 4)]
    policies.append(ex.PerHead(ex.H2O, [[3, 30], [9, 20]]))
    texts = [IDS[at : 60 + 2 * at] for at in range(len(policies))]
    engines = [Engine(model, policy) for policy in policies]
    for engine, ids in zip(engines, texts, strict=True):
        list(engine.read(ids[:-20]))
    for at in range(-20, 0):
        step_together(engines, [ids[at] for ids in texts])
    assert model.counts == {"captures": 1, "replays": 16}
    for engine, policy, ids in zip(engines, policies, texts, strict=True):
        alone = tiny.run(tiny.model(family), policy, ids)
        assert_allclose(engine.logits.cpu(), alone.logits, atol=1e-3)
