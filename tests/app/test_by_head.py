"""A policy with a budget for each head, wherever the page takes a policy."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

import explorer as ex
from explorer.app.serve.python_code import python_code
from explorer.app.state import reloading
from tests import tiny
from tests.app.view import View

CAPACITIES = [[8, 40], [24, 16]]


def fresh(view, policy):
    ids = tiny.speaker().tokenizer(ex.sample_text())["input_ids"][: view.parts["step"]["index"] + 1]
    return tiny.run(tiny.speaker(), policy, ids[:160], ids[160:]).trace


@pytest.mark.parametrize(
    ("kind", "fact", "values"),
    [
        (ex.H2O, "protected", [4, 20, 12, 8]),
        (ex.SnapKV, "protected", [2, 10, 6, 4]),
        (ex.RKV, "period", [4, 20, 12, 8]),
        (ex.Sink, "protected", [0, 0, 0, 0]),
    ],
)
def test_it_is_shown_copied_saved_and_kept_over_a_reload(show, kind, fact, values):
    policy = ex.PerHead(kind, CAPACITIES)
    view = show(policy).use("More").rest()
    trace = fresh(view, policy)
    view.assert_shows(trace)
    held = (trace[-1].origins[:, ::2] >= 0).sum(-1) - 1  # less the token's own key
    assert view.parts["step"]["heldKeys"].tolist() == held.ravel().tolist()
    assert [head[fact] for layer in view.parts["run"]["byHead"] for head in layer] == values

    names = {"model": tiny.speaker()}
    exec(python_code(view.session), names)
    assert np.allclose(names["stream"].nll, trace.nll, atol=1e-3)

    kept = {"settings": reloading.settings_of(view.session), "texts": []}
    reloaded = View(ex.Explorer(tiny.speaker()), kept).rest()
    reloaded.assert_shows(trace)
    reloaded.explorer.close()

    view.do("fetch", "run").use("Policy", "Dense").upload("run.sinktrace", *view.files.values())
    assert view.rest().control("Policy")["value"] == "PerHead"
    assert view.parts["step"]["heldKeys"].tolist() == held.ravel().tolist()


def test_its_file_opens_whatever_the_order_of_its_keys(view, tmp_path):
    policy = ex.PerHead(ex.H2O, CAPACITIES)
    policy.save(tmp_path / "policy.json")
    backwards = dict(reversed(json.loads((tmp_path / "policy.json").read_text()).items()))
    view.upload("policy.json", json.dumps(backwards, indent=4).encode("utf-16"))
    assert view.rest().parts["run"]["policy"] == policy.label
    names = {"model": tiny.speaker()}
    exec(python_code(view.session), names)
    assert names["stream"].policy == policy


def test_it_follows_a_new_definition_of_its_class_and_is_compared_as_it_is(show):
    def defined(sign):
        @dataclass(frozen=True)
        class Aged(ex.Scorer):
            def score(self, view):
                return sign * view.origins.float()

        return Aged

    view = show(ex.PerHead(defined(1), CAPACITIES))
    oldest_first = ex.PerHead(defined(-1), CAPACITIES)
    with view.session.changing():
        view.session.begin_epoch()
    view.rest().assert_shows(fresh(view, oldest_first))

    view.use("Tab", "Studies").use("Study", "Compare").use("Recompute", False).use("Tokens", 80)
    labels = [row[0] for row in view.use("Run study").rest().parts["study"]["rows"]]
    assert {oldest_first.label, "Sink(4, 18)"} < set(labels)


def test_the_pages_limit_holds_for_the_largest_head(show, monkeypatch):
    monkeypatch.setattr("explorer.app.state.run.MOST_KEYS", 41)
    view = show(ex.Pinned(ex.PerHead(ex.H2O, CAPACITIES), [2, 3]))
    assert "would hold 42 tokens" in str(view.parts)
