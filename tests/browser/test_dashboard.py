import numpy as np
import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import press, set_slider, settled, slider, until
from tests import tiny
from tests.browser import screen
from tests.browser.screen import assert_all_change, choose, looks, read


def fresh(page, policy, prompt=0):
    ids = tiny.real().tokenizer(ex.sample_text())["input_ids"][: read(page, "s.step.index") + 1]
    return tiny.run(tiny.real(), policy, ids[:prompt], ids[prompt:]).trace


def drag(page, name, pixels):
    handle = slider(page, name).locator(".noUi-handle")
    handle.hover()
    box = handle.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2 + pixels, box["y"], steps=4)
    page.mouse.up()
    return int(slider(page, name).locator(".widget-readout").inner_text())


def perplexity(page):
    return float(page.locator(".sx-tile-perplexity b").inner_text())


def work_the_controls(page):
    settled(page, "s.step.index === 199 && s.plotly")
    healthy = perplexity(page)
    assert drag(page, "Sinks", -60) == 0
    settled(page, "s.run.sinks === 0")
    assert perplexity(page) > 3 * healthy
    set_slider(page, "Sinks", 4)
    settled(page, "s.run.sinks === 4")
    assert perplexity(page) == healthy

    before = looks(page)
    press(page, "Step")
    until(page, "s.step.index === 200")
    assert_all_change(page, before)
    press(page, "Play")
    until(page, "s.step.index > 205")
    sinks, window = drag(page, "Sinks", -12), drag(page, "Window", 4)
    assert (sinks, window) != (4, 60)
    settled(
        page, f"s.run.sinks === {sinks} && s.run.budget === {sinks + window} && s.status.playing"
    )
    for _ in range(2):
        assert_all_change(page, looks(page))
    press(page, "Pause")
    until(page, "!s.status.playing")
    grid = page.locator(".sx-heads canvas")
    grid.click(position={"x": 44 + (grid.bounding_box()["width"] - 94) * 12.5 / 30, "y": 5})
    settled(page, "s.layer === 12 && s.head === 0")
    page.get_by_label("Head", exact=True).select_option("3")
    settled(page, "s.head === 3")
    trace = fresh(page, ex.Sink(sinks, window))
    screen.assert_shows(page, trace)
    screen.assert_map_pixels(page, trace[-1])
    assert perplexity(page) == pytest.approx(
        np.exp(trace.nll[sinks + window + 1 :].mean()), abs=0.06
    )

    page.locator(".sx-map h3").click()
    page.keyboard.press("ArrowLeft")
    until(page, f"s.step.index === {len(trace) - 2}")


def test_in_jupyterlab(lab, page):
    screen.open_notebook(page, lab)
    run_the_cell = "void jupyterapp.commands.execute('notebook:run-cell')"
    page.evaluate(run_the_cell)
    work_the_controls(page)
    page.evaluate(run_the_cell)
    settled(page, "s.step.index === 199 && s.run.budget === 64")


def test_in_voila(voila, page):
    page.goto(voila)
    expect(page.locator(".sx-waiting")).to_be_visible(timeout=60_000)
    work_the_controls(page)
    box = page.locator(".sx-map").bounding_box()
    top = page.locator(".sx-root").bounding_box()["y"]
    assert box["y"] + box["height"] - top <= 900
    page.set_viewport_size({"width": 1280, "height": 800})
    page.wait_for_function(
        "[...document.querySelectorAll('.sx-root, .sx-card, #rendered_cells')]"
        ".every((e) => e.scrollWidth <= e.clientWidth)"
    )
    before = looks(page, ["map"])
    page.get_by_label("Show", exact=True).select_option(label="logits")
    assert_all_change(page, before, ["map"])


def test_the_scoring_policies_and_lookahead(voila, page):
    page.goto(voila)
    settled(page)
    choose(page, "Policy", "SnapKV")
    settled(page, "s.selection")
    before = looks(page, ["reasons", "retention"])
    set_slider(page, "Capacity", 48)
    settled(page, "s.run.policy === 'SnapKV(48, 16, 7)'")
    assert_all_change(page, before, ["reasons", "retention"])
    trace = fresh(page, ex.SnapKV(48, 16, 7), prompt=160)
    screen.assert_shows(page, trace)
    kept = set(trace[-1].origins[20, 0].tolist())
    evicted = page.locator(".sx-reading .sx-is-evicted").evaluate_all(
        "(all) => all.map((e) => +e.dataset.index)"
    )
    assert set(evicted) == set(range(200)) - kept
    page.locator(".sx-reasons canvas").hover(position={"x": 300, "y": 60})
    shown = screen.tooltip(page)
    assert float(shown["pooled vote"]) == pytest.approx(
        trace.selection.pooled[20, 0, int(shown["stream index"])], rel=1e-2
    )
    megabytes = read(page, f"{screen.CURVES}.find((c) => c.name === 'cache').y")
    assert megabytes[160] < megabytes[199] == pytest.approx(trace[-1].cache_bytes / 1e6)
    expect(page.locator(".sx-text .sx-hint")).to_contain_text("the cache grows again")

    for name, policy in (("H2O", ex.H2O(24, 24)), ("TOVA", ex.TOVA(48))):
        choose(page, "Policy", name)
        settled(page, f"s.run.policy === '{policy.label}'")
        scores = fresh(page, policy)[-1].scores[20, 0]
        assert read(page, "[...s.rows.get(199).scores]") == pytest.approx(
            scores, rel=1e-2, abs=1e-4
        )
        expect(page.locator(".sx-reasons")).to_be_visible()

    choose(page, "Policy", "Sink")
    press(page, "Generate")
    choose(page, "Decoder", "Lookahead")
    prompt = "The cat sat on the mat. " * 4
    page.get_by_placeholder("The start of a text").fill(prompt.strip())
    page.keyboard.press("Enter")
    settled(page, "s.tokens.get(1)?.text === ' cat' && s.step.index > 60")
    press(page, "Pause")
    settled(page, "!s.status.playing && s.step.lookahead.timing.tokens === s.step.lookahead.tokens")
    index, greedy = (
        read(page, "s.step.index"),
        tiny.run(tiny.real(), ex.Sink(4, 44), prompt.strip()),
    )
    tiny.written(greedy, index + 1 - len(greedy))
    assert (
        read(page, "[...s.tokens].sort((a, b) => a[0] - b[0]).map(([, t]) => t.text).join('')")
        == greedy.trace.text
    )
    expect(page.locator(".sx-guess")).to_have_count(4 * 7)
    expect(page.locator(".sx-verdict")).to_contain_text("tokens per pass")
    expect(page.locator(".sx-verdict")).to_contain_text("wall time")
    assert float(page.locator(".sx-verdict b").first.inner_text()) > 1
    for back in range(1, 12):
        if page.locator(".sx-agreed").count() > 1:
            break
        press(page, "Back")
        until(page, f"s.step.index === {index - back}")
    assert page.locator(".sx-agreed").count() > 1
