"""What would make the page hard to use."""

import shlex
import subprocess

from playwright.sync_api import expect

import explorer as ex
from explorer.bench import driver
from explorer.bench.driver import choose, number_of, press, settled, until
from tests.browser import screen
from tests.browser.notebook import ROOT, serving_lab
from tests.browser.screen import assert_nothing_is_clipped, drag, panel, read, seek

CONTRAST = """(span) => {
    const light = (element, part) => getComputedStyle(element)[part].match(/\\d+/g).slice(0, 3)
        .map((x) => (x / 255 <= 0.04045 ? x / 255 / 12.92 : ((x / 255 + 0.055) / 1.055) ** 2.4))
        .reduce((sum, x, i) => sum + x * [0.2126, 0.7152, 0.0722][i], 0.05);
    const ratio = light(span, "color") / light(span.closest(".sx-card"), "backgroundColor");
    return Math.max(ratio, 1 / ratio);
}"""


def test_limits_focus_and_tabs(lab):
    page = lab.show(model="tiny.speaker(num_hidden_layers=12, num_attention_heads=8)")
    evicted = panel(page, "text").locator(".sx-tokens .sx-is-evicted").last
    for _ in ("dark", "light"):
        press(page, "Switch theme")
        assert evicted.evaluate(CONTRAST) >= 4.5

    page.set_viewport_size({"width": 1366, "height": 700})
    page.get_by_role("combobox", name="Compare with").press("ArrowDown")
    lab.look("s.beside.run?.policy === 'Sink(4, 28)'")
    expect(page.get_by_role("combobox", name="Against")).to_be_focused()
    assert_nothing_is_clipped(page)
    page.get_by_role("button", name="Stop comparing").press("Enter")
    expect(page.get_by_role("combobox", name="Compare with")).to_be_focused()

    for tab, record in (("Sink tokens", "sinks"), ("All heads", "gallery")):
        press(page, tab)
        seek(page, 10)
        press(page, "Play")
        until(page, f"s.status.playing && s.{record}?.index > 20 && s.{record}.index < 150")
        press(page, "Pause")
    page.locator(".sx-thumbnail").last.press("Enter")
    expect(page.get_by_role("combobox", name="Head", exact=True)).to_be_focused()
    assert page.locator(".sx-body").evaluate("(body) => body.scrollTop") == 0
    seek(page, 0)
    expect(panel(page, "tiles").locator(".sx-tile-cache b")).to_have_text("1 token")

    choose(page, "Policy", "SnapKV")
    settled(page, "s.run.policy === 'SnapKV(64, 16, 7)'")
    drag(page, "Capacity", -5)
    expect(number_of(page, "Capacity")).to_have_value("17")
    driver.set_slider(page, "Capacity", 40)
    drag(page, "Window", 200)
    expect(number_of(page, "Window")).to_have_value("39")
    assert read(page, "s.status.error") == ""


def test_twelve_heads_a_short_reach_and_the_forms_own_words(lab):
    hf_model = "tiny.build('gpt2', vocab_size=49152, hidden_size=24, num_attention_heads=12)"
    model = f"ex.wrap({hf_model}, tiny.speaker().tokenizer)"
    page = lab.show("ex.sample_text() * 20, ex.Dense()", model)
    expect(page.locator(".sx-notices")).to_contain_text("The run stops after 256 tokens")
    frame = panel(page, "heads").locator(".sx-pannable")
    assert frame.evaluate("(box) => box.scrollHeight <= box.clientHeight")
    for study, field, typed in [
        ("Choose", "Budgets in MB", "0"),
        ("Sweep", "Within % of dense", "-5"),
    ]:
        screen.open_study(page, study)
        page.get_by_role("textbox", name=field).fill(typed)
        press(page, "Run study")
        expect(page.locator(".sx-error")).to_contain_text(f"{field} must be")
        expect(page.locator(".sx-error")).to_contain_text(f"{typed}")

    lab.write("ex.Explorer(tiny.speaker(), policy=own.scorer(lambda view: 1 / 0, 'Broken'))")
    lab.run(0)
    expect(page.locator(".sx-waiting")).to_contain_text("Broken cannot run here")


def test_a_chat_with_a_pinned_system_prompt_is_readable(lab):
    lab.page.set_viewport_size({"width": 1440, "height": 1000})
    page = lab.show(f"{ex.sample_text()[:99]!r}, ex.Sink(1, 8)", "tiny.terse()")
    press(page, "Chat")
    page.get_by_label("System prompt").fill("Be <b>brief</b>.")
    page.get_by_label("Pin it").check()
    for number in (1, 2):
        page.get_by_role("textbox", name="Message").fill("Hello")
        page.keyboard.press("Enter")
        expect(page.locator(".sx-by-user")).to_have_count(number)
        settled(page, "!s.status.playing")
    system = page.locator(".sx-by-system")
    expect(system).to_contain_text("brief</b>.")
    assert system.locator("span:not(.sx-is-pinned)").count() == 0
    expect(page.locator(".sx-by-user .sx-is-pinned")).to_have_count(0)
    assert panel(page, "text").locator(".sx-reading").bounding_box()["height"] > 6 * 41


def test_make_lab_can_open_the_docs(page, tmp_path):
    command = subprocess.check_output(["make", "-ns", "-o", ".venv/.ready", "lab"], cwd=ROOT)
    options = shlex.split(command.decode())[2:]
    with serving_lab(tmp_path, ROOT, options) as url:
        address, _, token = url.partition("/lab")
        answer = page.request.get(
            f"{address}/api/contents/docs/screen.md?{token.partition('?')[2]}"
        )
    assert answer.ok
