import io
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import explorer as ex
from explorer.app.state import watchdog
from tests import own, tiny
from tests.test_saved_runs import FIXTURE

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def test_an_own_policy_runs_live_with_controls_from_its_fields(show):
    view = show(own.Loud(24, 4))
    assert ["Loud", "Loud", "Your own"] in view.control("Policy")["options"]
    view.use("Capacity", 20).use("Decay", 0.5)
    stream = view.assert_equals_fresh_run(tiny.speaker())
    assert stream.policy == own.Loud(20, 4, decay=0.5)
    assert view.parts["run"]["summary"].startswith("Keeps the tokens")
    row, head = view.rows[198], tuple(view.parts["restart"])
    assert_allclose(row["scores"], stream.trace[198].scores[head], atol=1e-4)
    assert row["origins"][row["stays"] > 0].tolist() == stream.last.origins[head][:-1].tolist()

    view.use("Policy", "Sink")
    view.rest().use("Policy", "Loud")
    assert view.rest().session.setup.policy == stream.policy


def test_bits_and_sharing_stand_beside_any_policy(show):
    view = show(own.Loud(24, 2))
    plain = view.parts["step"]["cacheBytes"]
    view.use("More").use("Format", "4 bits").use("Share", "between heads").use(
        "Safeguard", 0.5
    ).use("Less")
    stream = view.assert_equals_fresh_run(tiny.speaker())
    assert stream.policy == ex.Quantized(ex.Adaptive(own.Loud(24, 2), 0.5), 4)
    assert view.parts["step"]["cacheBytes"] == plain * 6 // 32
    view.use("Policy", "Sink")
    assert view.assert_equals_fresh_run(tiny.speaker()).policy == ex.Quantized(ex.Sink(4, 20), 4)
    assert "policy.share" not in view.use("More").controls()


def test_one_slider_sets_the_share_of_full_heads(show):
    view = show(ex.DuoAttention([(0, 1)], 2, 9))
    assert (view.control("Full heads")["value"], view.parts["run"]["fullHeads"]) == (0.25, [[0, 1]])
    view.use("Full heads", 0.5)
    view.assert_equals_fresh_run(tiny.speaker())
    found = ex.retrieval_heads(tiny.speaker())
    assert list(map(tuple, view.parts["run"]["fullHeads"])) == found.top(0.5)
    assert view.parts["run"]["headScores"] == found.scores.tolist()


def test_plain_fields_get_plain_controls(show):
    @dataclass(frozen=True)
    class Plain(own.Loud):
        count: int = 3
        on: bool = True
        word: str = "a"
        bound: float | None = None
        then: object = abs

    view = show(Plain(16, bound=0.5))
    for name, value in (("count", -2), ("on", False), ("word", "<b>"), ("bound", 7.5)):
        view.use(name.capitalize(), value)
    assert view.rest().session.setup.policy == Plain(16, count=-2, on=False, word="<b>", bound=7.5)
    view.explorer.policy = Plain(16)
    names = [x["label"] for id, x in view.rest().controls().items() if ".Plain." in id]
    assert names == ["Capacity", "Protected", "When", "Decay", "Count", "On", "Word"]


def define(sign, usual):
    @dataclass(frozen=True)
    class Edited(ex.Scorer):
        weight: float = usual

        def score(self, view):
            return view.values.norm(dim=-1) * self.weight / sign if sign else view.nothing

    return Edited


def test_a_class_that_is_defined_again_replaces_the_one_on_show(show):
    view = show(define(1, 1.0)(16, 2))
    before = view.rows[199]["origins"]
    broken = define(0, 1.0)
    view.explorer._after_user_code()
    error = view.error
    assert error.startswith(f"{broken(16, 2).label}, layer 0: score raised AttributeError")
    assert "view.nothing" in error
    assert view.parts["status"]["stale"]

    view.use("Capacity", 12)  # which must not quietly bring the first definition back
    assert view.error.startswith(broken(12, 2).label)

    mended = define(-1, 2.0)
    view.explorer._after_user_code()
    assert view.assert_equals_fresh_run(tiny.speaker()).policy == mended(12, 2)
    assert not view.parts["status"]["error"]
    assert not np.array_equal(view.rows[199]["origins"], before)


