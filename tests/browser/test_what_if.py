"""Changes that start from a token. test_dashboard.py makes some in Voilà."""

import numpy as np
from numpy.testing import assert_allclose
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, press, set_slider, settled, until
from tests import tiny
from tests.browser import screen
from tests.browser.screen import assert_shows, fresh, panel, read, seek

RED = [213, 48, 30]


def token(page, index, second=False):
    return panel(page, "text", second).locator(f'[data-index="{index}"]')


def change(page, index, words):
    before = read(page, "s.beside.run?.policy ?? ''")
    token(page, index).click()
    press(page, words)
    settled(page, f"s.beside.run && s.beside.run.policy !== {before!r}")


def run_the_copied_python(page, model):
    press(page, "Copy as Python")
    names = {"model": model}
    exec(page.get_by_role("dialog", name="Python").locator("pre").inner_text(), names)
    press(page, "Close")
    for name, lane in (("stream", "s"), ("changed", "s.beside")):
        drawn = read(page, f"[...{lane}.rows.get(s.step.index).attention]")
        layer, head, index = read(page, "[s.layer, s.head, s.step.index]")
        assert_allclose(drawn, names[name].at(index).attention[layer, head], atol=1e-3)


def has_red(page, name, second):
    script = """(canvas, red) => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.some((_, at) => at % 4 === 0 && red.every((part, i) => data[at + i] === part));
    }"""
    return panel(page, name, second).locator("canvas").evaluate(script, RED)


def hide_the_first_token(page, model):
    expect(panel(page, "text")).to_contain_text("click the first to hide it")
    change(page, 0, "Hide from here on")
    assert read(page, "s.step.index") == 199
    seek(page, 215)
    assert_shows(page, fresh(page, ex.Knockout(ex.Sink(4, 60), 0, start=199), model), second=True)
    expect(panel(page, "tiles", True)).to_contain_text("Perplexity since the change")
    for name in ("map", "cache"):
        assert has_red(page, name, True) and not has_red(page, name, False)
    run_the_copied_python(page, model)
    page.locator(".sx-chip").click()
    settled(page, "!s.beside.run")
    seek(page, 199)


def test_changes_by_mouse_keyboard_and_touch(lab, page, tmp_path):
    offline, page = page, lab.show()
    hide_the_first_token(page, tiny.speaker())

    page.get_by_role("application", name="Text").press("ArrowLeft")
    for key in ("ArrowLeft", "Enter"):
        page.keyboard.press(key)
    page.get_by_role("button", name="Choose a span…").press("Enter")
    expect(page.get_by_role("application", name="Text")).to_be_focused()
    for key in ("ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Hide from here on")).to_be_focused()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    settled(page, "s.beside.run")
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
    assert has_red(offline, "map", False)
    expect(token(offline, 151)).to_contain_class("sx-is-pinned")


def test_a_coloured_token_leads_to_its_query_and_generated_texts_part(lab):
    page = lab.show()
    change(page, 0, "Hide from here on")
    seek(page, 400)
    first, second = (panel(page, "text", x).locator(".sx-scroller") for x in (False, True))
    first.evaluate("(box) => box.scrollTop = -46")
    page.wait_for_function("(box) => box.scrollTop === -46", arg=second.element_handle())
    coloured = first.locator("[data-index]:not(.sx-level-0)").last
    index = int(coloured.get_attribute("data-index"))
    coloured.click()
    settled(page, f"s.step.index === {index - 1}")
    press(page, "Pin: never evict")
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
        f"tiny.written(tiny.run(tiny.speaker(), {setup}.{x}, {setup}.prompt), 26, {setup}.decoder)"
        for x in ("policy", "rival")
    ]
    ours, theirs = (eval(lab.ask(each)) for each in texts)
    parted = 15 + np.flatnonzero(np.not_equal(ours, theirs))[0]
    expect(panel(page, "text", True)).to_contain_text(f"The texts part at token {parted}")
    run_the_copied_python(page, tiny.speaker())


def test_a_cell_of_the_map_opens_live(lab):
    page = lab.show(repr(text := ex.sample_text()[:300]))
    screen.open_study(page, "Knock-out map")
    page.get_by_role("textbox", name="Stream indices").fill("0-1, 5")
    choose(page, "In each", "head")
    screen.run_study(page)
    image = page.locator(".sx-study .hm image")
    image.scroll_into_view_if_needed()
    box = image.bounding_box()
    page.mouse.click(box["x"] + 0.75 * box["width"], box["y"] + 0.625 * box["height"], delay=50)
    settled(page, "s.status.tab === 'Live' && s.beside.run && s.layer === 1 && s.head === 2")
    policy = ex.Knockout(ex.Sink(4, 60), [0, 1, 5], 1, 2)
    assert_shows(page, fresh(page, policy, text=text), second=True)
