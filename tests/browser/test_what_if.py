"""Changes that start from a token. test_dashboard.py makes some in Voilà."""

import io
from contextlib import redirect_stdout

import numpy as np
import pytest
from numpy.testing import assert_allclose
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import press, set_slider, settled, until
from tests import tiny
from tests.browser import screen
from tests.browser.screen import assert_shows, fresh, has_colour, panel, read, seek

RED = [213, 48, 30]


def token(page, index, second=False):
    return panel(page, "text", second).locator(f'[data-index="{index}"]')


def change(page, index, words):
    before = read(page, "s.beside.run?.policy ?? ''")
    token(page, index).click()
    press(page, words)
    settled(page, f"s.beside.run && s.beside.run.policy !== {before!r} && !s.status.playing")


def run_the_copied_python(page, model):
    press(page, "Copy as Python")
    names = {"model": model}
    with redirect_stdout(io.StringIO()) as printed:
        exec(page.get_by_role("dialog", name="Python").locator("pre").inner_text(), names)
    press(page, "Close")
    figures = [x.split()[1] for x in printed.getvalue().splitlines() if "perplexity" in x]
    for name, lane, figure in zip(("stream", "changed"), ("s", "s.beside"), figures, strict=True):
        shown = read(page, f"{lane}.step.perplexity")
        assert float(figure.replace(",", "")) == pytest.approx(shown, rel=1e-4, abs=0.06)
        drawn = read(page, f"[...{lane}.rows.get(s.step.index).attention]")
        layer, head, index = read(page, "[s.layer, s.head, s.step.index]")
        assert_allclose(drawn, names[name].at(index).attention[layer, head], atol=1e-3)


def hide_the_first_token(page, model):
    expect(panel(page, "text")).to_contain_text("click the first to hide it")
    change(page, 0, "Hide from here on")
    assert read(page, "s.step.index") == 199 + 32
    assert screen.perplexity(page) != screen.perplexity(page, second=True)
    assert_shows(page, fresh(page, ex.Knockout(ex.Sink(4, 60), 0, start=199), model), second=True)
    expect(panel(page, "tiles", True)).to_contain_text("Perplexity since the change")
    for name in ("map", "cache"):
        assert has_colour(page, name, RED, second=True) and not has_colour(page, name, RED)
    run_the_copied_python(page, model)
    page.locator(".sx-chip").click()
    settled(page, "!s.beside.run")
    seek(page, 199)


def test_changes_by_mouse_keyboard_and_touch(lab, page, tmp_path):
    offline, page = page, lab.show()
    hide_the_first_token(page, tiny.speaker())

    page.get_by_role("application", name="Text").press("Home")
    until(page, "s.pointed === 0")
    for key in ("End", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    page.get_by_role("button", name="Choose a span…").press("Enter")
    expect(page.get_by_role("application", name="Text")).to_be_focused()
    for key in ("ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Hide from here on")).to_be_focused()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    settled(page, "s.beside.run && !s.status.playing")
    seek(page, 199)
    token(page, 150).tap()
    press(page, "Choose a span…")
    token(page, 152).tap()
    press(page, "Pin: never evict")
    settled(page, "s.beside.run.pins.length")
    set_slider(page, "Window", 20)
    settled(page, "s.beside.run.budget === 27")
    policy = ex.Pinned(ex.Knockout(ex.Sink(4, 20), range(188, 199), 1, 0, 199), range(150, 153))
    assert_shows(page, fresh(page, policy), second=True)
    expect(token(page, 151, True)).to_contain_class("sx-is-pinned")
    expect(token(page, 190, True)).to_contain_class("sx-is-hidden")

    panel(page, "cache").locator("canvas").click(position={"x": 95, "y": 60})
    expect(page.get_by_role("dialog", name="What if")).to_contain_text("token 0")
    page.keyboard.press("Escape")
    panel(page, "map").locator("canvas").click(position={"x": 108, "y": 100})
    expect(page.get_by_role("dialog", name="What if")).to_contain_text("token 0")
    page.keyboard.press("Escape")

    ex.export_html(fresh(page, policy), tmp_path / "run.html", layer=1)
    offline.goto((tmp_path / "run.html").as_uri())
    settled(offline)
    assert has_colour(offline, "map", RED)
    expect(token(offline, 151)).to_contain_class("sx-is-pinned")


