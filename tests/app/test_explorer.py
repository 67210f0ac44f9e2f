import io
import random
import threading
import weakref

import numpy as np
import pytest

import explorer as ex
from explorer.app.controls import upload
from explorer.app.serve import models
from explorer.core.policies import POLICIES
from explorer.core.runtime import attention
from tests import tiny
from tests.app.view import View

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture
def view():
    view = View(ex.Explorer(tiny.speaker()))
    yield view.rest()
    view.explorer.close()
    view.rest()


@pytest.fixture
def gate(monkeypatch):
    """While it is cleared, the model stands still in the middle of a pass."""
    gate, attend = threading.Event(), attention.attend
    gate.set()
    monkeypatch.setattr(
        attention, "attend", lambda *arguments: gate.wait(60) and attend(*arguments)
    )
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
    view.session.change(policy=policy, imposed=True)
    view.until(lambda: view.parts["plan"])
    plan = view.parts["plan"]
    assert view.parts["status"]["stale"]
    gate.set()
    step = view.assert_equals_fresh_run(tiny.speaker()).trace[199]
    assert (plan["origins"] == step.origins).all()
    assert (plan["positions"] == step.positions).all()


def test_a_setting_just_visited_needs_no_model(gate, view):
    view.knob("sinks").value = 0
    view.rest()
    gate.clear()
    view.knob("sinks").value = 4
    view.until(lambda: view.parts["run"]["sinks"] == 4 and not view.parts["status"]["stale"])
    assert view.parts["step"]["index"] == 199
    gate.set()


@pytest.mark.parametrize("name", POLICIES)
def test_every_policy_can_be_picked_at_the_same_size(view, name):
    view.controls.policy.picker.value = name
    view.assert_equals_fresh_run(tiny.speaker())
    assert view.session.size == 64


def test_a_view_that_paints_nothing_stalls_nothing_and_gets_few_frames():
    view = View(ex.Explorer(tiny.speaker()), acknowledges=False).rest()
    assert view.session.playhead == 199
    assert view.frames <= 3


def test_an_old_step_says_that_it_is_no_longer_kept():
    view = View(ex.Explorer(tiny.speaker(), memory_mb=1)).rest()
    view.do("seek", 1000)
    assert 1000 in view.rest().rows
    view.do("seek", 5)
    assert not view.rest().rows
    assert view.parts["step"]["index"] == 5


def test_reading_ahead_never_pushes_out_the_step_on_show():
    view = View(ex.Explorer(tiny.speaker(), policy=ex.H2O(64, 64), memory_mb=1)).rest()
    assert view.parts["step"]["index"] in view.rows


def test_changing_the_model_frees_the_old_one(view, monkeypatch):
    speaker = tiny.speaker()
    monkeypatch.setattr(
        models, "open_model", lambda *_: ex.wrap(speaker.hf_model, speaker.tokenizer)
    )
    view.controls.source.model.value = tiny.PYTHIA
    old = weakref.ref(view.rest().session.shown.model)
    view.controls.source.model.value = tiny.SMOL
    assert view.rest().session.shown.model is not old() is None


def test_failures_appear_in_the_page_and_the_run_stays(view, monkeypatch):
    def fails(action, words):
        action()
        assert words in view.rest().parts["status"]["error"]
        view.assert_equals_fresh_run(tiny.speaker())
        assert view.parts["step"]["index"] == 199

    source = view.controls.source
    fails(lambda: setattr(source.name, "value", "../models/mine"), "give it at launch")
    fails(lambda: source._obey(source._read_pasted), "is empty")
    fails(
        lambda: source.header[-1]._receive(None, {"name": "a.pdf"}, [b"%PDF-1.7 x"]),
        "a.pdf is a PDF",
    )
    view.controls.policy.picker.value = "SnapKV"
    view.rest()
    fails(lambda: setattr(view.knob("window"), "value", 100), "must be larger than window")
    with monkeypatch.context() as patch:
        patch.setattr(attention, "attend", lambda *_: np.empty(2**50))
        view.knob("kernel").value = 3
        assert "Out of memory" in view.rest().parts["status"]["error"]
    view.do("step", 300)
    view.assert_equals_fresh_run(tiny.speaker())
    assert view.session.setup.policy.kernel == 7


def test_a_whole_book_stays_in_the_kernel_and_dense_is_refused_for_it(view):
    before = view.bytes
    upload.open_file(view.session, "book.txt", (ex.sample_text() * 100).encode("utf-16"))
    assert view.rest().parts["status"]["length"] > 100_000
    assert view.bytes - before < 150_000
    for name in ("Dense", "SnapKV"):
        view.controls.policy.picker.value = name
        assert "tokens, up to 29.4 MB" in view.rest().parts["status"]["error"]
        assert view.controls.policy.picker.value == "Sink"


