"""The widget's life in JupyterLab."""

import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, number_of, press, set_slider, settled, until
from tests import tiny
from tests.browser import screen
from tests.browser.notebook import IMPORTS
from tests.browser.screen import (
    assert_in_view,
    assert_is_not_live,
    assert_nothing_is_clipped,
    fresh,
    read,
    work_the_controls,
)

SHOW = f"{IMPORTS}explorer = ex.Explorer(tiny.speaker())\nexplorer"
TALL = "pass" + "\n" * 150


@pytest.mark.main_path
def test_the_controls_work_and_stay_in_view(lab):
    page = lab.show()
    work_the_controls(page, tiny.speaker())
    page.get_by_role("button", name="Switch theme").scroll_into_view_if_needed()
    assert_in_view(page, page.locator("fieldset.sx-bar"), page.locator(".sx-footer"))
    page.set_viewport_size({"width": 1200, "height": 900})
    choose(page, "Policy", "SnapKV")  # whose words are among the longest
    settled(page, "s.run.policy.startsWith('SnapKV')")
    assert_nothing_is_clipped(page)


def test_code_drives_it_under_run_all_even_if_anywidget_starts_slowly(lab):
    page = lab.page
    page.evaluate(
        """() => {
            const { timeout } = AbortSignal;
            AbortSignal.timeout = (time) => timeout.call(AbortSignal, time === 2000 ? 0 : time);
            window.startInTime = () => (AbortSignal.timeout = timeout);
        }"""
    )
    drive = """explorer.policy, explorer.layer, explorer.head, explorer.step = ex.TOVA(9), 0, 2, 333
explorer.wait()
heard = []
explorer.observe(lambda change: heard.append(change.new), "head")
print("held", explorer.trace[333].cache_tokens)"""
    lab.write(SHOW, drive)
    lab.command("notebook:run-all-cells")
    expect(page.locator(".jp-OutputArea-output").last).to_have_text("held 9")
    lab.look("s.step.index === 333 && s.layer === 0 && s.head === 2")
    page.evaluate("void startInTime()")
    screen.assert_shows(page, fresh(page, ex.TOVA(9)))
    expect(number_of(page, "Capacity")).to_have_value("9")
    choose(page, "Head", "1")
    settled(page, "s.head === 1")
    assert lab.ask("heard") == "[1]"


def test_a_reload_below_the_fold_finds_the_run_and_nothing_plays_unseen(lab):
    lab.write(TALL, SHOW)
    lab.run(1)
    page = lab.look()
    set_slider(page, "Window", 25)
    press(page, "Generate")
    until(page, "s.status.playing && s.step.generated")
    page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 0")
    lab.command("docmanager:save")
    page.reload()
    lab.wait_for_kernel()
    assert not page.evaluate(
        "document.querySelector('.sx-page')?.getBoundingClientRect().top < 900"
    )
    for _ in range(60):
        if lab.ask("explorer.session.playhead.playing") == "False":
            break
        page.wait_for_timeout(500)
    step = lab.ask("explorer.step")

    page.evaluate("void jupyterapp.shell.currentWidget.content.scrollToItem(1)")
    lab.look(f"!s.status.playing && s.step.index === {step}")
    expect(page.locator(".sx-error")).to_be_hidden()
    prompt = page.get_by_role("textbox", name="Prompt").input_value()
    stream = tiny.run(tiny.speaker(), ex.Sink(4, 25), prompt)
    tiny.written(stream, int(step) + 1 - len(stream), ex.Sample(0.8, 40, seed=0))
    screen.assert_shows(page, stream.trace)

    press(page, "Play")
    lab.ask("(old := explorer, run := __import__('weakref').ref(explorer.trace.records))")
    lab.run(1)
    lab.look("s.status.mode === 'Read' && s.run.budget === 64")
    assert lab.ask("(run(), old.session.playhead.playing)") == "(None, False)"


def test_jupyters_shortcuts_reach_it_and_plain_keys_do_not(lab):
    page = lab.show()
    cells = "jupyterapp.shell.currentWidget.content.widgets.length"
    dirty = "jupyterapp.shell.currentWidget.context.model.dirty"
    screen.panel(page, "map").locator("h3").click()
    for key in ("b", "x", "ArrowLeft"):
        page.keyboard.press(key)
    until(page, f"s.step.index === 198 && {cells} === 1 && {dirty}")
    page.keyboard.press("Control+s")
    page.wait_for_function(f"!{dirty}")
    page.keyboard.press("Shift+Enter")
    page.wait_for_function(f"{cells} === 2")
    assert read(lab.look(), "s.step.index") == 199


def test_a_restarted_kernel(lab):
    page = lab.show()
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    assert_is_not_live(page)
    expect(page.locator(".sx-disconnected")).to_contain_text("run this cell again")
    lab.wait_for_kernel()
