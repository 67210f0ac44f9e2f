import subprocess
import sys
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import kaleido
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import explorer as ex
from tests import naive, tiny

IDS = tiny.ids(150)
VIEWS = ["attention", "sink_mass", "cache", "positions", "logits"]
POLICIES = [
    ex.Sink(2, 8),
    ex.Recompute(6),
    ex.H2O(4, 4),
    ex.SnapKV(9, 3),
    ex.AdaKV(9, 3),
    ex.DuoAttention([(1, 0)], 2, 5),
]
every_policy = pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: policy.label)


@cache
def traced(policy=POLICIES[0], length=40, family="llama"):
    return tiny.run(tiny.model(family), policy, IDS[:25], IDS[25:length]).trace


def indices(categories):
    return [int(each.split()[0]) for each in categories]


def spread(figure, name, field, size):
    """The heatmaps of this name as one [queries, keys] array, by stream index."""
    cells = np.full((size, size), np.nan)
    for part in figure.select_traces({"name": name}):
        cells[np.ix_(indices(part.y), indices(part.x))] = part[field]
    return cells


def joined(traces, field):
    return np.concatenate([each[field] for each in traces])


def test_the_map_is_stock_attention_of_the_128_queries_up_to_the_step():
    figure = ex.plot(traced(ex.Dense(), 150), "attention", layer=0, head=2, step=-11)
    stock = naive.stock(tiny.model().hf_model, IDS[:140], output_attentions=True).attentions
    cells = spread(figure, "attention", "customdata", 140)
    assert np.isnan(cells[:12]).all()
    assert_allclose(np.nan_to_num(cells[12:]), stock[0][0, 2, 12:], atol=1e-4)
    assert_allclose(10 ** spread(figure, "attention", "z", 140), cells, rtol=1e-4)
    assert indices(figure.data[0].x) == [0, 1, 2, 3]


@every_policy
def test_each_earlier_key_has_its_attention_or_is_evicted(policy):
    trace = traced(policy)
    figure = ex.plot(trace, "attention", layer=1, head=3)
    expected = np.full((40, 40), np.nan)
    for step in trace:
        real = step.origins[1, 3] >= 0
        expected[step.index, step.origins[1, 3, real]] = step.attention[1, 3, real]
    assert_allclose(spread(figure, "attention", "customdata", 40), expected, rtol=1e-4)
    assert_array_equal(spread(figure, "evicted", "z", 40) == 1, np.tril(np.isnan(expected)))


def test_a_long_stream_keeps_its_first_tokens_in_the_map_and_skips_the_gap():
    figure = ex.plot(traced(ex.Window(8), 150), "attention")
    assert indices(joined(figure.select_traces({"name": "attention"}), "x")) == [
        *range(4),
        *range(22 - 8, 150),
    ]
    assert (spread(figure, "evicted", "z", 150)[22:, :4] == 1).all()


@every_policy
def test_cache_and_positions_show_the_steps_keys(policy):
    trace = traced(policy)
    step, where = trace[33], {"layer": 1, "head": 3, "step": 33}
    real = (1, 3, step.origins[1, 3] >= 0)
    facts = np.c_[: real[2].sum(), step.origins[real], step.positions[real]]
    figure = ex.plot(trace, "cache", **where)
    for row, values in enumerate([step.attention, step.key_norms, step.value_norms], 1):
        bars = list(figure.select_traces(row=row))
        assert_array_equal(joined(bars, "y"), values[real])
        assert_array_equal(joined(bars, "customdata"), facts)
    assert joined(bars, "hovertext").tolist() == [
        trace[at].label.replace("<", "&lt;").replace(">", "&gt;") for at in facts[:, 1]
    ]
    gaps, *points = ex.plot(trace, "positions", **where).data
    assert_array_equal(np.c_[joined(points, "x"), joined(points, "y")], facts[:, 1:])
    shaded = [at for at in range(34) if (abs(at - gaps.x) < gaps.width / 2).any()]
    assert shaded == sorted({*range(34)} - {*facts[:, 1]})


def test_keys_are_named_and_coloured_as_on_the_page():
    css = (Path(ex.__file__).parent / "app/static/style.css").read_text(encoding="utf-8")
    evicted, sink, window, query = ex.plot(traced(), "positions").data
    assert [[*sink.x], [*window.x], [*query.x]] == [[0, 1], [*range(31, 39)], [39]]
    for kind in (evicted, sink, window):
        assert f"--sx-{kind.name}: {kind.marker.color.lower()};" in css


def test_sink_mass_names_a_hybrids_own_layers():
    trace = traced(family="lfm2")
    own, mean, grid = ex.plot(trace, "sink_mass", layer=3, head=2, step=30).data
    on_sinks = np.array([step.attention[..., :2].sum(-1) for step in trace[:31]])
    assert_allclose(own.y, on_sinks[:, 1, 2], atol=1e-5)
    assert_allclose(mean.y, on_sinks.mean((1, 2)), atol=1e-5)
    assert_allclose(grid.z, on_sinks[30].T, atol=1e-5)
    assert grid.x == ("1", "3")
    assert [each.name for each in ex.plot(trace, "logits", layer=[3]).data][:1] == ["Layer 3"]
    with pytest.raises(ValueError, match="layer 2 has no attention"):
        ex.plot(trace, "cache", layer=2)


