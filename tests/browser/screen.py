"""Reading the screen as a user would, and checking it against a Stream."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from playwright.sync_api import expect

from explorer.bench.driver import STORE, until

CURVES = "document.querySelector('.sx-charts .sx-plot').data"
PANELS = ["tiles", "text", "map", "heads", "charts", "cache", "positions"]


def read(page, expression):
    return page.evaluate(f"((s) => {expression})({STORE})")


def open_notebook(page, url):
    page.goto(url)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
    )


def choose(page, name, option):
    picker = page.locator(".widget-dropdown:visible").filter(has=page.get_by_text(name, exact=True))
    picker.locator("select").select_option(label=option)


def looks(page, names=PANELS):
    """What each panel holds now: its pixels, or its markup."""
    script = """(names) => names.map((name) => {
        const panel = document.querySelector(`.sx-${name}`);
        return panel.querySelector("canvas")?.toDataURL() ?? panel.innerHTML;
    })"""
    return page.evaluate(script, names)


def assert_all_change(page, before, names=PANELS):
    script = """([names, before]) => names.every((name, i) => {
        const panel = document.querySelector(`.sx-${name}`);
        return (panel.querySelector("canvas")?.toDataURL() ?? panel.innerHTML) !== before[i];
    })"""
    page.wait_for_function(script, arg=[names, before], polling=200)


def tooltip(page):
    tip = page.get_by_role("tooltip")
    expect(tip).to_be_visible()
    return dict(
        zip(tip.locator("dt").all_inner_texts(), tip.locator("dd").all_inner_texts(), strict=True)
    )


def assert_shows(page, trace):
    """The playhead's step as drawn: the map's rows, the figures, the tooltip and the chart."""
    index, layer, head = read(page, "[s.step.index, s.layer, s.head]")
    step = trace[index]
    for row in read(
        page,
        "[...s.rows.values()]"
        ".map((r) => [r.index, [...r.origins], [...r.positions], [...r.attention]])",
    ):
        assert row[1] == trace[row[0]].origins[layer, head].tolist()
        assert row[2] == trace[row[0]].positions[layer, head].tolist()
        assert_allclose(row[3], trace[row[0]].attention[layer, head], atol=1e-3)
    assert_allclose(read(page, "[...s.step.sinkMass]"), step.sink_mass.ravel(), atol=1e-3)
    assert float(page.locator(".sx-tile-mass b").inner_text()[:-1]) == pytest.approx(
        100 * step.sink_mass.mean(), abs=0.6
    )
    expect(page.locator(".sx-tile-cache b")).to_have_text(f"{step.cache_tokens} tokens")

    origin = int(step.origins[layer, head, -3])
    page.locator(f'.sx-text [data-index="{origin}"]').hover()
    until(page, f"s.pointed === {origin}")
    shown = tooltip(page)
    assert int(shown["position id"]) == step.positions[layer, head, -3]
    for name, values in (
        ("attention", step.attention),
        ("logit", step.attention_logits),
        ("key norm", step.key_norms),
        ("value norm", step.value_norms),
    ):
        assert float(shown[name]) == pytest.approx(values[layer, head, -3], rel=5e-3, abs=1e-3)
    page.mouse.move(0, 0)
    until(page, "s.pointed === null")

    until(page, f"{CURVES}?.[0].x.at(-1) === {index}")
    loss = read(
        page,
        f"{CURVES}.find((c) => c.name === 'this run').y.at(-1)",
    )
    assert loss == pytest.approx(trace.nll[index - 16 : index].mean(), abs=1e-3)


def assert_map_pixels(page, step):
    """By slot, the newest row's darkness must rank its keys as their attention does."""
    layer, head = read(page, "[s.layer, s.head]")
    before = looks(page, ["map"])
    page.get_by_label("Keys by").select_option(label="cache slot")
    assert_all_change(page, before, ["map"])
    attention = step.attention[layer, head]
    script = """() => {
        const pen = document.querySelector(".sx-map canvas").getContext("2d");
        return [...pen.getImageData(104, pen.canvas.height - 68, pen.canvas.width - 166, 1).data];
    }"""
    green = np.array(page.evaluate(script))[1::4]
    sinks = read(page, "s.run.sinks")
    start, window = sinks * max(12, len(green) / len(attention)), attention[sinks:]
    centres = start + (np.arange(len(window)) + 0.5) * (len(green) - start) / len(window)
    assert np.corrcoef(green[centres.astype(int)], np.log(window.clip(1e-4)))[0, 1] < -0.95
    page.get_by_label("Keys by").select_option(label="stream index")
