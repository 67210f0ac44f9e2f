"""Hybrids, layers of different shapes, shared keys, latent attention, and queries that grow."""

import io

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal

import explorer as ex
from explorer.record import archive
from tests import naive, tiny, whole

IDS, PROMPT = tiny.ids(36), 24
PIECES = [IDS[:PROMPT], IDS[PROMPT:25], IDS[25:26], IDS[26:27], IDS[27:28], IDS[28:29], IDS[29:]]
HYBRIDS = ["qwen3_5", "lfm2", "falcon_h1"]


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_dense_equals_stock(kind):
    model = tiny.model(kind)
    expected = naive.losses(naive.stock(model.hf_model, IDS).logits[0], IDS)
    assert_allclose(tiny.run(model, ex.Dense(), IDS[:1], IDS[1:]).nll, expected, atol=5e-4)
    fused = tiny.run(model, ex.Dense(), *PIECES, memory_mb=0)
    assert_allclose(fused.nll, expected, atol=5e-4)


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("name", ["sink", "h2o", "snapkv", "duo"])
def test_after_eviction_it_equals_naive(kind, name):
    model = tiny.model(kind)
    full = [(model.anatomy.layers[1].number, 0)]
    policy, evict = {
        "sink": (ex.Sink(2, 7, "original"), whole.sink(2, 7)),
        "h2o": (ex.H2O(4, 4), whole.h2o(4, 4)),
        "snapkv": (ex.SnapKV(8, 4, 1), whole.snapkv(PROMPT, 8, 4)),
        "duo": (ex.DuoAttention(full, 2, 7), whole.sink(2, 7, full)),
    }[name]
    whole.assert_equal(tiny.run(model, policy, *PIECES), whole.Run(model.hf_model, IDS, evict))


@pytest.mark.parametrize("kind", ["qwen3_5", "falcon_h1", "gemma4", "mimo", "deepseek", "nanochat"])
def test_shifted_positions_equal_naive(kind):
    wide = {"sliding_window": 64} if kind in ("gemma4", "mimo") else {}
    hf_model, ids = tiny.build(kind, **wide), IDS[:16]
    stream = tiny.run(ex.wrap(hf_model), ex.Sink(2, 7), ids[:14], ids[14:15], ids[15:])
    whole.assert_equal(stream, whole.Run(hf_model, ids, whole.sink(2, 7), shift=(2, 7)))


@pytest.mark.parametrize("policy", [ex.Sink(2, 9), ex.Sink(2, 17), ex.Recompute(19)], ids=str)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [("ministral3", {}), ("llama4", {"no_rope_layers": [0]}), ("llama4", {"no_rope_layers": [1]})],
)
def test_one_layer_sees_a_shifted_cache_as_stock_sees_those_tokens(kind, changes, policy):
    hf_model = tiny.build(kind, num_hidden_layers=1, **changes)
    stream, sinks = ex.Stream(ex.wrap(hf_model), policy), policy.rules.sinks
    for piece in PIECES:
        stream.feed(piece)
        kept = IDS[:sinks] + IDS[len(stream) - policy.window - 1 : len(stream)]
        assert_allclose(stream.logits, naive.stock(hf_model, kept).logits[0, -1], atol=5e-4)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4", "mimo", "llama4"])
@pytest.mark.parametrize(
    "policy",
    [
        ex.Adaptive(ex.H2O(4, 4)),
        ex.Pyramid(ex.TOVA(8), 2),
        ex.Quantized(ex.TOVA(8), 8),
    ],
    ids=lambda policy: policy.label,
)
def test_how_the_text_is_cut_and_replayed_changes_nothing(kind, policy):
    model, ids = tiny.model(kind), np.random.default_rng(0).permutation(90)[:32].tolist()
    at_once = tiny.run(model, policy, ids)
    singly = tiny.run(model, policy, *([token] for token in ids), memory_mb=0)
    assert_allclose(singly.nll, at_once.nll, atol=2e-2 if policy.rules.format else 5e-4)
    assert [x.cache_bytes for x in singly.trace] == [x.cache_bytes for x in at_once.trace]
    assert_array_equal(singly.at(29).origins, at_once.trace[29].origins)


