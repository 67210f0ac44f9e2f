"""`Stream.ask`, against forks that are fed one question each."""

from dataclasses import replace

import pytest
from numpy.testing import assert_array_equal

import explorer as ex
from tests import tiny

CONTEXT = "THE SHIP LEFT AT NOON. ITS CAPTAIN was ill, and the cook took the helm."
QUESTIONS = ["\nWho steered?", "\nWhen did the ship leave the harbour?", "?", ""]
END = 2  # the end-of-text token


def forked(stream, question, count, decoder=None):
    fork = stream.fork()
    fork.feed(question)
    text = ""
    for step in fork.generate(count, decoder or ex.Greedy()):
        if step.token_id == END:
            break
        text += step.text
    return text


@pytest.mark.parametrize(
    "policy",
    [
        *(ex.Dense(), ex.Sink(2, 20), ex.H2O(9, 9), ex.SnapKV(24, 4), ex.KVzip(20)),
        *(ex.RKV(20, 6, 2), ex.Recompute(24), ex.Quantized(ex.AdaKV(24, 4), 8)),
    ],
    ids=lambda policy: policy.label,
)
def test_each_reply_is_a_forks_and_the_stream_stays_as_it_was(policy):
    stream, twin = (tiny.run(tiny.speller(), policy, CONTEXT) for _ in range(2))
    replies = stream.ask(QUESTIONS, 8)
    assert replies == [[forked(twin, question, 8)] for question in QUESTIONS]
    assert len({reply for [reply] in replies}) > 1
    assert len(stream) == len(CONTEXT)
    assert tiny.written(stream, 4) == tiny.written(twin, 4)
    assert_array_equal(stream.logits, twin.logits)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("decoder", [ex.Contrastive(3), ex.Lookahead(), ex.Sample(seed=5)])
def test_any_decoder_and_several_samples(family, decoder):
    stream = tiny.run(tiny.speller(family), ex.SnapKV(24, 4), CONTEXT)
    if family != "llama" and isinstance(decoder, ex.Lookahead):
        with pytest.raises(ValueError, match="recurrent"):
            stream.ask(QUESTIONS, 6, decoder)
        return
    decoders = [decoder] * 3
    if isinstance(decoder, ex.Sample):
        decoders = [replace(decoder, seed=seed) for seed in (5, 6, 7)]
    expected = [[forked(stream, question, 6, x) for x in decoders] for question in QUESTIONS[:2]]
    assert stream.ask(QUESTIONS[:2], 6, decoder, samples=3) == expected


def test_the_questions_share_their_passes(monkeypatch):
    model, passes = tiny.speller(), []
    stream = tiny.run(model, ex.SnapKV(24, 4), CONTEXT)
    tiny.note_tokens(monkeypatch, model, passes.append)
    stream.ask([f"\nQuestion {number}?" for number in range(20)], 5)
    assert len(passes) == 1 + 5


def test_copies_wait_their_turn_when_memory_is_short(monkeypatch):
    model, passes = tiny.speller(), []
    stream = tiny.run(model, ex.Dense(), CONTEXT * 3)
    expected = stream.ask(["?"] * 12, 3)
    free = 2.5 * stream.engine.cache.allocated_bytes
    monkeypatch.setattr("explorer.core.cache.memory.least_free", lambda _: free)
    tiny.note_tokens(monkeypatch, model, passes.append)
    assert stream.ask(["?"] * 12, 3) == expected
    assert max(map(len, passes)) == 3


def test_a_reply_ends_before_the_first_stop_string_or_the_end_of_text(monkeypatch):
    model = tiny.speller()
    stream = tiny.run(model, ex.Dense(), CONTEXT)
    [[whole]] = stream.ask(QUESTIONS[:1], 12)
    assert len(whole) == 12
    stops = [whole[7:9], whole[4:7]]
    first = min(map(whole.index, stops))
    assert stream.ask(QUESTIONS[:1], 12, stop=stops) == [[whole[:first]]]
    assert stream.ask(QUESTIONS[:1], 12, stop=whole[5:8]) == [[whole[: whole.index(whole[5:8])]]]
    [end] = model.tokenizer(whole[3])["input_ids"]
    monkeypatch.setattr(model.hf_model.generation_config, "eos_token_id", [end])
    assert stream.ask(QUESTIONS[:1], 12) == [[whole[: whole.index(whole[3])]]]


def test_a_model_with_no_tokenizer_replies_in_token_ids():
    stream = tiny.run(tiny.model(), ex.Sink(2, 9), tiny.ids(20))
    fork = stream.fork()
    fork.feed([5, 6])
    assert stream.ask([[5, 6]], 4) == [[tiny.written(fork, 4)]]
    with pytest.raises(ValueError, match="need a tokenizer"):
        stream.ask([[5, 6]], 4, stop="\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"questions": "Who?"}, "must be a list, even of one"),
        ({"questions": [5, 6]}, r"questions\[0\] must be a string or"),
        ({"samples": 0}, "samples must be"),
        ({"stop": ""}, "none empty"),
        ({"stop": [3]}, "stop must be"),
        ({"stops": "."}, "no argument 'stops'"),
        ({"max_new_tokens": 10**6}, "positions"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    stream = tiny.run(tiny.speller("gpt2"), ex.Dense(), CONTEXT)
    with pytest.raises(ValueError, match=message):
        stream.ask(**{"questions": ["?"], "max_new_tokens": 3} | arguments)
