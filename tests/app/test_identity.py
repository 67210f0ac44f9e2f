"""A result is current only while all that it depends on is known to be the same."""

import functools
import json
import sys

import pytest
import torch
from numpy.testing import assert_allclose

import explorer as ex
from explorer.app.state.fingerprint import fingerprint_of
from explorer.app.state.request import StudyRequest
from tests import own, tiny

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
TEXT = ex.sample_text()[:240]
SIGN = 1


@pytest.fixture
def model():
    """A speaker that a test may change."""
    tokenizer = tiny.speaker().tokenizer
    return ex.wrap(tiny.build(vocab_size=len(tokenizer)), tokenizer, compile=False)


def flip_sign(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "SIGN", -1)


def hook_that_reads_a_constant(mlp):
    mlp.register_forward_hook(lambda _, __, output: SIGN * output)


def forward_that_reads_a_constant(mlp):
    forward = mlp.forward
    mlp.forward = functools.wraps(forward)(lambda states: SIGN * forward(states))


@pytest.mark.parametrize(
    ("before", "change"),
    [
        (None, lambda mlp: mlp.register_forward_hook(lambda _, __, output: -output)),
        (None, lambda mlp: mlp.down_proj.weight.detach().neg_()),
        (None, lambda mlp: mlp.down_proj.weight.data.neg_()),
        (hook_that_reads_a_constant, None),
        (forward_that_reads_a_constant, None),
    ],
    ids=["hook", "weight", "weight.data", "a hook's constant", "a forward's constant"],
)
def test_a_change_to_the_model_reaches_runs_baselines_and_studies(
    show, model, monkeypatch, before, change
):
    mlp = model.hf_model.model.layers[0].mlp
    if before:
        before(mlp)
    view = show(ex.Sink(2, 9), model, text=TEXT).use("Window", 12).rest()
    view.use("Tab", "Studies").use("Study", "Eviction cost").use("Run study").rest()
    old = view.explorer.trace.nll
    assert not view.parts["studies"]["outdated"]

    change(mlp) if change else flip_sign(monkeypatch)
    view.explorer.wait()
    assert view.rest().parts["studies"]["outdated"]
    assert abs(view.explorer.trace.nll - old).max() > 0.1
    stream = view.use("Tab", "Live").use("Window", 9).assert_equals_fresh_run(model)
    assert_allclose(view.explorer.trace.nll, stream.nll, atol=1e-4)
    dense = tiny.run(model, ex.Dense(), TEXT).nll
    assert_allclose(view.session.shown.main.baselines()["dense"][1:], dense, atol=1e-4)


def test_a_slider_brings_back_no_old_run_even_if_no_cell_has_ended(show, model, monkeypatch):
    view = show(own.scorer(lambda view: SIGN * view.keys[..., 0], capacity=9), model, text=TEXT)
    view.use("Capacity", 12).rest()
    flip_sign(monkeypatch)
    view.use("Capacity", 9).assert_equals_fresh_run(model)

    view.use("Policy", "Window").rest().use("Window", 12).rest()
    hook_that_reads_a_constant(model.hf_model.model.layers[0].mlp)
    view.use("Window", 9).assert_equals_fresh_run(model)


def test_wait_follows_a_policys_constant_and_keeps_the_run_beside_it(show, monkeypatch):
    policy = own.scorer(lambda view: SIGN * view.keys[..., 0], capacity=9)
    view = show(text=TEXT)
    view.explorer.compare_with = policy
    view.rest()
    trace, old = view.explorer.trace, view.beside.rows[40]["origins"].tolist()
    flip_sign(monkeypatch)
    view.explorer.wait()
    view.assert_equals_fresh_run(tiny.speaker())
    assert view.beside.rows[40]["origins"].tolist() != old
    assert view.explorer.trace is trace


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma2", "qwen3_5", "mixtral"])
def test_only_a_users_code_makes_a_model_unverifiable(family):
    model = tiny.model(family)
    assert not fingerprint_of(model).runs_user_code
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert fingerprint_of(model).runs_user_code


def test_a_study_is_outdated_by_the_users_code_only_if_it_ran_some(show):
    view = show(own.Loud(9), text=TEXT).use("Tab", "Studies")
    view.use("Study", "Eviction cost").use("Run study").rest()
    view.use("Study", "Sweep").use("Window sizes", "8").use("Run study").rest()
    view.explorer.wait()
    assert not view.rest().parts["studies"]["outdated"]
    assert view.use("Study", "Eviction cost").rest().parts["studies"]["outdated"]


def test_a_model_that_can_no_longer_run_leaves_its_results_faded(show, model):
    view = show(model=model, text=TEXT)
    hook = model.hf_model.model.layers[0].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ValueError, match="division by zero"):
        view.explorer.wait()
    assert "division by zero" in view.use("Window", 9).error
    assert view.parts["status"]["stale"] and not view.parts["plan"]
    never_ran = show(model=model, text=TEXT)
    assert "because the run failed" in never_ran.rest().session.study_hindrance
    hook.remove()
    view.explorer.wait()
    view.assert_equals_fresh_run(model)
    assert not view.error


def test_hidden_states_are_not_shown_for_a_run_that_cannot_be_repeated(show):
    view = show(own.scorer(lambda view: torch.rand(view.origins.shape), capacity=9), text=TEXT)
    assert view.use("Tab", "Sink tokens").rest().parts["sinks"]["hiddenSizes"] is None
    assert "kept other tokens when the text was read again" in view.parts["run"]["notes"][-1]
    view.explorer.policy = own.Loud(9)
    assert view.rest().parts["sinks"]["hiddenSizes"] is not None


def test_a_winner_of_choose_opens_on_the_longest_row_that_was_studied(show):
    rows = [TEXT[:100], ex.sample_text("essay")[:300]]
    data = "\n".join(f'{{"text": "{" ".join(each.split())}"}}' for each in rows).encode()
    view = show(text=None).use("Tab", "Studies").upload("rows.jsonl", data)
    for name, ticked in view.session.studies.ticks("policies", view.session.setup).items():
        view.do("use", f"policies.{name}", ticked and name == "Sink")
    view.use("Budgets in MB", "5 kB").use("Run study").rest()
    view.do("candidate", view.parts["study"]["rows"][1][0])
    assert view.assert_equals_fresh_run(tiny.speaker()).trace.text == " ".join(rows[1].split())
    assert not view.use("Tab", "Studies").rest().parts["studies"]["outdated"]


def test_a_choice_that_is_cancelled_is_marked_as_stopped_and_has_no_winner(show, monkeypatch):
    def cancelled_after_two(request, model, progress, show_finding):
        def note(finding):
            show_finding(finding)
            if "after 2 of" in finding.summary:
                view.session.studies.cancel()

        run(request, model, progress, note)

    run = StudyRequest.run
    story = ex.sample_text().split()
    monkeypatch.setattr(StudyRequest, "run", cancelled_after_two)
    rows = [json.dumps({"text": " ".join(story[at : at + 30])}) for at in range(0, 180, 30)]
    view = show(text=None).use("Tab", "Studies").upload("rows.jsonl", "\n".join(rows).encode())
    study = view.use("Budgets in MB", "3 kB").use("Run study").rest().parts["study"]
    standings = [row[study["columns"].index("standing")] for row in study["rows"]]
    assert set(standings[1:]) == {"stopped"}
    assert "stopped after 2 of 6 texts, so there is no winner" in str(study)