@pytest.mark.parametrize("kind", [*HYBRIDS, "gemma4", "mimo"])
def test_bytes_are_what_stock_holds(kind):
    model = tiny.model(kind)
    cache = transformers.DynamicCache(config=model.hf_model.config)
    with torch.no_grad():
        model.hf_model(torch.tensor([IDS]), past_key_values=cache, use_cache=True)

    def size(*names):
        fields = [getattr(layer, name, None) for layer in cache.layers for name in names]
        parts = [x for each in fields for x in (each.values() if type(each) is dict else [each])]
        return sum(part.numel() * 4 for part in parts if part is not None)

    trace = tiny.run(model, ex.Dense(), IDS).trace
    assert trace[-1].cache_bytes == size("keys", "values")
    assert trace.info.state_bytes == size("conv_states", "recurrent_states")
    assert ("remembers evicted tokens" in " ".join(trace.info.notes)) == (kind in HYBRIDS)


def test_latents_are_reported_beside_the_expanded_keys():
    stream = tiny.run(tiny.model("deepseek"), ex.Dense(), IDS[:1])
    assert (stream.last.cache_bytes, stream.trace.info.latent_bytes) == (2 * 4 * 20 * 4, 2 * 12 * 4)
    assert "latents alone" in stream.trace.info.notes[0]


@pytest.mark.parametrize("kind", ["qwen3_5", "jamba", "gemma4", "llama4"])
def test_decoders(kind):
    model = tiny.model(kind)
    stream = tiny.run(model, ex.Dense(), IDS[:10], memory_mb=0)
    expected = naive.contrastive(model.hf_model, IDS[:10], 6, 3, 0.6)
    assert tiny.written(stream, 6, ex.Contrastive(3, 0.6)) == expected
    read = tiny.run(model, ex.Dense(), IDS[:10] + expected)
    assert_allclose(stream.at(13).attention, read.trace[13].attention, atol=5e-4)
    ahead, greedy = (tiny.run(model, ex.Sink(2, 15), IDS[:10]) for _ in range(2))
    if model.anatomy.state_bytes:
        with pytest.raises(ValueError, match="tree of guesses, but recurrent layers"):
            ahead.generate(5, ex.Lookahead())
    else:
        assert tiny.written(ahead, 20, ex.Lookahead()) == tiny.written(greedy, 20)


@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.parametrize("piece", [IDS[10:11], IDS[10:20]], ids=["step", "chunk"])
def test_an_interrupted_pass_leaves_the_state_as_it_was(kind, piece):
    def stop():
        if next(layers):
            raise KeyboardInterrupt

    stream, layers = tiny.run(tiny.model(kind), ex.Sink(2, 7), IDS[:10]), iter(range(2))
    stream.engine.checkpoint = stop
    with pytest.raises(KeyboardInterrupt):
        stream.feed(piece)
    stream.engine.checkpoint = None
    stream.feed(IDS[10:])
    assert_array_equal(
        stream.nll, tiny.run(tiny.model(kind), ex.Sink(2, 7), IDS[:10], IDS[10:]).nll
    )


def test_recompute_starts_the_state_afresh_too():
    model = tiny.model("lfm2")
    expected = naive.recompute(model.hf_model, IDS[:12], 5).nll(IDS[:12])
    assert_allclose(tiny.run(model, ex.Recompute(5), IDS[:12]).nll, expected, atol=5e-4)


def test_layers_go_by_their_numbers_in_the_model():
    model, numbers = tiny.model("lfm2"), set()

    class Noting(ex.Scorer):
        def score(self, view):
            numbers.add(view.layer)
            return view.origins

    trace = tiny.run(model, Noting(4), *PIECES).trace
    assert numbers == {1, 3} == set(ex.eviction_cost(model, IDS, ex.Sink(2, 7)).heads()["layer"])
    assert sorted(ex.retrieval_heads(model).top(1)) == [(1, 0), (1, 1), (3, 0), (3, 1)]
    with pytest.raises(ValueError, match=r"layer 2 has no attention; \[1, 3\] have"):
        trace.attention_map(2, 0)
    with pytest.raises(ValueError, match=r"lists \(0, 0\).*\{1: 2, 3: 2\}"):
        ex.Stream(model, ex.DuoAttention([(0, 0)]))
    assert sorted(ex.retrieval_heads(tiny.model("gemma4")).top(1)) == [(0, 0), (0, 1), (1, 0)]


