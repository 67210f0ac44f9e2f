import copy
import io
import random
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import explorer as ex
from explorer.app.serve import models
from explorer.app.state import baselines, typed
from explorer.core.attention.weights import Weights
from explorer.core.recording.replay import Replayer
from explorer.policies import POLICIES
from explorer.text import chat
from tests import tiny
from tests.app.view import View

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture
def gate(monkeypatch):
    """While it is cleared, the model stands still in the middle of a pass."""
    gate, attend = threading.Event(), Weights.attend
    gate.set()
    monkeypatch.setattr(Weights, "attend", lambda *arguments: gate.wait(60) and attend(*arguments))
    yield gate
    gate.set()


def test_it_opens_past_the_first_eviction_beside_both_baselines(view):
    stream = view.assert_equals_fresh_run(tiny.speaker())
    step, ids = view.parts["step"], stream.trace.token_ids
    assert step["index"] == 199
    assert step["perplexity"] == pytest.approx(np.exp(stream.nll[65:].mean()), rel=1e-3)
    for name, policy in (("window", ex.Window(64)), ("dense", ex.Dense())):
        losses = tiny.run(tiny.speaker(), policy, ids).nll
        assert step["baselines"][name] == pytest.approx(np.exp(losses[65:].mean()), rel=1e-3)
        assert view.parts["series"]["baselines"][name][-1] == pytest.approx(
            losses[-16:].mean(), rel=1e-3
        )


@pytest.mark.parametrize(
    "policy", [ex.Sink(2, 30), ex.Sink(2, 30, "stale"), ex.Window(9), ex.Recompute(190), ex.Dense()]
)
def test_a_slider_never_waits_for_the_model(gate, view, policy):
    gate.clear()
    view.explorer.policy = policy
    view.until(lambda: view.parts["plan"])
    plan = view.parts["plan"]
    assert view.parts["status"]["stale"]
    assert plan["summary"] == policy.summary
    gate.set()
    step = view.assert_equals_fresh_run(tiny.speaker()).trace[199]
    assert (plan["origins"] == step.origins).all()
    assert (plan["positions"] == step.positions).all()


def test_a_setting_just_visited_needs_no_model(gate, view):
    view.use("Sinks", 0)
    view.rest()
    gate.clear()
    view.use("Sinks", 4)
    view.until(lambda: view.parts["run"]["sinks"] == 4 and not view.parts["status"]["stale"])
    assert view.parts["step"]["index"] == 199
    gate.set()


@pytest.mark.slow
@pytest.mark.parametrize("name", POLICIES)
def test_every_policy_can_be_picked_at_the_same_size(view, name):
    view.use("Policy", name)
    view.assert_equals_fresh_run(tiny.speaker())
    assert view.session.size == 64


def test_a_view_that_asks_nothing_stalls_nothing_and_gets_nothing():
    view = View(ex.Explorer(tiny.speaker()))
    view.explorer.wait()
    assert (view.session.index, view.frames) == (199, 1)
    view.assert_equals_fresh_run(tiny.speaker())


@pytest.mark.slow
@pytest.mark.parametrize("policy", [ex.Dense(), ex.H2O(16, 16), ex.SnapKV(32, 8)])
def test_any_step_can_be_visited_in_any_head_with_room_for_only_a_few(show, policy):
    view = show(policy, text=ex.sample_text()[:1500], memory_mb=1)
    view.explorer._worker._memory_mb = 0.02  # less than an Explorer takes
    view.upload("more.txt", ex.sample_text()[:1400].encode())
    for command in (["seek", 300], ["seek", 170], ["head", 0, 1], ["step", -1], ["reset"]):
        view.rest().do(*command).assert_equals_fresh_run(tiny.speaker())
        assert len(view.explorer.trace.records.details) < 20
    view.do("speed", 600).do("play", True).until(lambda: view.parts["step"]["index"] > 100)
    view.do("play", False).assert_equals_fresh_run(tiny.speaker())


def test_the_chosen_heads_rows_are_kept_without_recomputing(show, monkeypatch):
    monkeypatch.delattr(Replayer, "details")
    view = show(ex.Sink(4, 1020), memory_mb=1)
    view.do("seek", 1100).assert_equals_fresh_run(tiny.speaker())
    assert not view.explorer.trace[1000].has_attention