def test_a_coloured_token_leads_to_its_query_and_generated_texts_part(lab):
    page = lab.show()
    change(page, 0, "Hide from here on")
    seek(page, 400)
    first, second = (panel(page, "text", x).locator(".sx-scroller") for x in (False, True))
    first.evaluate("(box) => box.scrollTop = -46")
    page.wait_for_function("(box) => box.scrollTop === -46", arg=second.element_handle())
    press(page, "Step")
    for box in (first, second):
        page.wait_for_function("(box) => box.scrollTop === 0", arg=box.element_handle())

    coloured = first.locator("[data-index]:not(.sx-level-0, .sx-is-evicted)").nth(-3)
    index = int(coloured.get_attribute("data-index"))
    change(page, index, "Hide from here on")
    expect(page.locator(".sx-chip").last).to_contain_text(f"({index}) hidden from 401")
    for at, words in ((0, "has been made already"), (340, "is evicted already")):
        token(page, at).click()
        press(page, "Hide from here on")
        expect(page.locator(".sx-notices")).to_contain_text(words)
    expect(page.locator(".sx-chip")).to_have_count(2)
    token(page, index).click()
    press(page, "Go to its prediction")
    settled(page, f"s.step.index === {index - 1}")
    press(page, "Stop comparing")

    press(page, "Generate")
    until(page, "s.status.mode === 'Generate' && s.step.index > 20")
    press(page, "Pause")
    seek(page, 20)
    change(page, 0, "Hide from here on")
    lab.execute("explorer.step = 40")
    settled(page, "s.step.index === 40")
    setup = "explorer.session.setup"
    texts = [
        f"tiny.written(tiny.run(tiny.speaker(), {x}, {setup}.prompt), 26, {setup}.decoder)"
        for x in ("explorer.policy", "explorer.compare_with")
    ]
    ours, theirs = (eval(lab.ask(each)) for each in texts)
    parted = 15 + np.flatnonzero(np.not_equal(ours, theirs))[0]
    expect(panel(page, "text", True)).to_contain_text(f"The texts part at token {parted}")
    run_the_copied_python(page, tiny.speaker())


def test_the_figures_of_a_rounded_what_if_are_the_same_wherever_they_go(lab, page, tmp_path):
    policy = "ex.Quantized(ex.Sink(4, 28), format='q4_0')"
    offline, page = page, lab.show(f"ex.sample_text()[:1000], {policy}", "tiny.real(tiny.PYTHIA)")
    seek(page, 140)
    change(page, 0, "Hide from here on")
    run_the_copied_python(page, tiny.real(tiny.PYTHIA))
    tile = panel(page, "tiles", second=True).locator(".sx-tile-perplexity > :is(span, b)")
    shown = tile.all_inner_texts()
    assert shown[0] == "Perplexity since the change"
    for button, name in (("Download run", "run.sinktrace"), ("Download HTML", "run.html")):
        with page.expect_download(lambda file: file.suggested_filename.startswith("run-2")) as got:
            press(page, button)
        got.value.save_as(tmp_path / name)

    # Another page, which goes straight to that step, as a reload does.
    exact = read(page, "s.beside.step.perplexity")
    other = f"ex.Explorer(explorer.model, explorer.text, {policy})"
    lab.execute(f"other = {other}; other.policy = explorer.compare_with; other.step = 172")
    again = lab.ask("(other.wait(), other.trace.nll[140:172].mean(dtype=float).item())[1]")
    assert np.exp(float(again)) == pytest.approx(exact, rel=1e-5)
    lab.execute("other.close()")

    screen.upload(page, "run.sinktrace", (tmp_path / "run.sinktrace").read_bytes())
    settled(page, "!s.run.live")
    offline.goto((tmp_path / "run.html").as_uri())
    for each in (page, offline):
        expect(panel(each, "tiles").locator(".sx-tile-perplexity > :is(span, b)")).to_have_text(
            shown
        )