def test_sink_mass_outlives_attention_and_a_long_run_is_averaged():
    trace = tiny.run(tiny.model(), ex.Sink(2, 8), tiny.ids(1501), memory_mb=0).trace
    mean = ex.plot(trace, "sink_mass").data[1]
    assert_allclose(
        mean.y[[10, -1]], [trace.sink_mass[20:22].mean(), trace.sink_mass[-1].mean()], 1e-5
    )
    assert mean.x[[10, -1]].tolist() == [21, 1500]
    assert indices(ex.plot(trace, "attention").data[0].y) == [1500]
    for view in set(VIEWS) - {"sink_mass"}:
        with pytest.raises(ValueError, match=r"step \d is no longer kept.*memory_mb"):
            ex.plot(trace, view, step=5)


def test_logits_are_stocks_up_to_a_constant_in_each_row():
    stock = naive.stock(tiny.model().hf_model, IDS[:16], output_attentions=True).attentions
    panels = ex.plot(traced(ex.Dense()), "logits").data
    for panel, logs in zip(panels, torch.cat(stock).log().mean(1), strict=True):
        expected = (logs - logs[:, :1]).nan_to_num(neginf=np.nan)
        assert_allclose(panel.z - panel.z[:, :1], expected, atol=1e-3)


def test_logits_average_only_the_heads_that_hold_a_key():
    duo = traced(POLICIES[-1])
    cells, step = ex.plot(duo, "logits", layer=1, step=20).data[0].z, duo[20]
    assert_allclose(cells[20, 5], step.attention_logits[1, :2, 5].mean(), rtol=1e-5)
    assert_allclose(cells[20, 20], step.attention_logits[1, :, -1].mean(), rtol=1e-5)
    evicted = spread(ex.plot(duo, "logits", layer=0, step=20), "evicted", "z", 21)
    assert np.flatnonzero(evicted[20] == 1).tolist() == [*range(2, 15)]


@pytest.mark.parametrize(
    ("view", "options", "words"),
    [
        ("map", {}, "view must be one of 'attention'"),
        ("logits", {"head": 0}, "takes no head"),
        ("logits", {"step": 128}, "step must be below 128"),
        ("logits", {"layer": []}, "at least one layer"),
        ("logits", {"layer": [0, 2]}, "layer must be"),
        ("cache", {"layer": [0]}, "layer must be"),
        ("cache", {"head": 4}, "head must be"),
        ("attention", {"step": 150}, "step must be"),
        ("attention", {"heads": 1}, "no argument 'heads'"),
    ],
)
def test_bad_arguments_are_named(view, options, words):
    with pytest.raises(ValueError, match=words):
        ex.plot(traced(ex.Dense(), 150), view, **options)


def test_only_a_trace_with_steps_is_drawn():
    stream = ex.Stream(tiny.model())
    for wrong in (stream, stream.trace):
        with pytest.raises(ValueError, match="trace must be a Trace with at least one step"):
            ex.plot(wrong, "cache")


def test_saved_runs_are_drawn_alike_with_no_torch_or_widgets(tmp_path):
    trace = traced(POLICIES[4])
    trace.save(new := tmp_path / "run.sinktrace")
    script = f"""
import sys, explorer as ex
for view in {VIEWS}:
    ex.plot(ex.open_trace(sys.argv[2]), view)
    print(ex.plot(ex.open_trace(sys.argv[1]), view).to_json())
assert not {{"torch", "ipywidgets"}} & set(sys.modules)
"""
    old = Path(__file__).parent / "fixtures" / "format-1.sinktrace"
    printed = subprocess.check_output([sys.executable, "-c", script, new, old], text=True)
    assert printed.splitlines() == [ex.plot(trace, view).to_json() for view in VIEWS]


@pytest.mark.slow
def test_svg_and_pdf_are_written_offline_and_a_users_text_stays_text(tmp_path):
    tokens = ["<b>x</b>", "$a_b$", "&amp;"]
    trace = tiny.run(tiny.model(), ex.Sink(1, 3), [3, 4, 5] * 3).trace
    trace.records.label = lambda token: tokens[token % 3]
    jobs = [{"fig": ex.plot(trace, view), "path": tmp_path / f"{view}.svg"} for view in VIEWS]
    jobs.append({"fig": jobs[0]["fig"], "path": tmp_path / "attention.pdf"})
    kaleido.write_fig_from_object_sync(jobs, kopts={"mathjax": False}, cancel_on_error=True)
    assert (tmp_path / "attention.pdf").read_bytes().startswith(b"%PDF")
    for view in ("attention", "cache", "logits"):
        text = "".join(ElementTree.parse(tmp_path / f"{view}.svg").getroot().itertext())
        assert [token for token in tokens if token not in text] == []