@pytest.mark.parametrize("kind", ["jamba", "gemma4", "mimo", "llama4"])
def test_studies_saved_runs_and_the_drop_in(kind, tmp_path):
    model, policies = tiny.model(kind), [ex.Sink(2, 7), ex.AdaKV(8, 4, 3)]
    streams = [tiny.run(model, policy, IDS[:18], IDS[18:]) for policy in policies]
    for stream, policy in zip(streams, policies, strict=True):
        cost = ex.eviction_cost(model, IDS, policy)
        assert_allclose(cost.to_frame()["loss"][1:], stream.nll, atol=5e-4)
        archive.write(stream.trace.records.contents(), file := io.BytesIO())
        assert ex.open_trace(file) == stream.trace
    model.hf_model.save_pretrained(tmp_path)
    drop_in = ex.AutoModelForCausalLM.from_pretrained(tmp_path, policy=policies[0])
    written = drop_in.generate(torch.tensor([IDS]), max_new_tokens=5, eos_token_id=None)
    assert written[0, -5:].tolist() == tiny.written(streams[0], 5)
    states = ex.AutoModel.from_pretrained(tmp_path, policy=ex.Dense())(torch.tensor([IDS]))[0]
    expected = naive.stock(model.hf_model, IDS, output_hidden_states=True).hidden_states[-1]
    assert_allclose(states, expected, atol=5e-4)


def test_an_indexer_is_never_left_to_choose():
    model = tiny.model("qwen4")
    assert len(tiny.run(model, ex.Sink(2, 45), tiny.ids(60))) == 60
    with pytest.raises(ValueError, match="49 keys, but beyond 48 the model's own indexer"):
        tiny.run(model, ex.Dense(), tiny.ids(48), [5])
    with pytest.raises(ValueError, match="indexer"):
        tiny.run(model, ex.H2O(24, 24), tiny.ids(60))


def test_a_window_that_the_config_names_but_the_mask_lacks_is_not_applied():
    hf_model = tiny.build(sliding_window=9)  # as in Moshi
    expected = naive.losses(naive.stock(hf_model, IDS).logits[0], IDS)
    assert_allclose(tiny.run(ex.wrap(hf_model), ex.Dense(), IDS).nll, expected, atol=5e-4)


@pytest.mark.parametrize(
    "setting",
    [
        {"sliding_window": 64},
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        },
    ],
)
def test_the_self_check_crosses_each_length_in_the_config(setting):
    def distort(_, args, kwargs):
        odd = (kwargs["position_ids"] - 70).abs() < 2
        return args, {**kwargs, "hidden_states": kwargs["hidden_states"] * (1 + odd[..., None])}

    hf_model = tiny.build("mistral", **{"sliding_window": None} | setting)
    hf_model.model.layers[0].self_attn.register_forward_pre_hook(distort, with_kwargs=True)
    with pytest.raises(ValueError, match="shifting all positions by 60,"):
        ex.wrap(hf_model)


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_VISION |= {"num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("whole_type", "kind", "vision"),
    [
        ("gemma3", "gemma3", {**_VISION, "image_size": 28, "patch_size": 14}),
        ("gemma4", "gemma4", {**_VISION, "num_key_value_heads": 2, "head_dim": 8}),
        ("qwen3_5", "qwen3_5", {"hidden_size": 16, "intermediate_size": 16, "depth": 1}),
        ("mistral3", "ministral3", {**_VISION, "model_type": "pixtral", "head_dim": 8}),
    ],
)
def test_a_multimodal_checkpoint_runs_its_text_model(whole_type, kind, vision, tmp_path):
    text = tiny.build(kind).config.to_dict()
    config = transformers.AutoConfig.for_model(whole_type, text_config=text, vision_config=vision)
    hf_model = tiny.sharpened(transformers.AutoModelForImageTextToText.from_config(config))
    hf_model.save_pretrained(tmp_path)
    logits = naive.stock(hf_model, IDS).logits
    stream = tiny.run(ex.load(tmp_path, "cpu"), ex.Dense(), *PIECES)
    assert_allclose(stream.nll, naive.losses(logits[0], IDS), atol=5e-4)
    drop_in = ex.AutoModelForCausalLM.from_pretrained(tmp_path, policy=ex.Dense())
    assert_allclose(drop_in(torch.tensor([IDS])).logits, logits, atol=5e-4)


def test_snapkvs_lists_count_a_hybrids_attention_layers():
    def kept(window):
        return tiny.run(
            tiny.model("lfm2"), ex.SnapKV(12, window), tiny.ids(40)
        ).trace.selection.kept

    assert (kept([4, 8]) == [kept(4)[0], kept(8)[1]]).all()