def test_a_generated_step_is_recomputed_with_its_pass(show):
    view = show(memory_mb=1).use("Mode", "Generate").use("Decoder", "Lookahead").do("play", False)
    view.rest().do("seek", 150).rest().do("seek", 30)
    assert not view.rest().explorer.trace[30].has_attention
    view.assert_equals_fresh_run(tiny.speaker())
    assert view.parts["step"]["lookahead"]["grid"]


def test_lookahead_says_where_the_text_beside_it_differs(view, monkeypatch):
    other = ex.Sample(seed=1)
    monkeypatch.setattr(baselines, "Greedy", lambda: other)
    view.use("Mode", "Generate").use("Decoder", "Lookahead").do("play", False)
    view.rest().do("seek", 20).rest()
    streams = [tiny.run(tiny.speaker(), ex.Sink(4, 60), view.session.setup.prompt) for _ in "ab"]
    prompt = len(streams[0])
    differs = np.not_equal(tiny.written(streams[0], 5), tiny.written(streams[1], 5, other))
    assert view.parts["step"]["lookahead"]["timing"]["parted"] == prompt + differs.nonzero()[0][0]


def test_a_cut_before_the_map_is_recomputed_for_its_scores(show):
    policy = ex.RKV(32, 256, 4)
    view = show(policy, memory_mb=1).do("seek", 1100).rest().do("head", 0, 1).do("seek", 500)
    trace = view.assert_equals_fresh_run(tiny.speaker()).trace
    [cut] = [step for step in trace if step.scores is not None]
    assert not view.explorer.trace[cut.index].has_attention
    assert view.parts["cut"]["index"] == cut.index
    assert_allclose(view.parts["cut"]["scores"], cut.scores[0, 1], atol=1e-4)


def test_reading_ahead_never_pushes_out_the_step_on_show(show):
    view = show(ex.H2O(64, 64), memory_mb=1)
    trace, index = view.explorer.trace, view.parts["step"]["index"]
    assert len(trace) > index + 1
    assert (trace[0].has_attention, trace[index].has_attention) == (False, True)


def test_changing_the_model_frees_the_old_one(view, monkeypatch):
    speaker = tiny.speaker()
    monkeypatch.setattr(
        models, "open_model", lambda *_: ex.wrap(speaker.hf_model, speaker.tokenizer)
    )
    view.use("Model", tiny.PYTHIA)
    old = weakref.ref(view.rest().session.shown.main.model)
    view.use("Model", tiny.SMOL)
    assert view.rest().session.shown.main.model is not old() is None


def test_a_study_never_runs_on_another_model_than_it_names(view, monkeypatch):
    loading, given_up = threading.Event(), threading.Event()

    def open_model(*_):
        loading.set()
        given_up.wait(30)
        return tiny.terse()

    monkeypatch.setattr(models, "open_model", open_model)
    view.use("Tab", "Studies").use("Study", "Eviction cost").use("Model", tiny.PYTHIA)
    assert loading.wait(30)
    view.use("Run study").use("Model", tiny.speaker().name)
    assert view.session.studies.running.model == tiny.PYTHIA
    given_up.set()
    assert view.rest().session.studies.findings == {}
    assert view.parts["studies"]["running"] is None


def test_a_message_that_fails_returns_to_its_box(view, monkeypatch):
    def turn(*_):
        raise ValueError("no template")

    view.use("Mode", "Chat").rest()
    monkeypatch.setattr(chat, "turn", turn)
    assert view.use("Send", "Hello").error == "no template."
    assert view.control("Message")["value"] == "Hello"


def test_a_second_policy_is_named_on_every_tab(view):
    view.use("Compare with", "H2O").use("Tab", "All heads")
    assert view.control("On the Live tab, against")["value"] == "H2O(32, 32)"
    assert view.use("Stop comparing").rest().explorer.compare_with is None


def test_failures_appear_in_the_page_and_the_run_stays(view, monkeypatch):
    def fails(action, words):
        action()
        assert words in view.error
        view.assert_equals_fresh_run(tiny.speaker())
        assert view.parts["step"]["index"] == 199

    view.use("Model", "Another model…").use("Text", "Paste a text…")
    fails(lambda: view.use("Load", "../models/mine"), "give it at launch")
    fails(lambda: view.use("Read this text", " "), "is empty")
    fails(lambda: view.upload("a.pdf", b"%PDF-1.7 x"), "a.pdf is a PDF")
    view.use("Policy", "SnapKV")
    view.rest()
    fails(lambda: view.use("Window", "100"), "must be larger than window")
    with monkeypatch.context() as patch:
        patch.setattr(Weights, "attend", lambda *_: np.empty(2**50))
        view.use("Kernel", 3)
        assert "Out of memory" in view.error
    view.do("step", 300)
    view.assert_equals_fresh_run(tiny.speaker())
    assert view.session.setup.policy.kernel == 7


