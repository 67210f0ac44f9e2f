"""KVzip on the page: its one cut-off, its repetition, and the limits that it meets."""

import threading

import numpy as np

import explorer as ex
from explorer.app.frames.keys import selection_record
from explorer.core.hidden_sizes import HiddenSizes
from tests import naive_views, tiny


def test_one_cut_off_parts_the_keys_of_every_head_also_in_a_saved_run(show):
    view = show(ex.Pyramid(ex.SnapKV(24, 8))).use("More").use("Policy", "KVzip")
    stream = view.assert_equals_fresh_run(tiny.speaker())
    assert stream.policy == ex.KVzip(24)
    assert "policy.share" not in view.controls()

    chosen = stream.trace.selection
    contest = view.parts["selection"]["contest"]
    assert np.array_equal(chosen.pooled > contest["cutOff"] * 1.00001, chosen.kept)
    counts = (stream.trace[160].origins >= 0).sum(-1) - 1
    assert contest["fewest"] == counts.min() < counts.max() == contest["most"]

    view.do("fetch", "run").use("Policy", "SnapKV").rest()
    assert view.parts["selection"]["contest"] is None
    view.upload("run.sinktrace", *view.files.values()).rest()
    assert view.parts["selection"]["contest"] == contest
    assert view.parts["run"]["repeatsPrompt"]


def test_hidden_states_are_the_prompts_and_not_the_repetitions():
    model = tiny.speller()
    ids = tiny.ids(30)
    sizes = HiddenSizes(model, ex.KVzip(8))
    sizes.read(ids)
    assert np.allclose(sizes.norms.T, naive_views.hidden_sizes(model, ids), rtol=1e-4)


def test_a_slider_abandons_the_repetition(view, monkeypatch):
    repeating = threading.Event()
    moved = threading.Event()
    finished = []
    network = tiny.speaker().runner.network
    run = network.run

    def held_up(ids, *rest):
        is_repetition = "Repeat the previous" in tiny.speaker().tokenizer.decode(ids[0])
        is_first_repetition = is_repetition and not repeating.is_set()
        if is_first_repetition:
            repeating.set()
            assert moved.wait(60)
        result = run(ids, *rest)
        finished.append(is_first_repetition)
        return result

    monkeypatch.setattr(network, "run", held_up)
    view.use("Policy", "KVzip")
    assert repeating.wait(60)
    assert view.do("play", False).use("Capacity", 20).control("Capacity")["value"] == 20
    moved.set()
    assert view.assert_equals_fresh_run(tiny.speaker()).policy == ex.KVzip(20)
    assert not any(finished)


def test_a_prompt_too_long_to_repeat_is_refused_with_the_longest_that_fits(show, monkeypatch):
    model = tiny.speller("gpt2")
    positions = model.config.max_position_embeddings
    longest = (positions - len("\n\nRepeat the previous context exactly.\n")) // 2
    # The repetition's keys are never shown, so they do not count towards the page's limit.
    monkeypatch.setattr("explorer.app.state.run.MOST_KEYS", longest + 10)
    view = show(ex.SnapKV(8, 2), model, text="a" * (longest + 10)).use("Prompt", longest + 1).rest()
    assert f"choose a “Prompt” of at most {longest}, or" in view.use("Policy", "KVzip").error
    assert not view.use("Prompt", longest).use("Policy", "KVzip").error
    assert view.parts["selection"]["kept"].size == longest

    view.use("Tab", "Studies").use("Study", "Recall").use("Lengths in tokens", str(positions - 8))
    assert "a lower number for “Lengths in tokens”" in view.use("Run study").error


def test_sliding_and_full_layers_each_have_a_cut_off_that_parts_their_keys():
    records = tiny.run(tiny.speller("granite_swa"), ex.KVzip(6), tiny.ids(40)).trace.records
    for layer in 0, 1:
        contest = selection_record(records, layer, 0)["contest"]
        is_above = records.selection.pooled[layer] > contest["cutOff"] * 1.00001
        assert np.array_equal(is_above, records.selection.kept[layer])
        assert not contest["isEveryLayer"]
