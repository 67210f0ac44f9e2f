"""A change belongs to its text, and leaving something gives back what was there before."""

from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, number_of, press, set_slider, settled, until
from tests.browser import screen
from tests.browser.screen import assert_shows, download, fresh, panel, read, upload
from tests.browser.test_what_if import change, token

TEXT = ex.sample_text()[:400]


def say(page, message):
    page.get_by_role("textbox", name="Message").fill(message)
    page.keyboard.press("Enter")
    expect(page.locator(".sx-by-user").last).to_have_text(message)
    settled(page, "!s.status.playing")


def hide_a_word_in_chat(page):
    page.locator(".sx-by-user [data-index]").first.click()
    page.get_by_role("checkbox", name="In the earlier steps too").check()
    press(page, "Hide from the start")
    page.locator(".sx-chip").wait_for()
    settled(page, "s.run.knockouts.length && !s.status.playing")


def test_a_chats_changes_and_pins_stay_with_that_chat(lab):
    page = lab.show(repr(TEXT), "tiny.terse()")
    choose(page, "Speed", "60 tokens/s")
    choose(page, "Compare with", "TOVA")
    press(page, "Chat")
    say(page, "One")
    hide_a_word_in_chat(page)
    say(page, "Two")
    expect(page.locator(".sx-chip")).to_contain_text("“One”")
    press(page, "New chat")
    say(page, "Three")
    assert read(page, "s.run.policy") == "Sink(4, 60)"
    hide_a_word_in_chat(page)
    press(page, "Read")
    settled(page, "s.run.policy === 'Sink(4, 60)' && s.beside.run?.policy === 'TOVA(64)'")
    expect(page.locator(".sx-chip")).to_have_count(0)

    press(page, "Chat")
    page.get_by_role("checkbox", name="Pin it").check()
    settled(page, "s.run.pins.length && !s.status.playing")
    saved = download(page, "Download run").path().read_bytes()
    set_slider(page, "Window", 30)
    settled(page, "s.run.policy.includes('Sink(4, 30)') && !s.status.playing")
    index = read(page, "s.step.index")
    upload(page, "chat.sinktrace", saved)
    settled(page, "!s.run.live && s.run.policy.includes('Sink(4, 60)')")
    press(page, "Leave the saved run")
    settled(page, f"s.run.live && s.run.chat && s.step.index === {index}")
    page.get_by_role("checkbox", name="Pin it").uncheck()
    settled(page, "s.run.policy === 'Sink(4, 30)'")

    # A reply that nobody watches is finished all the same.
    choose(page, "Speed", "2 tokens/s")
    lab.execute("import explorer.app.screen as seen; seen._UNSEEN_SECONDS = 0.1")
    try:
        page.evaluate(
            "Object.defineProperty(document, 'hidden', {value: true, configurable: true})"
        )
        lab.execute(
            "with explorer.session.changing(): explorer.session.change(messages=('Three', 'Four'))"
        )
        while lab.ask("explorer.session.playhead.playing") == "True":
            page.wait_for_timeout(200)
    finally:
        lab.execute("seen._UNSEEN_SECONDS = 7")
        page.evaluate("delete document.hidden")
    settled(page, "[...s.tokens.values()].some((t) => t.text === 'Four')")
    assert ex.open_trace(download(page, "Download run").path()).text.endswith("<|im_end|>")


def test_comparisons_and_settings_come_back(lab):
    page = lab.show(f"{TEXT!r}, ex.Sink(2, 20)")
    screen.seek(page, 40)
    choose(page, "Compare with", "TOVA")
    settled(page, "s.beside.run")
    change(page, 0, "Hide from here on")
    page.locator(".sx-chip").click()
    settled(page, "s.run.policy === 'Sink(2, 20)' && s.beside.run.policy === 'TOVA(22)'")
    press(page, "Stop comparing")

    press(page, "More")
    choose(page, "Format", "4 bits")
    press(page, "Beside unrounded")
    settled(page, "s.beside.run")
    token(page, 1, second=True).click()
    press(page, "Remove its value")
    set_slider(page, "Window", 30)
    settled(page, "s.beside.run.policy.startsWith('Knockout(Sink(2, 30), 1;')")
    press(page, "Back to the comparison")
    settled(page, "s.run.policy === 'Quantized(Sink(2, 30), 4)'")
    assert read(page, "s.beside.run.policy") == "Sink(2, 30)"

    change(page, 0, "Hide from here on")
    upload(page, "other.txt", TEXT[100:].encode())
    settled(page, "s.beside.run.policy === 'Sink(2, 30)' && s.tokens.get(0).text !== 'The'")
    press(page, "Stop comparing")
    choose(page, "Format", "unrounded")

    press(page, "Generate")
    choose(page, "Decoder", "Greedy")
    press(page, "Read")
    press(page, "Generate")
    until(page, "s.painted && s.status.mode === 'Generate'")
    expect(page.get_by_role("combobox", name="Decoder")).to_have_value("Greedy")


def test_another_model_drops_the_changes_and_a_mistyped_one_loses_nothing(lab):
    page = lab.show(repr(TEXT), "tiny.speaker(num_hidden_layers=8)")
    choose(page, "Layer", "7")
    settled(page, "s.layer === 7")
    change(page, 0, "Hide in layer 7")
    screen.open_study(page, "Sweep")
    page.get_by_role("textbox", name="Window sizes").fill(" ".join(map(str, range(8, 18))))
    choose(page, "Model", "Another model…")
    page.get_by_role("textbox", name="Model name").fill("no such/model")
    press(page, "Run study")
    until(page, "s.studies.share > 0")
    press(page, "Load")
    until(page, "s.status.error.includes('is not a model') && s.studies.running")
    settled(page, "s.study && !s.studies.running && s.beside.run && !s.status.note")

    press(page, "Live")
    choose(page, "Model", "pythia-70m")
    settled(page, "s.run.layers === 6 && !s.beside.run && !s.status.error")
    expect(page.locator(".sx-notices")).to_contain_text("Your changes to tokens were dropped")


def test_a_cell_of_the_map_opens_live_and_leaves_the_prompt_as_it_was(lab):
    policy = ex.SnapKV(16, 4)
    page = lab.show(f"{TEXT!r}, ex.SnapKV(16, 4)")
    screen.open_study(page, "Knock-out map")
    page.get_by_role("textbox", name="Stream indices").fill("0-1, 5")
    choose(page, "In each", "head")
    screen.run_study(page)
    image = page.locator(".sx-study .hm image")
    image.scroll_into_view_if_needed()
    box = image.bounding_box()
    page.mouse.click(box["x"] + 0.75 * box["width"], box["y"] + 0.625 * box["height"], delay=50)
    settled(page, "s.status.tab === 'Live' && s.beside.run && s.layer === 1 && s.head === 2")
    half = read(page, "s.status.length") // 2
    studied = fresh(page, ex.Knockout(policy, [0, 1, 5], 1, 2), prompt=half, text=TEXT)
    assert_shows(page, studied, second=True)
    press(page, "Stop comparing")
    expect(number_of(page, "Prompt")).to_have_value("160")
    expect(panel(page, "tiles", second=True)).to_be_hidden()
