"""KVzip, against the attention that stock transformers gives while it reads the repetition."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import explorer as ex
from explorer.core import batching
from explorer.core.engine import Engine
from tests import heads, naive, tiny

PROMPT, REST = tiny.ids(40), tiny.ids(6, seed=1)
TEMPLATE = (
    "{% for message in messages %}[a long opening]{{ message.content }}[end]{% endfor %}[reply]"
)


def spelled(model, text):
    return model.tokenizer(text)["input_ids"]


def stock_scores(model, prompt, piece=2048, opening=0, after="\n"):
    """[layers, groups, prompt]"""
    groups = model.anatomy.groups
    scores = torch.zeros(len(model.anatomy.layers), groups, len(prompt))
    for start in range(opening, len(prompt), piece):
        stop = min(start + piece, len(prompt))
        request = spelled(model, "\n\nRepeat the previous context exactly.")
        if start > opening:
            words = "\n\nRepeat the part of the previous context exactly, starting with"
            request = spelled(model, words) + prompt[start - 8 : start]
        ids = prompt + request + spelled(model, after) + prompt[start:stop]
        covered = torch.zeros(len(ids))
        covered[:4] = covered[start:stop] = covered[len(prompt) :] = 1
        with torch.no_grad():
            output = model.hf_model(torch.tensor([ids]), output_attentions=True)
        for layer, attention in enumerate(output.attentions):
            shares = attention[0, :, len(prompt) :] * covered
            shares /= shares.sum(-1, keepdim=True)
            by_group = shares.amax(1).unflatten(0, (groups, -1)).amax(1)
            scores[layer, :, start:stop] = by_group[:, start:stop]
    scores[..., :4] = torch.inf
    return scores


def best(scores, capacity):
    least = scores.flatten().sort().values[-capacity * scores[..., 0].numel()]
    return (scores >= least).numpy()


def assert_cut_by(stream, scores, capacity):
    assert_allclose(stream.trace.selection.pooled, scores, rtol=2e-3, atol=1e-6)
    assert_array_equal(stream.trace.selection.kept, best(scores, capacity))


@pytest.mark.parametrize("memory_mb", [512, 0])
def test_the_whole_model_keeps_its_best_keys_and_frees_the_rest(memory_mb):
    model = tiny.speller()
    stream = tiny.run(model, ex.KVzip(10), PROMPT, REST, memory_mb=memory_mb)
    scores = stock_scores(model, PROMPT)
    assert_cut_by(stream, scores, 10)
    kept = best(scores, 10)
    assert len(set(kept.sum((1, 2)))) > 1  # the layers differ in size

    def evict(run, layer):
        if run.index == len(PROMPT) - 1:
            for group, head in enumerate(run.layers[layer]):
                head[:] = [key for key in head if kept[layer, group, key.origin]]

    assert_allclose(stream.nll, heads.Run(model.hf_model, PROMPT + REST, evict).nll, atol=2e-4)
    whole = tiny.run(model, ex.Dense(), tiny.ids(10 + len(REST)))
    assert stream.last.cache_bytes == whole.last.cache_bytes
    assert stream.trace.token_ids.tolist() == PROMPT + REST


def test_a_long_prompt_is_repeated_in_pieces_each_read_in_chunks(monkeypatch):
    monkeypatch.setattr("explorer.policies.kvzip._PIECE", 15)
    monkeypatch.setattr("explorer.core.chunks.longest", lambda *_, **__: 13)
    model = tiny.speller()
    assert_cut_by(tiny.run(model, ex.KVzip(9), PROMPT), stock_scores(model, PROMPT, piece=15), 9)


def test_a_templates_opening_is_not_repeated_but_a_text_without_one_is_whole():
    model = tiny.speller(template=TEMPLATE)
    opening = spelled(model, "[a long opening]")
    for prompt, skipped in (opening + PROMPT, len(opening)), (PROMPT, 0):
        scores = stock_scores(model, prompt, opening=skipped, after="[end][reply]")
        assert_cut_by(tiny.run(model, ex.KVzip(9), prompt), scores, 9)
    thinker = tiny.speller(template="{{ enable_thinking is defined }}" + TEMPLATE)
    prompt = spelled(model, "False[a long opening]") + PROMPT
    scores = stock_scores(thinker, prompt, opening=len(prompt) - 40, after="[end][reply]")
    assert_cut_by(tiny.run(thinker, ex.KVzip(9), prompt), scores, 9)
    only_opening = tiny.run(model, ex.KVzip(9), opening)
    assert only_opening.trace.selection.kept.sum((0, 1))[:4].tolist() == [4] * 4


@pytest.mark.parametrize("family", ["gpt2", "bloom", "gpt_neox", "qwen3_5", "falcon_h1"])
def test_other_positions_and_recurrent_layers(family):
    model = tiny.speller(family)
    stream = tiny.run(model, ex.KVzip(39), PROMPT)
    assert_cut_by(stream, stock_scores(model, PROMPT), 39)


def test_the_repetition_leaves_nothing_in_a_recurrent_state():
    policies = ex.KVzip(9), ex.Dense()
    cut, dense = (tiny.run(tiny.speller("qwen3_5"), x, PROMPT, REST).trace for x in policies)
    # Only recurrent layers lie below the first that has keys.
    assert_allclose(*(x.records.numbers["key_norm"][:, 0] for x in (cut, dense)), rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "gemma4"])
def test_layers_whose_own_window_is_within_the_capacity_are_left_alone(family):
    model = tiny.speller(family)
    selection = tiny.run(model, ex.KVzip(14), PROMPT, REST).trace.selection
    is_full = np.array([layer.native_window is None for layer in model.anatomy.layers])
    assert selection.kept[is_full].sum(-1).mean() == 14
    assert selection.kept[~is_full][..., -6:].all()


def test_packed_streams_and_replays_cut_as_a_lone_stream_does():
    model = tiny.speller()
    prompts = [PROMPT, tiny.ids(25, seed=2)]

    def job(prompt):
        engine = Engine(model, ex.KVzip(8))
        for part in prompt, REST:
            for request in engine.chunks(part):
                engine.accept((yield request))
        return engine.logits

    for prompt, logits in zip(prompts, batching.run(map(job, prompts)), strict=True):
        assert_allclose(logits, tiny.run(model, ex.KVzip(8), prompt, REST).logits, atol=2e-4)
    kept, forgotten = (tiny.run(model, ex.KVzip(8), PROMPT, REST, memory_mb=x) for x in (512, 0))
    assert_allclose(forgotten.at(41).attention, kept.at(41).attention, atol=1e-5)


def test_a_knock_out_bears_on_the_cut_only_if_it_has_begun_by_then():
    model = tiny.speller()

    def scores(policy):
        return tiny.run(model, policy, PROMPT, REST).trace.selection.pooled

    plain = scores(ex.KVzip(9))
    assert_allclose(scores(ex.Knockout(ex.KVzip(9), 20, start=43)), plain, atol=1e-6)
    assert_allclose(scores(ex.Knockout(ex.KVzip(9), 42)), plain, atol=1e-6)
    hidden = scores(ex.Knockout(ex.KVzip(9), [20, 42], start=30, stop=41))
    assert not hidden[..., 20].any()
    assert_allclose(hidden, scores(ex.Knockout(ex.KVzip(9), 20, start=30)), atol=1e-6)


def test_a_prompt_that_fits_is_not_repeated(monkeypatch):
    model, passes = tiny.speller(), []
    tiny.note_tokens(monkeypatch, model, passes.extend)
    stream = tiny.run(model, ex.KVzip(40), PROMPT)
    assert passes == PROMPT
    logits = naive.stock(model.hf_model, PROMPT).logits[0]
    assert_allclose(stream.nll, naive.losses(logits, PROMPT), atol=2e-4)


def test_what_cannot_work_is_refused_before_anything_is_read():
    with pytest.raises(ValueError, match="no tokenizer"):
        ex.Stream(tiny.model(), ex.KVzip(9))
    stream = ex.Stream(tiny.speller("gpt2"), ex.KVzip(9))
    with pytest.raises(ValueError, match="repeat the prompt of 150 tokens: this needs 339 pos"):
        stream.feed(tiny.ids(150))
    stream.feed(PROMPT)
    assert len(stream) == len(PROMPT)
    for wrapper in ex.Pyramid, ex.Adaptive:
        with pytest.raises(ValueError, match="the same capacity"):
            wrapper(ex.KVzip())
    with pytest.raises(ValueError, match="share one budget"):
        ex.PerHead(ex.KVzip, [[9, 9]])
