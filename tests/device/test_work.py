"""What a step and a prompt ask of the device and of the host, counted on the CPU."""

from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import explorer as ex
from explorer.bench.batches import stepping
from explorer.bench.steps import calls_in, operations, step
from explorer.core.attention import kernels
from explorer.core.model.guards import TENSOR_LOCK
from tests import naive, own, tiny, watch

POLICIES = [
    *(ex.Sink(4, 28), ex.Window(32), ex.H2O(16, 16), ex.TOVA(32), own.Loud(32, 4)),
    *(ex.Dense(), ex.SnapKV(24, 8), ex.DuoAttention([(0, 0), (2, 1)], 4, 28)),
]
each_policy = pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: policy.label)


@cache
def deep(layers, dtype=torch.float32):
    hf_model = tiny.build(num_hidden_layers=layers)
    with torch.no_grad():
        for weight in hf_model.model.layers.parameters():
            weight *= 0.3
    return ex.wrap(hf_model.to(dtype), compile=False)


@each_policy
@pytest.mark.parametrize("layers", [4, 32])
def test_a_step_has_one_copy_in_and_one_out(policy, layers):
    stream = tiny.run(deep(layers), policy, tiny.ids(40), [5])
    greedy, sample = (stream.generate(1, each) for each in (ex.Greedy(), ex.Sample(1, 9, 0.9)))
    for work in (lambda: stream.feed([5]), greedy.__next__, sample.__next__):
        with watch.transfers() as found:
            work()
        assert found == {"in": 1, "out": 1}


@pytest.mark.parametrize("decoder", [ex.Contrastive(), ex.Lookahead(3, 2, 2)])
def test_decoders_that_guess_bring_no_logits_or_states_to_the_host(bare_folder, decoder):
    model, sizes = ex.AutoModelForCausalLM.from_pretrained(bare_folder), []
    with watch.Reads(lambda tensor: sizes.append(tensor.numel())):
        ids = torch.tensor([tiny.ids(9)])
        model.generate(ids, decoder=decoder, min_new_tokens=40, max_new_tokens=40)
    assert 0 < max(sizes) < 32  # the states' width


@each_policy
def test_buffers_keep_their_addresses(policy):
    def addresses():
        cache = stream.engine.cache
        stored = [each for store in cache.stores for each in store.vectors]
        return [each.data_ptr() for each in (*stored, *(x.origins for x in cache.tables))]

    stream = tiny.run(deep(4), policy, tiny.ids(40), [5])
    before = addresses()
    for _ in stream.generate(20):
        assert addresses() == before


def test_a_growing_cache_has_eight_sizes_for_each_doubling():
    stream, sizes = tiny.run(tiny.model(), ex.Dense(), tiny.ids(2047), memory_mb=0), set()
    for _ in range(32):
        stream.feed(tiny.ids(64))
        sizes.add(stream.engine.cache.allocated_bytes)
        assert stream.engine.cache.allocated_bytes <= 1.125 * stream.last.cache_bytes
    assert len(sizes) == 8


@pytest.mark.parametrize("policy", [ex.Sink(4, 196), ex.H2O(100, 100), ex.Dense()])
def test_no_cache_is_converted_to_float32(policy):
    def note(func, args, result):
        inputs = [each for each in args if isinstance(each, torch.Tensor)]
        if getattr(result, "dtype", None) == torch.float32:
            widened.extend(each.shape[-2:] for each in inputs if each.dtype == torch.bfloat16)

    stream, widened = tiny.run(deep(4, torch.bfloat16), policy, tiny.ids(210), [5]), []
    with watch.Operations(note):
        stream.feed([5])
    assert 0 < max(np.prod(shape) for shape in widened) < 200 * 8  # one head's keys


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_keep_their_digits_in_half_precision(dtype):
    torch.manual_seed(0)
    queries, keys = ((torch.randn(2, rows, 64) * 80).to(dtype) for rows in (3, 300))
    expected = queries.double() @ keys.double().mT
    assert expected.abs().max() > 65_504
    assert_allclose(kernels.products(queries.float(), keys), expected, rtol=2e-5, atol=0.05)


def test_apples_gpus_sum_in_pieces(monkeypatch):
    torch.manual_seed(0)
    queries, keys, terms = torch.randn(2, 3, 8), torch.randn(2, 33_000, 8).half(), []
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    with watch.Operations(
        lambda func, args, _: "bmm" in str(func) and terms.append(args[0].shape[2])
    ):
        logits = kernels.products(queries, keys)
        output = kernels.mixed(logits.softmax(-1), keys.float())
    assert max(terms) < 32_767
    assert_allclose(logits, queries @ keys.float().mT, atol=1e-5)
    assert_allclose(output, logits.softmax(-1) @ keys.float(), atol=1e-4)


@pytest.mark.parametrize("policy", [ex.Sink(4, 28), ex.H2O(16, 16)])
def test_a_step_has_few_more_operations_than_stock(policy):
    ours, stock = operations(deep(32), policy)
    assert stock < ours <= 1.4 * stock


def kernels_of(work):
    """The queries that went through fused attention in a layer, and the tokens that got logits."""
    fused, logits = [], []

    def note(func, args, result):
        if "flash_attention" in str(func):
            fused.append(args[0].shape[2])
        elif "mm" in str(func) and result.shape[-1] == tiny.VOCABULARY:
            logits.append(result.shape[-2])

    with watch.Operations(note):
        work()
    return sum(fused) // 2, sum(logits)


