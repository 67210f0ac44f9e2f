"""Side by side, all heads, sink tokens, and steps that must be recomputed."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, press, set_slider, settled, until
from tests import naive_views, tiny
from tests.browser import screen
from tests.browser.screen import fresh, panel, read


def record(page, name):
    plain = "(_, x) => (ArrayBuffer.isView(x) ? [...x] : x)"
    return json.loads(read(page, f"JSON.stringify(s.{name}, {plain})"))


def marked(page, look, second):
    tokens = panel(page, "text", second).locator(f"[data-index]{look}")
    return set(tokens.evaluate_all("(all) => all.map((e) => +e.dataset.index)"))


@pytest.mark.main_path
def test_two_policies_read_side_by_side(lab):
    page = lab.show()
    choose(page, "Compare with", "H2O")
    set_slider(page, "Window, second policy", 8)
    choose(page, "Head", "2")
    press(page, "Step")
    settled(page, "s.beside.run?.policy === 'H2O(32, 8)' && s.step.index === 200")
    traces = [fresh(page, policy) for policy in (ex.Sink(4, 60), ex.H2O(32, 8))]
    for second in (False, True):
        own, other = traces[second], traces[not second]
        screen.assert_shows(page, own, second)
        screen.assert_map_pixels(page, own[-1], second)
        assert marked(page, ":not(.sx-is-evicted)", second) == set(own[-1].origins[1, 2])
        gain, coloured = (
            np.append(0, other.nll - own.nll),
            marked(page, ":not(.sx-level-0)", second),
        )
        assert set(np.flatnonzero(gain > 0.05)) <= coloured <= set(np.flatnonzero(gain > 0))
        assert coloured
        perplexity = read(page, f"{'s.beside' if second else 's'}.step.perplexity")
        assert perplexity == pytest.approx(np.exp(own.nll[41:].mean()), rel=1e-3)
    left, right = (panel(page, "map", second).bounding_box() for second in (False, True))
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]

    press(page, "Generate")
    choose(page, "Speed", "60 tokens/s")
    until(page, "s.status.mode === 'Generate' && s.step.index > 80")
    press(page, "Pause")
    settled(page, "!s.status.playing")
    prompt, texts = page.get_by_role("textbox", name="Prompt").input_value(), []
    for second, policy in enumerate((ex.Sink(4, 60), ex.H2O(32, 8))):
        stream = tiny.run(tiny.speaker(), policy, prompt)
        tiny.written(
            stream, read(page, "s.step.index") + 1 - len(stream), ex.Sample(0.8, 40, seed=0)
        )
        screen.assert_shows(page, stream.trace, bool(second))
        texts.append(stream.trace.text)
    assert texts[0] != texts[1]


def test_all_heads_and_the_sink_tokens_of_a_real_model(lab):
    page = lab.show(model="tiny.real()")
    trace = fresh(page, ex.Sink(4, 60), tiny.real())
    press(page, "All heads")
    settled(page, "s.gallery?.copying")
    expect(page.locator(".sx-thumbnail")).to_have_count(270)
    for order, figure in (
        ("sink mass", "sinkMass"),
        ("how far back they look", "lookBack"),
        ("copying score", "copying"),
    ):
        choose(page, "Sort by", order)
        settled(page, f"s.gallery.order === '{order}'")
        gallery = record(page, "gallery")
        assert gallery[figure] == sorted(gallery[figure], reverse=True)
    naive_views.assert_gallery(gallery, trace, 199, 4, slice(0, 270, 90))
    layer, head = divmod(gallery["heads"][0], 9)
    assert [(layer, head // 3)] == ex.retrieval_heads(tiny.real()).top(1 / 90)
    first = page.locator(".sx-thumbnail").first
    pixels = first.locator("canvas").evaluate(
        "(c) => [...c.getContext('2d').getImageData(0, 0, 32, 32).data]"
    )
    levels, pixels = np.array(gallery["levels"][:1024]), np.reshape(pixels, (1024, 4))
    assert ((pixels[:, 3] > 0) == (levels > 0)).all()
    assert np.corrcoef(pixels[levels > 0, 1], levels[levels > 0])[0, 1] < -0.98
    first.click()
    settled(page, f"s.status.tab === 'Live' && s.layer === {layer} && s.head === {head}")

    press(page, "Sink tokens")
    settled(page, "s.sinks?.hiddenSizes")
    naive_views.assert_sinks(record(page, "sinks"), trace, 199)
    expect(page.locator(".sx-sinks tr").nth(1).locator("td").nth(1)).to_have_text("0")
    assert "hidden state, against each layer's median" in screen.written(page, "sinks")
    page.locator(".sx-sinks canvas").hover(position={"x": 33, "y": 220})
    shown = screen.tooltip(page)
    stock = naive_views.hidden_sizes(tiny.real(), trace.token_ids[:1])
    assert float(shown["hidden state"]) == pytest.approx(stock[int(shown["layer"]), 0], rel=1e-3)


def test_the_start_of_a_dense_run_is_recomputed(lab):
    page = lab.show("policy=ex.Dense(), memory_mb=4")
    screen.seek(page, 1148)
    assert lab.ask("explorer.trace[600].has_attention") == "False"
    press(page, "Reset")
    settled(page, "s.step.index === 0 && s.rows.has(0)")
    screen.seek(page, 300)
    settled(page, "s.rows.size === 128")
    screen.assert_shows(page, fresh(page, ex.Dense()))
    press(page, "Play")
    until(page, "s.step.index > 320 && s.rows.size === 128")


def test_a_large_models_map_is_full_and_its_grid_usable(lab):
    sizes = {"num_hidden_layers": 80, "num_attention_heads": 64, "hidden_size": 64, "head_dim": 2}
    page = lab.show(
        "ex.sample_text()[:640], ex.Sink(4, 1020), memory_mb=16", f"tiny.speaker(**{sizes})"
    )
    assert lab.ask("len(explorer.trace.records.details) < 10") == "True"
    trace = fresh(page, ex.Sink(4, 1020), tiny.speaker(**sizes), text=ex.sample_text()[:640])
    screen.assert_shows(page, trace)
    grid = page.locator(".sx-heads canvas")
    grid.click(position={"x": 44 + 8 * 70.5, "y": 2 + 8 * 50.5})
    settled(page, "s.layer === 70 && s.head === 50 && s.rows.size === 128")
    screen.assert_shows(page, trace)


def test_logits_with_large_offsets_can_be_read(lab):
    page = lab.show(model="tiny.real(tiny.PYTHIA)")
    choose(page, "Layer", "5")
    choose(page, "Show", "logits")
    settled(page, "s.layer === 5")
    expect(panel(page, "map")).to_contain_text("relative to its largest")
    steps = fresh(page, ex.Sink(4, 60), tiny.real(tiny.PYTHIA))[-128:]
    logits = [step.attention_logits[5, 0] for step in steps]
    widest = max(np.ptp(row) for row in logits)
    assert np.ptp([row.max() for row in logits]) > 2 * widest
    bar = list(map(float, screen.written(page, "map")[-5:]))
    assert bar == pytest.approx(np.linspace(-widest, 0, 5), abs=1, rel=0.05)
