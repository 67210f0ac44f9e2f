"""What is typed, pressed and tapped is what happens."""

import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, number_of, press, set_slider, settled, until
from tests import tiny
from tests.browser.screen import fresh, panel, read, tooltip


def test_typed_numbers_are_taken_as_typed(lab):
    page = lab.show()
    for name, typed, label in (
        ("Window", "1,000", "Sink(4, 1000)"),
        ("Window", 2000, "Sink(4, 2000)"),
        ("Sinks", 32, "Sink(32, 2000)"),
    ):
        set_slider(page, name, typed)
        settled(page, f"s.run.policy === '{label}'")
        expect(page.get_by_role("slider", name=name)).to_have_value(str(typed).replace(",", ""))
    set_slider(page, "Window", "1.500")
    expect(page.locator(".sx-error")).to_contain_text("Window must be a whole number")
    expect(number_of(page, "Window")).to_have_value("2000")
    press(page, "Generate")
    set_slider(page, "Seed, decoder", 12345)
    settled(page, "s.step.generated")
    assert lab.ask("explorer.trace.info.decoders[0]['seed']") == "12345"


def test_the_playhead_goes_where_it_is_sent(lab):
    page = lab.show("policy=ex.H2O(32, 32)")
    timeline = page.get_by_label("Timeline")
    timeline.focus()
    for _ in range(10):
        page.keyboard.press("ArrowRight")
    settled(page, "s.step.index === 209 && s.goal === 209")

    press(page, "Step")
    page.keyboard.press("Space")
    until(page, "s.status.playing")
    page.keyboard.press("Space")
    settled(page, "!s.status.playing")
    timeline.click(position={"x": 0.9 * timeline.bounding_box()["width"], "y": 10})
    clicked = int(timeline.input_value())
    page.keyboard.press("Space")
    until(page, "s.status.playing")
    assert read(page, "s.goal") >= clicked > 1000
    until(page, f"s.step.index > {clicked}")


def test_only_enter_or_the_button_sends_a_draft(lab):
    page = lab.show()
    press(page, "Generate")
    until(page, "s.step.generated")
    first = read(page, "s.tokens.get(0).text")
    prompt = page.get_by_role("textbox", name="Prompt")
    prompt.fill("Another start")
    press(page, "Pause")
    settled(page, "!s.status.playing")
    assert (read(page, "s.tokens.get(0).text"), prompt.input_value()) == (first, "Another start")
    press(page, "Write")
    settled(page, "s.tokens.get(0).text === 'Another' && s.status.playing")

    press(page, "Chat")
    message = page.get_by_role("textbox", name="Message")
    message.fill("Not yet")
    page.locator(".sx-title").click()
    set_slider(page, "Window", 30)
    until(page, "s.painted")
    assert (lab.ask("explorer.session.setup.messages"), message.input_value()) == ("()", "Not yet")
    press(page, "Send")
    expect(page.locator(".sx-by-user")).to_have_text("Not yet")
    expect(message).to_have_value("")


def test_a_hidden_decoder_does_not_stand_in_the_way(lab):
    page = lab.show()
    press(page, "Generate")
    choose(page, "Decoder", "Lookahead")
    settled(page, "s.step.lookahead")
    press(page, "Read")
    choose(page, "Policy", "H2O")
    press(page, "Generate")
    settled(page, "s.run.policy.startsWith('H2O') && s.step.generated && !s.status.error")
    expect(page.get_by_role("combobox", name="Decoder")).to_have_value("Sample")


def test_a_misspelt_name_and_an_earlier_text_are_kept(lab):
    page = lab.show()
    choose(page, "Model", "Another model…")
    name = page.get_by_role("textbox", name="Model name")
    name.fill("EleutherAI pythia")
    name.press("Enter")
    expect(page.locator(".sx-error")).to_contain_text("is not a model's name")
    expect(name).to_have_value("EleutherAI pythia")
    for text in ("The first text.", "Then a second one."):
        choose(page, "Text", "Paste a text…")
        page.get_by_placeholder("Paste a text here").fill(text)
        press(page, "Read this text")
        expect(panel(page, "text").locator(".sx-opening")).to_contain_text(text[:6])
    choose(page, "Text", "Pasted text")
    expect(panel(page, "text").locator(".sx-opening")).to_contain_text("The first text.")