def test_weights_and_logits_are_worked_out_only_where_needed(bare_folder):
    model, ids = ex.AutoModelForCausalLM.from_pretrained(bare_folder), torch.tensor([tiny.ids(200)])
    snapkv = {"policy": ex.SnapKV(40, 8), "max_new_tokens": 1}
    assert kernels_of(lambda: model.generate(ids, **snapkv)) == (200, 2)
    assert kernels_of(lambda: model(ids, logits_to_keep=5)) == (200, 6)
    core, ids = tiny.model(), tiny.ids(200)
    # A trace has the sink mass too, which takes the kernel a second time.
    assert kernels_of(lambda: tiny.run(core, ex.Window(11), ids, memory_mb=0)) == (400, 200)
    assert kernels_of(lambda: tiny.run(core, ex.Sink(2, 9), ids)) == (0, 200)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt_neox", "gpt2", "gptj", "gpt_oss"])
@pytest.mark.parametrize(
    "policy",
    [
        ex.Sink(3, 9),
        ex.Dense(),
        ex.AdaKV(12, 4, 3, "avg"),
        ex.Quantized(ex.DuoAttention([(0, 0)], 2, 9)),
    ],
    ids=lambda policy: policy.label,
)
def test_fused_attention_gives_the_same_figures(family, policy):
    pieces = tiny.ids(2), tiny.ids(30, 1), tiny.ids(20, 2)
    fused, plain = (
        tiny.run(tiny.model(family), policy, *pieces[policy.rules.cuts_prompt :], memory_mb=size)
        for size in (0, 512)
    )
    tolerance = 0.02 if policy.rules.format else 2e-4  # a channel may round the other way
    assert_allclose(fused.nll, plain.nll, atol=tolerance)
    assert_allclose(fused.trace.sink_mass, plain.trace.sink_mass, atol=tolerance)
    for index in (5, -1):
        assert_allclose(fused.at(index).attention, plain.trace[index].attention, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_prompt_records_only_the_steps_that_will_be_kept(dtype):
    model, ids, policy = deep(2, dtype), tiny.ids(250), ex.SnapKV(40, 8)
    quick, slow = (ex.Stream(model, policy, memory_mb=0.2) for _ in range(2))
    assert 200 < kernels_of(lambda: quick.feed(ids))[0] / 2 < 242
    list(slow.chunks(ids))
    assert [s.has_attention for s in quick.trace] == [s.has_attention for s in slow.trace]
    assert_allclose(quick.at(100).attention, slow.at(100).attention, atol=0.01)
    if dtype == torch.float32:
        assert_allclose(
            quick.nll, naive.losses(naive.stock(model.hf_model, ids).logits[0], ids), atol=2e-4
        )


@pytest.mark.parametrize("memory_mb", [0, 512])
def test_chunks_shrink_with_the_free_memory(monkeypatch, memory_mb):
    def read(free):
        monkeypatch.setattr("explorer.core.cache.memory.free_memory", lambda _: free)
        stream = ex.Stream(tiny.model(), ex.Dense(), memory_mb=memory_mb)
        return max(len(tried.tokens) for tried in stream.chunks(tiny.ids(200))), stream.nll

    (long, expected), (short, nll) = read(1e9), read(1e6)
    assert long >= 128 > short > 1
    assert_allclose(nll, expected, atol=2e-4)


def test_hidden_states_are_kept_only_for_contrastive_search():
    late, early = (ex.Stream(tiny.model(), ex.SnapKV(12, 4, 3, "avg")) for _ in range(2))
    early.engine.keep_hidden_states()
    for stream in (late, early):
        stream.feed(tiny.ids(40))
        tiny.written(stream, 9)
    assert late.engine.hidden is None
    assert tiny.written(late, 20, ex.Contrastive()) == tiny.written(early, 20, ex.Contrastive())
    assert_allclose(*(each.engine.cached_hidden_states() for each in (late, early)), atol=1e-4)


def test_all_work_on_tensors_waits_for_its_turn(bare_folder):
    def note(func, *_):
        turns.append((TENSOR_LOCK._is_owned(), func))

    drop_in, turns = ex.AutoModelForCausalLM.from_pretrained(bare_folder), []
    hf_model, ids = tiny.build(), torch.tensor([tiny.ids(20)])
    with watch.Operations(note), watch.Reads(note):
        model = ex.wrap(hf_model, compile=False)
        for policy in (ex.SnapKV(12, 4), ex.DuoAttention(0.5, 2, 9), ex.H2O(4, 4), ex.Recompute(9)):
            stream = tiny.run(model, policy, tiny.ids(20), memory_mb=0)
            for decoder in (ex.Greedy(), ex.Sample(), ex.Contrastive()):
                tiny.written(stream, 3, decoder)
            assert stream.at(22).has_attention
            assert len(stream.logits) == tiny.VOCABULARY
        drop_in.generate(ids, do_sample=True, max_new_tokens=3, past_key_values=None)
        drop_in(ids)
    assert len(turns) > 1000
    assert [func for owned, func in turns if not owned] == []


@pytest.mark.parametrize("policy", [ex.Sink(4, 28), ex.H2O(16, 16)], ids=lambda each: each.label)
def test_streams_of_one_shape_share_each_layers_kernels(policy):
    def by_layer(streams):
        shallow, deeper = (stepping(deep(layers), policy, streams) for layers in (2, 4))
        return calls_in(deeper, with_views=False) - calls_in(shallow, with_views=False)

    assert by_layer(16) == by_layer(2) <= 1.3 * by_layer(1)


@pytest.mark.parametrize("sharing", [ex.Pyramid, ex.Adaptive])
def test_heads_of_unequal_size_take_few_more_operations(sharing):
    even = ex.H2O(48, 16)
    assert calls_in(step(deep(4), sharing(even))) <= 1.3 * calls_in(step(deep(4), even))
