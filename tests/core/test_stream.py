import copy
import gc
import signal
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from transformers import AutoTokenizer

import explorer as ex
from explorer.core.attention.single import Single
from explorer.core.attention.weights import Weights
from explorer.core.cache import cache as caching
from explorer.core.cache.cache import Cache
from explorer.core.cache.store import Store
from explorer.core.model.rotary import Rotary
from explorer.text.vocabulary import Detokenizer, Vocabulary
from tests import naive, tiny

AWKWARD = "今天天气很好 🙂  <script>alert(1)</script>\n\n\t$a_b$ =1+1 naïve e\u0301 \ufffd "


@pytest.mark.slow
def test_importing_the_package_loads_and_changes_nothing():
    code = """
import sys, explorer as ex
ex.Sink(), ex.Lookahead(), ex.open_trace
assert not {"torch", "ipywidgets", "plotly"} & set(sys.modules)
ex.Stream, ex.load
assert not {"ipywidgets", "plotly"} & set(sys.modules)
from transformers import AttentionInterface
assert "sink_explorer" not in AttentionInterface()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_norms_logits_and_likeliest_tokens_equal_stock():
    model, ids = tiny.model(), tiny.ids(12)
    step = tiny.run(model, ex.Dense(), ids).last
    with torch.no_grad():
        output = model.hf_model(torch.tensor([ids]), use_cache=True, output_hidden_states=True)
        layer, cached = model.hf_model.model.layers[0], output.past_key_values.layers
        normed = layer.input_layernorm(output.hidden_states[0])[0, -1]
        query, key = layer.self_attn.q_proj(normed), layer.self_attn.k_proj(normed)
    for norms, part in ((step.key_norms, "keys"), (step.value_norms, "values")):
        expected = torch.cat([getattr(each, part) for each in cached]).norm(dim=-1)
        assert_allclose(norms, expected.repeat_interleave(2, 1), rtol=1e-4)
    assert step.attention_logits[0, 0, -1] == pytest.approx(
        float(query[:8] @ key[:8]) / 8**0.5, abs=1e-4
    )
    chances, tokens = output.logits[0, -1].softmax(-1).topk(5)
    assert [label for label, _ in step.likeliest] == [f"#{token}" for token in tokens.tolist()]
    assert_allclose([chance for _, chance in step.likeliest], chances, atol=1e-5)


def test_old_attention_makes_way_but_the_figures_stay():
    model, ids = tiny.model(), tiny.ids(900)
    stream, full = (
        tiny.run(model, ex.Sink(4, 60), ids, memory_mb=0.5),
        tiny.run(model, ex.Sink(4, 60), ids),
    )
    kept = [step for step in stream.trace if step.has_attention]
    assert [step.index for step in kept] == list(range(900 - len(kept), 900))
    assert 0.25e6 < sum(step.attention.nbytes for step in kept) <= 0.5e6
    assert_allclose(stream.trace.sink_mass, full.trace.sink_mass, atol=1e-6)
    with pytest.raises(ValueError, match=r"step 3 is older.*stream.at.3.*memory_mb"):
        _ = stream.trace[3].attention


@pytest.mark.slow
def test_memory_grows_only_by_the_per_token_numbers():
    model, used = tiny.model(), []
    tracemalloc.start()
    stream = ex.Stream(model, ex.Sink(4, 28), memory_mb=0.1)
    for _ in range(2):
        stream.feed(tiny.ids(2000))
        tiny.written(stream, 100, ex.Contrastive())
        gc.collect()
        used.append(tracemalloc.get_traced_memory()[0] - stream.trace.records._rows.nbytes)
    tracemalloc.stop()
    assert used[1] - used[0] < 2100 * 40  # a token's id, and a pointer to its text


def test_rotation_stays_exact_after_a_billion_tokens():
    rotary = Rotary(4, (0.9, 0.01))
    vectors = torch.randn(1, 2, 4, generator=torch.Generator().manual_seed(0))
    near, far = (
        rotary.rotation(torch.tensor([3, 10]) + start).apply(vectors)[0] for start in (0, 10**9)
    )
    assert float(far[0] @ far[1]) == pytest.approx(float(near[0] @ near[1]), abs=1e-5)


def test_the_steps_texts_join_to_the_input_and_parts_show_their_bytes():
    model = tiny.speaker()
    stream = tiny.run(model, ex.Sink(2, 8), AWKWARD, "more")
    assert "".join(step.text for step in stream.trace) == AWKWARD + "more"
    from_ids = tiny.run(model, ex.Dense(), model.tokenizer("今天天气很好 🙂")["input_ids"])
    assert from_ids.trace.text == "今天天气很好 🙂"
    assert not any("\ufffd" in step.label for step in from_ids.trace)
    assert from_ids.trace[0].text == ""
    assert from_ids.trace[0].label.startswith("‹E4")


@pytest.fixture(scope="module", params=[tiny.SMOL, tiny.PYTHIA, "distilbert/distilgpt2"])
def vocabulary(request):
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    return Vocabulary(tokenizer, len(tokenizer))


@given(text=st.text(min_size=1, max_size=30))
def test_any_text_survives_tokenizing(vocabulary, text):
    ids, parts = vocabulary.encode(text + AWKWARD, starts_stream=True)
    assert "".join(parts) == text + AWKWARD
    assert "".join(Detokenizer(vocabulary).texts(ids)) == vocabulary.decode(ids)


def test_empty_input_and_one_token():
    stream = tiny.run(tiny.speaker(), ex.SnapKV(), "", [])
    with pytest.raises(ValueError, match="the stream is empty"):
        stream.generate(1)
    stream.feed(" ")
    assert (len(stream), stream.nll.shape, stream.last.attention.shape) == (1, (0,), (2, 4, 1))


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ([5, 96], "token id 96, outside the vocabulary .0 to 95"),
        ([-1], "token id -1"),
        ([1.5], "flat list of token ids"),
        ([[1, 2], [3, 4]], "flat list of token ids, or a batch of one"),
        ({"ids": [1]}, "flat list of token ids"),
        ({"input_ids": [5], "pixel_values": [0.5]}, "pixel_values, which would not be used"),
        (b"bytes", "a string or a flat list"),
        (None, "a string or a flat list"),
        ("words", "needs a tokenizer"),
    ],
)
def test_bad_input_leaves_the_stream_unchanged(bad, words):
    stream = tiny.run(tiny.model(), ex.Sink(1, 3), tiny.ids(6))
    with pytest.raises(ValueError, match=words):
        stream.feed(bad)
    assert len(stream) == len(stream.engine) == 6


def test_a_request_that_cannot_fit_is_refused_with_the_estimate(monkeypatch):
    monkeypatch.setattr("explorer.core.cache.memory.free_memory", lambda _: 20e6)
    for policy in (ex.Dense(), ex.SnapKV()):
        stream = ex.Stream(tiny.model(), policy)
        with pytest.raises(
            ValueError, match=r"100,000 tokens and need about 35\.2 MB.*20\.0 MB is free"
        ):
            stream.feed(tiny.ids(100_000))
        assert len(stream) == 0


@pytest.mark.parametrize("name", [tiny.SMOL, "gpt2"])
@pytest.mark.parametrize("special", [False, True])
def test_a_long_text_is_tokenized_in_pieces_as_it_would_be_whole(monkeypatch, name, special):
    tokenizer = AutoTokenizer.from_pretrained(name, add_bos_token=special, add_eos_token=special)
    text = ex.sample_text() + "今天 🙂" * 700 + "a" * 5001 + " " * 3000 + ex.sample_text("code")
    vocabulary, lengths = Vocabulary(tokenizer, len(tokenizer)), []
    expected = vocabulary.encode(text, True)
    monkeypatch.setattr("explorer.text.vocabulary._PIECE", 1500)
    monkeypatch.setattr("explorer.text.vocabulary._OVERLAP", 801)
    vocabulary.tokenizer = lambda text, **how: lengths.append(len(text)) or tokenizer(text, **how)
    assert vocabulary.encode(text, True) == expected
    assert (expected[0], "".join(expected[1])) == (tokenizer(text)["input_ids"], text)
    assert len(lengths) > 8


def test_huge_arguments_are_refused_by_name():
    with pytest.raises(ValueError, match="window must be a whole number from 1 to"):
        ex.Sink(4, 10**30)
    with pytest.raises(ValueError, match="text has more than 50,000,000 token ids"):
        ex.Stream(tiny.model()).feed(range(10**9))
    assert len(tiny.run(tiny.model(), ex.Sink(4, 2**53), tiny.ids(9), [5])) == 10


@pytest.mark.parametrize("fork", [ex.Stream.fork, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("policy", [ex.Sink(2, 9), ex.H2O(4, 5), ex.RKV(6, 7, 3)])
def test_a_fork_and_its_parent_go_their_own_ways(fork, policy):
    model, start = tiny.model(), tiny.ids(25)
    parent = tiny.run(model, policy, start, memory_mb=0)
    child, endings = fork(parent), (tiny.ids(12, 1), tiny.ids(12, 2))
    assert child.model is parent.model
    for tokens in zip(*endings, strict=True):
        for stream, token in zip((parent, child), tokens, strict=True):
            stream.feed([token])
    tiny.written(child, 2)
    assert (parent.trace.info.decoders, len(parent)) == ([], 37)
    for stream, ending in zip((parent, child), endings, strict=True):
        fresh = tiny.run(model, policy, start, ending)
        assert_allclose(stream.nll[:36], fresh.nll, atol=2e-4)
        assert_allclose(stream.at(30).attention, fresh.trace[30].attention, atol=1e-4)
    with pytest.raises(AttributeError, match="policy cannot be changed"):
        parent.policy = ex.Window(32)


def out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    "policy", [ex.Sink(2, 9), ex.H2O(4, 5), ex.Dense(), ex.DuoAttention(0.5, 2, 9)]
)
@pytest.mark.parametrize(
    ("work", "owner", "name", "call", "fault", "error"),
    [
        ("feed", Weights, "attend", 4, out_of_memory, MemoryError),
        ("feed", Weights, "attend", 4, ctrl_c, KeyboardInterrupt),
        ("feed", caching, "placed", 2, out_of_memory, MemoryError),
        ("feed", Store, "write", 2, ctrl_c, KeyboardInterrupt),  # half way through the writing
        ("generate", Single, "attend", 4, out_of_memory, MemoryError),
        ("generate", Single, "attend", 4, ctrl_c, KeyboardInterrupt),
        ("generate", caching, "placed", 3, out_of_memory, MemoryError),
        ("generate", Cache, "apply", 3, ctrl_c, KeyboardInterrupt),
    ],
)
def test_a_stream_goes_on_correctly_after_a_fault(
    monkeypatch, policy, work, owner, name, call, fault, error
):
    model, calls, original = tiny.model(), [], getattr(owner, name)
    stream = tiny.run(model, policy, tiny.ids(20))

    def faulty(*args):
        calls.append(1)
        if len(calls) == call:
            fault()
        return original(*args)

    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(error, match="smaller window" if error is MemoryError else None):
        stream.feed(tiny.ids(600)) if work == "feed" else tiny.written(stream, 9)
    assert 20 <= len(stream) == len(stream.engine)
    stream.feed(tiny.ids(5))
    assert_allclose(stream.nll, tiny.run(model, policy, stream.trace.token_ids).nll, atol=2e-4)


def test_a_first_chunk_is_read_rightly_after_memory_ran_out_in_it(monkeypatch):
    model, ids = tiny.model(), tiny.ids(6)
    stream = ex.Stream(model, ex.Dense(), memory_mb=0)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(caching, "placed", lambda *_: out_of_memory())
        stream.feed(ids)
    stream.feed(ids)
    assert_allclose(stream.nll, tiny.run(model, ex.Dense(), ids).nll, atol=2e-4)


@pytest.mark.parametrize("chunk", [1, 2, 3])
def test_an_interrupted_prompt_is_shrunk_as_a_whole_one_is(monkeypatch, chunk):
    model, ids, policy, store = tiny.model(), tiny.ids(300), ex.SnapKV(220, 200), Cache.apply
    whole, stream, calls = tiny.run(model, policy, ids), ex.Stream(model, policy), []

    def interrupted(*args):
        calls.append(1)
        if len(calls) == chunk:
            ctrl_c()
        store(*args)

    monkeypatch.setattr(Cache, "apply", interrupted)
    with pytest.raises(KeyboardInterrupt):
        stream.feed(ids)
    if len(stream) < 300:
        with pytest.raises(ValueError, match="feed the rest of it first"):
            tiny.written(stream, 1)
    stream.feed(ids[len(stream) :])
    assert stream.last.cache_tokens == 220
    assert (stream.trace.selection.kept == whole.trace.selection.kept).all()


def test_an_interrupted_prompt_that_fitted_may_grow_past_the_capacity():
    ids, policy = tiny.ids(250), ex.ExpectedAttention(200)
    stream, whole = ex.Stream(tiny.model(), policy), tiny.run(tiny.model(), policy, ids)
    with pytest.raises(ZeroDivisionError):
        stream.feed(ids[:150], progress=lambda _: 1 / 0)
    assert len(stream) < 150
    stream.feed(ids[len(stream) :])
    assert (stream.trace.selection.kept == whole.trace.selection.kept).all()


def test_changing_a_steps_arrays_leaves_the_trace_alone():
    trace = tiny.run(tiny.model(), ex.Dense(), tiny.ids(5)).trace

    def arrays():
        return trace[3].sink_mass, trace[3].attention_logits, trace.sink_mass, trace.nll

    before = [each.copy() for each in arrays()]
    for each in arrays():
        if each.flags.writeable:
            each[:] = 0
    for now, then in zip(arrays(), before, strict=True):
        assert_allclose(now, then)


def test_a_model_is_freed_with_its_streams():
    model = ex.wrap(tiny.build())
    weights = weakref.ref(model.hf_model.lm_head.weight)
    trace = tiny.run(model, ex.Dense(), tiny.ids(4)).trace
    del model
    gc.collect()
    assert weights() is None
    assert trace[3].label.startswith("#")


def test_real_model_equals_stock_and_collapses_without_sinks():
    model = tiny.real()
    ids = model.tokenizer(ex.sample_text())["input_ids"][:320]
    expected = naive.losses(naive.stock(model.hf_model, ids[:64]).logits[0], ids[:64])
    with_sinks, without = (
        tiny.run(model, policy, ids).nll for policy in (ex.Sink(4, 60), ex.Window(64))
    )
    assert_allclose(with_sinks[:63], expected, atol=1e-3)
    assert np.exp(without[65:].mean()) >= 3 * np.exp(with_sinks[65:].mean())


@pytest.mark.slow
def test_real_lookahead_saves_passes_on_a_repetitive_prompt():
    prompt = "The cat sat on the mat. " * 5
    ahead, greedy = (tiny.run(tiny.real(), ex.Sink(4, 44), prompt) for _ in range(2))
    assert tiny.written(ahead, 64, ex.Lookahead()) == tiny.written(greedy, 64)
    assert ahead.trace.step_compression >= 1.5


@pytest.mark.slow
def test_real_memory_grows_by_little_more_than_the_attention_kept():
    code = """
import psutil, explorer as ex
stream = ex.Stream(ex.load("EleutherAI/pythia-70m", "cpu"), ex.Sink(4, 252))
stream.feed(list(range(1024)))
before = psutil.Process().memory_info().rss
stream.feed(list(range(3072)))
print(psutil.Process().memory_info().rss - before)
"""
    kept = 3072 * 6 * 8 * 257 * 4  # tokens, layers, heads, keys, bytes
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 2 * kept