def test_the_keyboard_alone(lab):
    page = lab.show()
    step, names = fresh(page, ex.Sink(4, 60))[-1], []

    def tab_to(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            names.append(
                page.evaluate(
                    "document.activeElement.ariaLabel ?? document.activeElement.innerText"
                )
            )
            if names[-1] == name:
                return
        raise AssertionError(names)

    def read_at(key, times=1):
        for _ in range(times):
            page.keyboard.press(key)
        until(page, "s.painted")
        return tooltip(page)

    page.locator(".sx-page").focus()
    tab_to("Sinks")
    page.keyboard.press("ArrowLeft")
    settled(page, "s.run.sinks === 3")
    page.keyboard.press("ArrowRight")
    settled(page, "s.run.sinks === 4")
    tab_to("Text")
    assert read_at("ArrowLeft", 3)["stream index"] == "196"
    tab_to("Attention map")
    query = int(read_at("ArrowUp").get("query", "199").split()[0])
    shown = read_at("ArrowDown", 199 - query) and read_at("ArrowLeft", 5)
    slot = step.origins[1, 0].tolist().index(int(shown["stream index"]))
    assert float(shown["attention"]) == pytest.approx(step.attention[1, 0, slot], rel=1e-2)
    tab_to("Sink mass by layer and head")
    read_at("ArrowLeft")
    assert float(read_at("ArrowUp")["sink mass"]) == pytest.approx(step.sink_mass[0, 2], rel=1e-2)
    page.keyboard.press("Enter")
    settled(page, "s.layer === 0 && s.head === 2 && s.step.index === 199")
    tab_to("Cache contents")
    assert read_at("ArrowLeft", 2)["position id"] == "62"
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()


def test_a_tap_pins_a_value(lab):
    page = lab.show()
    step = fresh(page, ex.Sink(4, 60))[-1]
    panel(page, "text").locator('[data-index="195"]').tap()
    until(page, "s.pointed === 195")
    assert float(tooltip(page)["attention"]) == pytest.approx(step.attention[1, 0, -5], rel=1e-2)
    tip, menu = (page.get_by_role(role).bounding_box() for role in ("tooltip", "dialog"))
    assert tip["x"] >= menu["x"] + menu["width"] or menu["x"] >= tip["x"] + tip["width"]
    page.locator(".sx-title").tap()
    panel(page, "cache").locator("canvas").tap(position={"x": 95, "y": 60})
    until(page, "s.pointed === 0")
    page.wait_for_timeout(300)
    assert float(tooltip(page)["key norm"]) == pytest.approx(step.key_norms[1, 0, 0], rel=1e-2)
    page.locator(".sx-title").tap()
    expect(page.get_by_role("tooltip")).to_be_hidden()


def test_a_placeholder_can_be_read_in_the_dark(lab):
    page = lab.show()
    press(page, "Switch theme")
    press(page, "Chat")
    script = """(box) =>
        [getComputedStyle(box, "::placeholder").color, getComputedStyle(box).backgroundColor]
        .map((colour) => +colour.match(/\\d+/g)[1])"""
    words, ground = page.get_by_role("textbox", name="Message").evaluate(script)
    assert words - ground > 100


@pytest.mark.main_path
def test_a_chat_reads_as_turns_and_ends_at_its_end(lab):
    page = lab.show("policy=ex.Sink(4, 120)", "tiny.terse()")
    choose(page, "Speed", "60 tokens/s")
    press(page, "Chat")
    messages = [f"Question {number}: 今天 <b>" for number in range(7)]
    for number, message in enumerate(messages, 1):
        page.get_by_role("textbox", name="Message").fill(message)
        page.keyboard.press("Enter")
        expect(page.locator(".sx-by-user")).to_have_count(number)
        settled(page, "!s.status.playing")
    before = read(page, "s.step.index")
    set_slider(page, "Window", 40)
    settled(page, "s.run.budget === 44 && !s.status.playing")
    expect(page.locator(".sx-by-user")).to_have_text(messages)

    model, ids, replies = tiny.terse(), [], []
    stops, ask = (
        set(model.hf_model.generation_config.eos_token_id),
        "<|im_start|>user\n{}<|im_end|>\n",
    )
    opening = model.tokenizer.apply_chat_template(
        [{"role": "user", "content": "{}"}], tokenize=False
    )
    for message in messages:
        turn = f"\n{ask}" if replies else opening
        ids += model.tokenizer(turn.format(message) + "<|im_start|>assistant\n")["input_ids"]
        replies.append("")
        for step in tiny.run(model, ex.Sink(4, 40), ids).generate(160):
            if step.token_id in stops:
                break
            ids.append(step.token_id)
            replies[-1] += step.text
        ids += model.tokenizer("<|im_end|>")["input_ids"]
    assert read(page, "s.step.index") == len(ids) - 1 != before
    assert page.locator(".sx-by-model").all_text_contents() == [each for each in replies if each]
    expect(page.locator(".sx-by-user").first.locator("span:not(.sx-is-evicted)")).to_have_count(0)
    expect(page.locator(".sx-by-user").last.locator(".sx-is-window").last).to_be_visible()

    seconds = lab.ask("float(explorer.trace.to_frame()[-32:].query('generated').seconds.mean())")
    assert read(page, "s.step.rate") == pytest.approx(1 / float(seconds), rel=1e-3)
    expect(panel(page, "tiles")).to_contain_text("tokens/s, writing")
    reading = panel(page, "text").locator(".sx-scroller")
    assert "<|im_start|>" not in reading.inner_text()
    page.get_by_role("checkbox", name="Raw tokens").check()
    assert reading.inner_text().count("<|im_start|>user") == 7
