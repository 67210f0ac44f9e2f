"""Streams that share passes equal their lone runs, and the drop-in's batches equal stock's."""

import copy
import weakref

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import explorer as ex
from explorer.compat.generation import step_together
from explorer.core import batching
from explorer.core.engine import Engine
from explorer.policies import POLICIES
from tests import naive, own, tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
EVERY_POLICY = [
    *(kind.sized(9) for kind in POLICIES.values() if kind is not ex.TriAttention),
    ex.TriAttention(9, 4, tiny.ids(20)),
    *(own.Loud(9), ex.Pyramid(ex.H2O(5, 3), 2), ex.Adaptive(ex.H2O(6, 2))),
    *(ex.Pinned(ex.Sink(1, 6), [4, 9]), ex.Knockout(ex.H2O(4, 4), 0, start=5, stop=12)),
    ex.Shifted(ex.H2O(2, 2)),
]
COMMON = [ex.Sink(2, 9), ex.Sink(2, 9), ex.H2O(4, 4), ex.H2O(4, 4), ex.SnapKV(12, 4), ex.Dense()]


def distinct_ids(count, seed):
    """Equal tokens tie in the first layer, and rounding would part them."""
    return (3 + np.random.default_rng(seed).permutation(tiny.VOCABULARY - 3)[:count]).tolist()


def losses_of(model, policy, prompt, rest):
    """A job that reads a prompt in chunks, and then the rest token by token."""
    engine, logits = Engine(model, policy), []
    for request in engine.chunks(prompt, logits=len(prompt)):
        tried = yield request
        engine.accept(tried)
        logits.append(tried.logits)
    for token in rest:
        engine.accept((yield engine.request_step(token)))
        logits.append(engine.logits[None])
    return naive.losses(torch.cat(logits), prompt + rest)


def assert_as_alone(model, policies, lengths):
    texts = [distinct_ids(sum(pair), seed) for seed, pair in enumerate(lengths)]
    cases = [(x, ids[:n], ids[n:]) for x, ids, (n, _) in zip(policies, texts, lengths, strict=True)]
    found = batching.run(losses_of(model, *case) for case in cases)
    for case, losses in zip(cases, found, strict=True):
        assert_allclose(losses, tiny.run(model, *case).nll, atol=1e-3, err_msg=case[0].label)


def test_every_policy_in_one_batch(monkeypatch):
    passes = []
    tiny.note_tokens(monkeypatch, tiny.speller(), passes.append)
    lengths = [(10 + at % 7, 3 + at % 5) for at in range(len(EVERY_POLICY))]
    assert_as_alone(tiny.speller(), EVERY_POLICY, lengths)
    assert len(passes[-1]) < 20 < 100 < max(map(len, passes))


@pytest.mark.parametrize("family", ["gpt2", "gptj", "bloom", "gpt_oss", "llama4", "lfm2"])
def test_some_families(family):
    assert_as_alone(
        tiny.model(family), COMMON, [(20, 5), (3, 14), (1, 12), (15, 4), (18, 6), (7, 2)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.KINDS])
@settings(max_examples=2)
@given(st.randoms(use_true_random=False))
def test_random_batches_of_every_family(family, random):
    model = tiny.speller(family)
    runs = [x for x in EVERY_POLICY + COMMON if not (x.rules.renumbers and family != "llama")]
    policies = random.sample(runs, 6)
    assert_as_alone(
        model, policies, [(random.randint(2, 20), random.randint(0, 9)) for _ in policies]
    )


@pytest.mark.parametrize("fault", ["score", "checkpoint", "nan"])
def test_one_streams_fault_harms_no_other(fault):
    hf_model = tiny.build()
    hf_model.get_input_embeddings().weight.data[0] = torch.nan
    model = ex.wrap(hf_model, compile=False)

    def faulty():
        breaks = own.scorer(lambda view: view.origins / (14 - view.index) + 1 / (14 - view.index))
        engine = Engine(model, breaks if fault == "score" else ex.Sink(2, 9))
        if fault == "checkpoint":
            engine.checkpoint = lambda: 1 / (14 - len(engine))
        tokens = [*tiny.ids(14), 0 if fault == "nan" else 5, 6]
        try:
            for token in tokens:
                engine.accept((yield engine.request_step(token)))
        except (ValueError, ZeroDivisionError):
            return len(engine)

    ids = distinct_ids(30, 0)
    jobs = [losses_of(model, ex.Sink(2, 9), ids[:2], ids[2:]) for _ in range(2)]
    first, finished, last = batching.run([jobs[0], faulty(), jobs[1]])
    assert finished == 14
    for losses in (first, last):
        assert_allclose(losses, tiny.run(model, ex.Sink(2, 9), ids).nll, atol=1e-3)


