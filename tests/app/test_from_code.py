"""An Explorer as a notebook drives it, with no view."""

import gc
import json
import subprocess
import sys
import weakref

import ipywidgets
import numpy as np
import pytest
import traitlets

import explorer as ex
from explorer.app import screen
from explorer.app.state import reloading, typed
from tests import tiny
from tests.app.view import View

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture
def explorer():
    explorer = ex.Explorer(tiny.speaker())
    yield explorer
    explorer.close()


def test_what_is_set_is_read_back_observed_and_computed(explorer):
    heard = []
    explorer.observe(lambda x: heard.append((x.name, x.new)), ["policy", "layer", "head", "step"])
    assert (explorer.trace, explorer.step) == (None, None)
    wanted = {"policy": ex.H2O(8, 8), "layer": 0, "head": 3, "step": 700}
    for name, value in wanted.items():
        setattr(explorer, name, value)
    explorer.wait()
    assert {name: getattr(explorer, name) for name in wanted} == wanted == dict(heard)
    ids = tiny.speaker().tokenizer(ex.sample_text())["input_ids"][:701]
    fresh = tiny.run(tiny.speaker(), ex.H2O(8, 8), ids).last
    np.testing.assert_allclose(explorer.trace[700].attention, fresh.attention, atol=1e-4)


def test_the_pages_controls_reach_observers_and_links(view):
    slider = ipywidgets.IntSlider(max=2000)
    traitlets.link((view.explorer, "step"), (slider, "value"))
    assert view.do("seek", 40).rest() and slider.value == 40
    slider.value = 90
    assert view.rest().parts["step"]["index"] == 90
    heard = []
    view.explorer.observe(lambda change: heard.append((change.old, change.new)), "policy")
    view.use("Sinks", 1).rest()
    assert heard == [(ex.Sink(4, 60), ex.Sink(1, 60))]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("text", None, "text must be a str"),
        ("text", " ", "text is empty"),
        ("model", 3, "model must come from load"),
        ("policy", None, "policy must be a Policy"),
        ("compare_with", "Dense", "compare_with must be a Policy"),
        ("layer", 2, "layer must be a whole number from 0 to 1"),
        ("head", -1, "head must be a whole number from 0 to 3"),
        ("step", 5000, "step must be a whole number from 0 to 1148"),
    ],
)
def test_a_bad_value_is_refused(explorer, name, value, words):
    with pytest.raises(ValueError, match=words):
        setattr(explorer, name, value)


def test_a_name_that_is_no_trait_cannot_be_set(explorer):
    with pytest.raises(AttributeError, match="dtype cannot be set; these can: model, text, policy"):
        explorer.dtype = "bfloat16"


def test_another_model_and_text_are_run_and_the_old_model_is_freed(model_folder):
    speaker, text, heard = tiny.speaker(), ex.sample_text("essay")[:300], []
    explorer = ex.Explorer(ex.wrap(speaker.hf_model, speaker.tokenizer, compile=False), "Brief.")
    explorer.wait()
    first = weakref.ref(explorer.model)
    explorer.observe(lambda change: heard.append(change.new), ["model", "text"])
    other = tiny.speaker(num_hidden_layers=3)  # which has the same name
    for model, expected in ((other, other), (str(model_folder), speaker)):
        explorer.model, explorer.text = model, text
        explorer.wait()
        assert (explorer.model, explorer.text) == (model, text)
        fresh = tiny.run(expected, ex.Sink(4, 60), text)
        np.testing.assert_allclose(explorer.trace.nll, fresh.nll, atol=1e-4)
    assert heard == [other, text, str(model_folder)]
    gc.collect()
    assert first() is None
    explorer.model = str(model_folder / "missing")
    with pytest.raises(ValueError, match="missing"):
        explorer.wait()
    assert explorer.model == str(model_folder)
    explorer.close()


def test_wait_raises_what_the_page_would_show(explorer):
    explorer.wait()
    explorer.policy = ex.SnapKV((8, 8, 9), 4)
    with pytest.raises(ValueError, match="layers"):
        explorer.wait()
    explorer.wait()
    assert explorer.policy == ex.Sink(4, 60)


def test_a_refusal_is_raised_unless_that_setting_was_set_again(explorer):
    def refuse():
        explorer.policy = ex.SnapKV((8, 8, 9), 4)
        assert explorer._worker.loop.wait(30)

    explorer.wait()
    refuse()
    explorer.compare_with = ex.Window(8)
    with pytest.raises(ValueError, match="layers"):
        explorer.wait()
    refuse()
    explorer.policy = ex.Sink(1, 7)
    explorer.wait()


