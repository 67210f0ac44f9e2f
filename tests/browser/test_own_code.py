"""A user's own policy in a notebook, as it is written: with typos, prints and endless loops."""

import json

from playwright.sync_api import expect

from explorer.bench.driver import choose, settled
from tests import own
from tests.browser.notebook import IMPORTS
from tests.browser.screen import fresh, read

SHOW = f"{IMPORTS}explorer = ex.Explorer(tiny.speaker(), ex.sample_text()[:200])\nexplorer"
KERNEL = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
SAVED_STATE = """async () => {
    const { content } = jupyterapp.shell.currentWidget;
    const manager = await content.widgets[0].outputArea.rendermime
        .createRenderer("application/vnd.jupyter.widget-view+json")._manager.promise;
    return JSON.stringify(manager.get_state_sync({ drop_defaults: true }).state);
}"""


def definition(*lines):
    body = "".join(f"        {line}\n" for line in lines)
    return f"class Draft(ex.Scorer):\n    def score(self, view):\n{body}"


def test_a_policy_is_mended_step_by_step(lab):
    lab.write(SHOW, definition("return view.kees[..., 0]"))
    lab.run(0)
    lab.run(1)
    page = lab.look()
    error = page.locator(".sx-error")
    choose(page, "Policy", "Draft")
    expect(error).to_contain_text("view.kees")
    lab.execute("SIGN = 1")
    lab.run(1, definition("print('layer', view.layer)", "return SIGN * view.keys[..., 0]"))
    lab.look("!s.status.error")
    lab.execute("explorer.wait()")

    lab.execute(
        "explorer.policy = Draft(9); explorer.wait(); SIGN = -1; explorer.policy = Draft(9)\n"
        "held = explorer.trace[40].origins[0, 0].tolist()"
    )
    lab.look("s.run.policy === 'Draft(9)'")
    expected = fresh(page, own.scorer(lambda view: -view.keys[..., 0], capacity=9))
    assert eval(lab.ask("held")) == expected[40].origins[0, 0].tolist()
    lab.run(1)
    lab.look()
    expect(page.locator(".sx-printed")).to_contain_text("layer 1")
    expect(page.locator(".jp-OutputArea-output")).to_have_count(1)
    lab.run(1, "print('my own')")
    expect(page.locator(".jp-OutputArea-output").last).to_have_text("my own")

    lab.execute("looping = set()")
    lab.execute(definition("while True: looping.add(True)"))
    while lab.ask("looping") == "set()":
        page.wait_for_timeout(100)
    page.evaluate(
        f"""async () => {{
            const kernel = {KERNEL};
            const waiting = kernel.requestExecute({{ code: "print(); explorer.wait()" }}, true);
            waiting.onIOPub = ({{ header }}) => header.msg_type === "stream" && kernel.interrupt();
            await waiting.done;
        }}"""
    )
    lab.execute("ex.Stream(tiny.speaker()).feed('It runs.'); looping.clear()")
    page.locator(".sx-page").scroll_into_view_if_needed()
    expect(error).to_contain_text("Draft.score did not return, and was stopped")
    expect(error).to_contain_text("while True")
    lab.execute("assert explorer._worker.loop.wait(30) and not looping")
    lab.execute(definition("return view.keys[..., 0]"))
    lab.look("!s.status.error")


def test_a_widget_that_has_left_the_page_is_not_saved_with_the_notebook(lab):
    lab.write(SHOW)
    lab.run(0)
    page = lab.look()
    lab.execute("first = explorer; first.step = 30")
    sizes = []
    for _ in range(3):
        sizes.append(len(page.evaluate(SAVED_STATE)))
        lab.run(0)
        lab.look("s.step.index > 30")
    assert sizes[0] > 100_000 > 20 * (sizes[-1] - sizes[0])

    lab.run(0, "first")
    assert read(lab.look(), "s.step.index") == 30
    models = len(json.loads(page.evaluate(SAVED_STATE)))
    lab.execute("ex.Explorer(tiny.speaker()).close()")
    settled(page)
    assert len(json.loads(page.evaluate(SAVED_STATE))) == models