def test_chat_runs_many_turns_over_one_cache():
    model = tiny.real(f"{tiny.SMOL}-Instruct")
    view = View(ex.Explorer(model, policy=ex.Sink(4, 44)))
    view.controls.source.mode.value = "Chat"
    questions = [
        "What is the capital of France? Be brief.",
        "What is the capital of Italy? Be brief.",
    ]
    traces = []
    for question in questions:
        view.controls.source.message.value = question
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


def test_lookahead_is_refused_in_the_page_where_it_cannot_be_exact(view):
    view.controls.policy.picker.value = "H2O"
    view.controls.source.mode.value = "Generate"
    view.until(lambda: view.parts["step"]["generated"])
    view.controls.source.decoder.value = "Lookahead"
    assert "cannot be exact under H2O" in view.rest().parts["status"]["error"]
    assert view.controls.source.decoder.value == "Greedy"


def test_a_study_can_be_cancelled_and_does_not_hold_up_the_sliders(view):
    view.controls.tab.value = "Sweep"
    view.controls.study.fields["windows"].value = " ".join(map(str, range(8, 400)))
    view.controls.study.start.click()
    view.until(lambda: view.parts["status"]["studyShare"])
    view.knob("window").value = 20
    view.until(lambda: view.parts["run"]["budget"] == 24)
    assert view.parts["status"]["studyShare"] < 1
    view.controls.study.cancel.click()
    assert view.rest().parts["study"] is None
    assert view.parts["status"]["studyShare"] is None


def test_a_downloaded_run_replays_and_can_be_left(view):
    view.do("fetch", "run")
    data = view.rest().files["run.sinktrace"]
    assert ex.open_trace(io.BytesIO(data)).nll.tolist() == view.explorer.trace.nll[:199].tolist()
    row = view.rows[199]
    view.knob("window").value = 9
    upload.open_file(view.session, "run.sinktrace", data)
    assert "saved run" in view.rest().parts["run"]["machine"]
    assert (view.rows[199]["logAttention"] == row["logAttention"]).all()
    assert view.knob("window").disabled
    view.controls.leave.click()
    view.assert_equals_fresh_run(tiny.speaker())
    assert not view.knob("window").disabled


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

    def load_slowly(name, device, trusted, report):
        for share in range(5):
            report("Downloading", share / 5)
            threading.Event().wait(0.01)
        if "gpt2" in name:
            raise ValueError("no such model")
        return other

    monkeypatch.setattr(models, "open_model", load_slowly)
    views = [View(ex.Explorer(tiny.speaker()))]

    def pick(control, options=None):
        control.value = chance.choice(options or control.options)

    def turn(control):
        pick(
            control,
            [value for _, value in getattr(control, "options", ())]
            or np.arange(control.min, min(control.max, 90), control.step).tolist(),
        )

    def run_the_cell_again():
        views[-1].do("close")
        views.append(View(ex.Explorer(tiny.speaker())))

    for _ in range(250):
        view = views[-1]
        controls, knobs = view.controls, view.controls.policy.knobs.box.children
        moves = [
            (8, lambda knobs=knobs: knobs and turn(chance.choice(knobs))),
            (
                2,
                lambda c=controls: pick(
                    c.policy.picker, [name for name in POLICIES if name != "Recompute"]
                ),
            ),
            (6, chance.choice(controls.transport.children).click),
            (2, lambda c=controls: pick(c.source.model, c.source._models)),
            (2, lambda c=controls: pick(c.source.mode)),
            (1, lambda c=controls: turn(chance.choice([c.policy.bits, c.policy.sharing]))),
            (1, lambda c=controls: pick(c.source.text, list(c.source._documents))),
            (1, lambda c=controls: pick(c.source.decoder)),
            (1, lambda c=controls: pick(c.source.message, ["Hello", "And then?"])),
            (1, lambda c=controls: pick(c.tab)),
            (1, chance.choice([controls.study.start, controls.study.cancel]).click),
            (2, lambda v=view: v.do("seek", chance.randrange(250))),
            (2, lambda v=view: v.do("head", chance.randrange(3), chance.randrange(4))),
            (0.3, run_the_cell_again),
        ]
        chance.choices([move for _, move in moves], [weight for weight, _ in moves])[0]()
        threading.Event().wait(chance.choice([0, 0, 0.005, 0.05]))
        assert "Unexpected" not in view.session.error

    view = views[-1]
    view.controls.study.cancel.click()
    view.session.play(False)
    if view.rest().session.shown is None:  # its only model failed to load
        view.controls.source.model.value = tiny.speaker().name
    if view.rest().session.setup.mode == "Chat":
        view.controls.source.mode.value = "Read"
    view.assert_equals_fresh_run(
        tiny.speaker() if view.session.setup.model == tiny.speaker().name else other
    )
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
        ({"sinks": 3}, "no argument 'sinks'"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        ex.Explorer(**options)