def test_batches_are_sized_by_the_free_memory(monkeypatch):
    def widest_pass(free):
        passes = []
        with monkeypatch.context() as patch:
            patch.setattr("explorer.core.cache.memory.free_memory", lambda _: free)
            tiny.note_tokens(patch, tiny.model(), passes.append)
            list(
                batching.run(
                    losses_of(tiny.model(), ex.Dense(), tiny.ids(20), []) for _ in range(12)
                )
            )
        return max(map(len, passes))

    assert widest_pass(1e9) == 240 > widest_pass(1e6) > 20


def test_a_stream_waits_for_the_memory_that_others_hold(monkeypatch):
    engines = weakref.WeakSet()

    def free(_):
        return 500_000 - sum(engine.cache.allocated_bytes for engine in engines)

    def job(length):
        engine = Engine(tiny.model(), ex.Dense())
        engines.add(engine)
        for request in engine.chunks(tiny.ids(length)):
            engine.accept((yield request))
        return len(engine)

    monkeypatch.setattr("explorer.core.cache.memory.free_memory", free)
    assert list(batching.run(map(job, [1000, 100, 1000]))) == [1000, 100, 1000]
    with pytest.raises(ValueError, match="would hold 2,000 tokens"):
        list(batching.run(map(job, [100, 2000])))


def test_a_pass_is_freed_before_the_next():
    engine, passes, alive = Engine(tiny.model(), ex.H2O(4, 4)), [], []
    engine.checkpoint = lambda: alive.append(sum(each() is not None for each in passes))

    def job():
        for request in engine.chunks(tiny.ids(300)):
            tried = yield request
            engine.accept(tried)
            passes.append(weakref.ref(tried))
            del tried

    list(batching.run([job()]))
    assert (len(passes), max(alive)) == (3, 0)