def test_a_whole_book_stays_in_the_kernel_and_dense_is_refused_for_it(view):
    before = view.bytes
    view.upload("book.txt", (ex.sample_text() * 100).encode("utf-16"))
    assert view.rest().parts["status"]["length"] > 100_000
    assert view.bytes - before < 150_000
    for name in ("Dense", "SnapKV"):
        view.use("Policy", name)
        assert "tokens, up to 29.4 MB" in view.error
        assert view.control("Policy")["value"] == "Sink"


@pytest.mark.slow
def test_chat_runs_many_turns_over_one_cache():
    model = tiny.real(f"{tiny.SMOL}-Instruct")
    view = View(ex.Explorer(model, policy=ex.Sink(4, 44)))
    view.use("Mode", "Chat")
    questions = [
        "What is the capital of France? Be brief.",
        "What is the capital of Italy? Be brief.",
    ]
    traces = []
    for question in questions:
        view.use("Message", question)
        traces.append(view.rest().explorer.trace)
    assert traces[0] is traces[1]
    replies = [part.partition("<|im_end|>")[0] for part in traces[1].text.split("assistant\n")[1:]]
    assert "Paris" in replies[0]
    assert "Rome" in replies[1]
    turns = [
        {"role": role, "content": text}
        for pair in zip(questions, replies, strict=True)
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    assert traces[1].text == model.tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
    assert view.rows[len(traces[1]) - 1]["origins"][4] > 20


def test_a_reply_is_closed_as_the_template_closes_it(show):
    """gpt-oss stops with <|return|>, which its template never has in a history."""
    tokenizer = copy.deepcopy(tiny.terse().tokenizer)
    tokenizer.chat_template = (
        "{% for x in messages %}<|im_start|>{{ x.role }}: {{ x.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
    )
    view = show(ex.Sink(4, 12), ex.wrap(tiny.terse().hf_model, tokenizer)).use("Mode", "Chat")
    history = []
    for message in ("One", "Two"):
        trace = view.use("Message", message).rest().explorer.trace
        history.append({"role": "user", "content": message})
        asked = tokenizer.apply_chat_template(history, tokenize=False, add_generation_prompt=True)
        reply = trace.text.removeprefix(asked).removesuffix("<|endoftext|>")
        history.append({"role": "assistant", "content": reply})
        assert trace.text == tokenizer.apply_chat_template(history, tokenize=False)
    written = [step.token_id for step in trace if step.generated]
    assert 0 < len(written) < 160
    assert not set(written) & set(tiny.terse().hf_model.generation_config.eos_token_id)
    fresh = tiny.run(tiny.terse(), ex.Sink(4, 12), trace.token_ids.tolist())
    assert_allclose(trace.nll, fresh.nll, atol=2e-3)


def test_lookahead_is_refused_in_the_page_where_it_cannot_be_exact(view):
    view.use("Policy", "H2O")
    view.use("Mode", "Generate")
    view.until(lambda: view.parts["step"]["generated"])
    view.use("Decoder", "Lookahead")
    assert "cannot be exact under H2O" in view.error
    assert view.control("Decoder")["value"] == "Sample"


def test_a_study_can_be_cancelled_and_does_not_hold_up_the_sliders(view):
    view.use("Tab", "Studies").use("Study", "Sweep")
    view.use("Window sizes", " ".join(map(str, range(8, 400)))).use("Run study")
    view.until(lambda: view.parts["studies"]["share"])
    view.use("Window", 20)
    view.until(lambda: view.parts["run"]["budget"] == 24)
    assert view.parts["studies"]["share"] < 1
    assert view.use("Cancel").rest().parts["study"] is None
    assert view.parts["studies"]["running"] is None


def test_a_downloaded_run_replays_and_can_be_left(view):
    view.do("fetch", "run")
    data = view.rest().files["run.sinktrace"]
    assert ex.open_trace(io.BytesIO(data)).nll.tolist() == view.explorer.trace.nll[:199].tolist()
    row, baselines = view.rows[199], view.parts["step"]["baselines"]
    view.use("Window", 9)
    view.upload("run.sinktrace", data)
    assert "saved run" in view.rest().parts["run"]["machine"]
    assert (view.rows[199]["logAttention"] == row["logAttention"]).all()
    assert view.control("Window")["disabled"]
    assert view.parts["step"]["baselines"] == baselines
    view.use("Leave the saved run")
    view.assert_equals_fresh_run(tiny.speaker())
    assert not view.control("Window")["disabled"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_random_walk_over_all_controls(seed, monkeypatch):
    chance, threads = random.Random(seed), set(threading.enumerate())
    other = ex.wrap(
        tiny.build(
            "gpt_neox",
            vocab_size=len(tiny.speaker().tokenizer),
            max_position_embeddings=2048,
            num_hidden_layers=3,
        ),
        tiny.speaker().tokenizer,
    )

    def load_slowly(name, device, dtype, trusted, report):
        for share in range(5):
            report("Downloading", share / 5)
            threading.Event().wait(0.01)
        if "gpt2" in name:
            raise ValueError("no such model")
        return other

    monkeypatch.setattr(models, "open_model", load_slowly)
    views = [View(ex.Explorer(tiny.speaker()))]

    def value_for(control):
        if control["span"]:
            least, most, step = control["span"]
            return chance.choice(np.arange(least, min(most, 90), step).tolist())
        if control["options"]:
            return chance.choice([x for x, *_ in control["options"] if x != "Recompute"])
        typed = control["kind"] in ("draft", "word") or control["takes"]
        return chance.choice(["Hello", "And then?", "12"]) if typed else chance.random() < 0.5

    def use(view, *rows):
        if offered := [x for row in rows for x in view.controls(row).values()]:
            control = chance.choice(offered)
            view.do("use", control["id"], value_for(control))

    def run_the_cell_again(view):
        view.do("close")
        views.append(View(ex.Explorer(tiny.speaker(), memory_mb=chance.choice([1, 512]))))

    moves = [
        (12, lambda view: use(view, "policy", "rival")),
        (5, lambda view: use(view, "source", "paste", "say")),
        (
            3,
            lambda view: use(
                view, "tabs", "gallery", "studies", "texts", "policies", "formats", "study"
            ),
        ),
        (6, lambda view: view.do(*chance.choice([["reset"], ["step", 1], ["play", True]]))),
        (2, lambda view: view.do("seek", chance.randrange(250))),
        (2, lambda view: view.do("head", chance.randrange(3), chance.randrange(4))),
        (0.3, run_the_cell_again),
    ]
    for _ in range(250):
        chance.choices([move for _, move in moves], [weight for weight, _ in moves])[0](views[-1])
        threading.Event().wait(chance.choice([0, 0, 0.005, 0.05]))
        assert "Unexpected" not in views[-1].session.error

    view = views[-1]
    view.do("use", "Cancel", None).use("Tab", "Live").do("play", False)
    if view.rest().session.shown is None:  # its only model, or its only policy, could not run
        view.explorer.policy, view.explorer.compare_with = ex.Sink(2, 20), None
        view.use("Model", tiny.speaker().name).do("play", False)
    if view.rest().session.setup.mode == "Chat":
        view.use("Mode", "Read")
    if view.rest().session.halted:  # an empty chat runs under any policy
        view.explorer.policy, view.explorer.compare_with = ex.Sink(2, 20), None
    view.assert_equals_fresh_run(
        tiny.speaker() if view.session.setup.model == tiny.speaker().name else other
    )
    view.do("close")
    assert not [view.rest() for view in views if "Unexpected" in view.session.error]
    for view in views:
        view.rest()
    for thread in set(threading.enumerate()) - threads:
        thread.join(5)
        assert not thread.is_alive(), thread.name


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"text": "  "}, "text is empty"),
        ({"policy": "sink"}, "policy must be a Policy"),
        ({"model": 3}, "model must come from load"),
        ({"dtype": "half"}, "dtype must be one of"),
        ({"sinks": 3}, "no argument 'sinks'"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        ex.Explorer(**options)


@pytest.mark.parametrize("read", [typed.wholes, typed.megabytes])
def test_a_list_of_numbers_that_can_be_read_in_two_ways_is_refused(read):
    assert read("Sizes", "16, 32 64") == [16, 32, 64]
    for text in ("512, 1 024", "1\N{NARROW NO-BREAK SPACE}024", "1,024"):
        with pytest.raises(ValueError, match="can be read in two ways"):
            read("Sizes", text)