def test_a_definition_that_refuses_the_settings_runs_once_they_suit_it(show):
    view = show(define(1, 1.0)(16, weight=5.0))
    bounded = define(-1, ex.knob(1.0, "Weight", most=2))
    view.explorer._after_user_code()
    view.rest().use("Capacity", 12)
    assert "The new definition of Edited refuses these settings: weight must be" in view.error
    assert view.do("step", 1).rest().parts["status"]["stale"]
    view.use("Weight", 2)
    assert view.assert_equals_fresh_run(tiny.speaker()).policy == bounded(12, weight=2)
    assert not view.parts["status"]["error"]


def test_a_call_that_does_not_return_is_stopped_or_named(show, monkeypatch):
    def spin(_):
        while True:
            pass

    monkeypatch.setattr(watchdog, "PATIENCE", 0.3)
    monkeypatch.setattr(watchdog, "_GRACE", 0.3)
    view, released = show(), threading.Lock()
    view.explorer.policy = own.scorer(spin, capacity=9)
    assert "did not return, and was stopped" in view.error
    assert view.assert_equals_fresh_run(tiny.speaker()).policy == ex.Sink(4, 60)

    with released:
        view.explorer.policy = own.scorer(lambda _: released.acquire(), capacity=9)
        with pytest.raises(ValueError, match=r"cannot be stopped.*restart the kernel"):
            view.explorer.wait()
    view.assert_equals_fresh_run(tiny.speaker())


def test_an_older_class_that_is_given_on_purpose_is_not_replaced(show):
    older, _newer = define(1, 1.0), define(-1, 1.0)
    view = show(older(16))
    view.explorer._after_user_code()
    assert view.assert_equals_fresh_run(tiny.speaker()).policy == older(16)


def test_a_study_takes_the_policy_on_show(show):
    view = show(own.Loud(24, 4))
    view.use("Tab", "Studies").use("Study", "Compare").use("Tokens", 60).use("Run study")
    labels = [row[0] for row in view.rest().parts["study"]["rows"]]
    assert labels[-2:] == ["Recompute(24)", "Loud(24, protected=4)"]


def test_a_saved_run_never_takes_a_users_class_for_a_built_in_one(show):
    view, file = show(), io.BytesIO()
    mine = own.scorer(lambda view: view.keys[..., 0], "Knorm", capacity=6)
    view.explorer.policy = mine
    view.rest().do("fetch", "run")
    file.write(view.rest().files["run.sinktrace"])
    view.explorer.policy = ex.Sink()
    view.upload("run.sinktrace", file.getvalue())
    [control] = view.rest().controls("policy").values()
    assert (control["kind"], control["value"]) == ("label", "Knorm(6)")


@pytest.mark.parametrize(
    ("name", "label"), [("format-1-own-policy", "Fading"), ("format-2", "Loud")]
)
def test_a_run_replays_where_its_class_is_unknown(name, label, tmp_path):
    code = """
import sys, explorer as ex
from tests.app.view import View
trace = ex.open_trace(sys.argv[1])
view = View(ex.Explorer(trace=trace)).rest()
assert len(view.rows) == len(trace) and "scores" in view.rows[6] and "torch" not in sys.modules
ex.export_html(trace, sys.argv[2])
print(view.parts["run"]["policy"])
"""
    command = [sys.executable, "-c", code, FIXTURE.with_stem(name), tmp_path / "run.html"]
    assert label in subprocess.check_output(command, text=True, cwd=FIXTURE.parents[2], timeout=120)
    assert label in (tmp_path / "run.html").read_text(encoding="utf-8")