def test_a_step_is_checked_against_the_policy_just_set():
    hf_model = tiny.build("gpt2", vocab_size=len(tiny.speaker().tokenizer))
    explorer = ex.Explorer(ex.wrap(hf_model, tiny.speaker().tokenizer), policy=ex.Dense())
    with pytest.raises(ValueError, match="from 0 to 255"):
        explorer.step = 300
    explorer.policy, explorer.step = ex.Sink(4, 50), 300
    explorer.wait()
    assert explorer.step == 300
    explorer.close()


@pytest.mark.slow
def test_python_ends_cleanly_while_the_model_works(model_folder):
    script = "import sys, time, explorer as ex; e = ex.Explorer(sys.argv[1]); e.step = 1100"
    assert (
        subprocess.run(
            [sys.executable, "-c", f"{script}; time.sleep(0.1)", model_folder]
        ).returncode
        == 0
    )


def test_a_loaded_models_dtype_cannot_be_changed():
    with pytest.raises(ValueError, match="was loaded in float32"):
        ex.Explorer(tiny.speaker(), dtype="bfloat16")


def test_runs_are_freed_with_the_last_view_and_come_back_when_asked_for(view):
    view.use("Window", 20).do("seek", 300).rest()
    runs = [weakref.ref(run.records) for run in view.explorer._worker._runs]
    gc.disable()
    try:
        view.do("close").rest()
        assert [run() for run in runs] == [None, None]
    finally:
        gc.enable()
    assert view.explorer.trace[300].cache_tokens == 24


def test_play_stops_when_no_view_speaks(view, monkeypatch):
    view.use("Mode", "Generate").until(lambda: view.parts["step"]["generated"])
    view.open = False
    monkeypatch.setattr(screen, "_UNSEEN_SECONDS", 0.2)
    assert view.explorer.screen._watch.wait(30)
    assert view.explorer._worker.loop.wait(30)
    assert not view.session.playhead.playing
    monkeypatch.undo()
    assert View(view.explorer).rest().parts["step"]["generated"]


def test_a_reload_gets_what_its_tab_kept_and_names_the_rest(monkeypatch):
    def reloaded():
        kept = {"settings": old.parts["settings"], "texts": old.parts["ownTexts"]}
        kept = json.loads(json.dumps(kept | {"step": 120, "head": [0, 2]}))
        views.append(View(ex.Explorer(tiny.speaker()), kept=kept))
        return views[-1].rest()

    first, essay = ex.Explorer(tiny.speaker()), ex.sample_text("essay")
    first.screen.launch = "alike"
    old = View(first).rest().upload("other.txt", b"Another text").upload("mine.txt", essay.encode())
    old.use("Policy", "SnapKV").use("Prompt", 99).use("Compare with", "TOVA").rest()
    views = [old]
    new = reloaded()
    new.assert_equals_fresh_run(tiny.speaker())
    assert new.session.setup == old.session.setup
    assert new.session.page_state.documents == old.session.page_state.documents
    assert (new.parts["step"]["index"], new.parts["restart"], new.error) == (120, [0, 2], "")

    monkeypatch.setattr(reloading, "_MOST_CHARACTERS", len(essay))
    old.do("fetch", "run").until(lambda: old.files)
    old.upload("run", next(iter(old.files.values()))).rest()
    assert reloaded().use("Policy", "Sink").error.splitlines() == [
        "other.txt was too long to be kept over the reload. Open it again.",
        "The saved run was not kept over the reload. Open it again.",
    ]
    for view in views:
        view.explorer.close()


@pytest.mark.parametrize(
    ("read", "text", "expected"),
    [
        (typed.whole, " 1,000 ", 1000),
        (typed.whole, "12\N{NARROW NO-BREAK SPACE}345", 12345),
        (typed.whole, "1.000", None),
        (typed.whole, "1,00", None),
        (typed.whole, "", None),
        (typed.real, "0,5", 0.5),
        (typed.real, "0,125", 0.125),
        (typed.real, "1e-3", 0.001),
        (typed.real, "1,000", None),
        (typed.wholes, "32,64,128; 256", [32, 64, 128, 256]),
        (typed.wholes, "256, 1,024", None),
        (typed.wholes, "256, 1,500", None),
    ],
)
def test_numbers_as_they_are_typed(read, text, expected):
    if expected is None:
        with pytest.raises(ValueError, match=r"^Window"):
            read("Window", text)
    else:
        assert read("Window", text) == expected