def test_streams_that_leave_a_batch_keep_only_their_own_memory():
    def held():
        tensors = [x for engine in engines for store in engine.cache.stores for x in store.vectors]
        return sum(
            {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
        )

    engines = [Engine(tiny.model(), ex.Sink(4, 20)) for _ in range(6)]
    for engine in engines:
        list(engine.read(tiny.ids(30)))
    before = held()
    for left in range(6):
        step_together(engines[left:], [5] * (6 - left))
        assert held() == before


def test_growing_streams_of_a_batch_grow_at_the_same_step():
    engines, layouts = [Engine(tiny.model(), ex.Dense()) for _ in range(8)], set()
    for number, engine in enumerate(engines):
        list(engine.read(tiny.ids(5 + 8 * number)))
    for _ in range(60):
        step_together(engines, [5] * 8)
        layouts.add(engines[0].cache.layout)
    assert len(layouts) == 1


def test_a_pass_that_runs_out_of_memory_is_halved(monkeypatch):
    def note(tokens):
        if len(tokens) > 40:
            raise torch.OutOfMemoryError

    tiny.note_tokens(monkeypatch, tiny.model(), note)
    assert_as_alone(tiny.model(), COMMON, [(20, 3)] * 6)


def test_a_model_with_a_users_hook_sees_one_stream_at_a_time():
    hf_model, lengths = tiny.build(), []
    model = ex.wrap(hf_model, compile=False)
    hf_model.model.norm.register_forward_hook(lambda _, x, __: lengths.append(x[0].shape[1]))
    list(batching.run(losses_of(model, ex.Dense(), tiny.ids(9), []) for _ in range(3)))
    assert lengths[-3:] == [9, 9, 9]


@pytest.fixture(scope="module")
def drop_in(bare_folder):
    return ex.AutoModelForCausalLM.from_pretrained(bare_folder, policy=ex.Dense())


PADDED = torch.tensor([[0] * 5 + tiny.ids(7, 1), tiny.ids(12, 2), [0] * 2 + tiny.ids(10, 3)])
BATCH = {"attention_mask": PADDED != 0, "max_new_tokens": 8, "eos_token_id": list(range(3, 9))}


def test_processors_and_criteria_see_the_whole_batch_once_a_step(drop_in):
    def run(model):
        seen = []

        def counting(ids, scores):
            seen.append(ids.tolist())
            return scores.roll(len(seen) + ids.shape[1], 1)

        def stopping(ids, _):
            seen.append(ids.tolist())
            return torch.tensor([False, ids.shape[1] > 15, False])

        allowed = transformers.PrefixConstrainedLogitsProcessor(
            lambda row, _: list(range(10 + 20 * row, 30 + 20 * row)), 1
        )
        own_code = {"logits_processor": [counting, allowed], "stopping_criteria": [stopping]}
        return model.generate(PADDED, **BATCH, **own_code).tolist(), seen

    assert run(drop_in) == run(tiny.model().hf_model)


def test_lookahead_asks_a_processor_once_a_token(drop_in):
    def run(**options):
        widths = []
        processors = [lambda ids, scores: widths.append(ids.shape[1]) or scores]
        settings = {"max_new_tokens": 40, "eos_token_id": None, "logits_processor": processors}
        return drop_in.generate(PADDED, **BATCH | settings, **options).tolist(), widths

    assert run(decoder=ex.Lookahead(3, 3, 3)) == run()


@pytest.mark.parametrize("copies", [1, 3])
def test_sampled_sequences_equal_stocks(drop_in, copies):
    def run(model):
        torch.manual_seed(1)
        options = {"do_sample": True, "num_return_sequences": copies}
        return model.generate(PADDED, **BATCH, **options).tolist()

    assert run(drop_in) == run(tiny.model().hf_model)
    with pytest.raises(ValueError, match="the same text each time"):
        drop_in.generate(PADDED, **BATCH, num_return_sequences=2)


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_batch_goes_on_from_one_cache(drop_in, monkeypatch, is_repeated):
    context = torch.tensor([tiny.ids(30, 9)])
    cache = copy.deepcopy(drop_in(context, use_cache=True).past_key_values)
    if is_repeated:
        cache.batch_repeat_interleave(3)
    ids, passes = torch.cat([context.expand(3, -1), PADDED], 1), []
    options = BATCH | {"attention_mask": ids != 0}
    expected = tiny.model().hf_model.generate(ids, **options)
    tiny.note_tokens(monkeypatch, drop_in.sink_model, passes.append)
    assert drop_in.generate(ids, past_key_values=cache, **options).tolist() == expected.tolist()
    assert [len(each) for each in passes[:2]] == [7 + 12 + 10, 3]


@pytest.mark.parametrize("cached", [12, 100])
@pytest.mark.parametrize("chunk", [None, 16])
def test_a_cached_beginning_is_part_of_the_prompt_that_is_cut(bare_folder, cached, chunk):
    model = ex.AutoModelForCausalLM.from_pretrained(bare_folder, policy=ex.SnapKV(64, 16, 3, "avg"))
    ids = torch.tensor([tiny.ids(200)])
    options = {"max_new_tokens": 9, "eos_token_id": None}
    cache = model(ids[:, :cached], use_cache=True).past_key_values
    written = model.generate(ids, past_key_values=cache, prefill_chunk_size=chunk, **options)
    assert written.tolist() == model.generate(ids, **options).tolist()
    assert cache.get_seq_length() == 64 + 9


@pytest.mark.parametrize("beginning", ["Answer ", "You are helpful. ", "Ans"])
def test_a_cached_text_whose_end_joins_what_follows(model_folder, beginning):
    model = ex.AutoModelForCausalLM.from_pretrained(model_folder)
    tokenizer = tiny.speaker().tokenizer
    first, whole = (
        tokenizer(x, return_tensors="pt").input_ids for x in (beginning, f"{beginning}wer me.")
    )
    assert first[0].tolist() != whole[0, : first.shape[1]].tolist()
    cache = model(first, use_cache=True).past_key_values
    written = model.generate(whole, past_key_values=cache, max_new_tokens=6)
    assert written.tolist() == tiny.speaker().hf_model.generate(whole, max_new_tokens=6).tolist()
