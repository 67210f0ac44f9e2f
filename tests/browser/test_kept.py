"""Nothing that the user gave the page, or made in it, is lost without a word.

A reload of the dashboard is in test_dashboard.py, and one of JupyterLab in test_notebook.py.
"""

import json

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, press, set_slider, settled
from tests import tiny
from tests.browser.screen import download, fresh, open_study, panel, read, run_study, upload

TEXT = ex.sample_text()[:200]


def test_a_refusal_among_several_files_stays_until_it_is_dismissed(lab):
    page = lab.show(repr(TEXT))
    files = {"a.txt": b"The first text.", "b.bin": bytes(range(32)) * 9, "c.txt": b"The third one."}
    page.locator(".sx-root input[type=file]").set_input_files(
        [{"name": name, "mimeType": "text/plain", "buffer": data} for name, data in files.items()]
    )
    expect(panel(page, "text")).to_contain_text("The third one.")
    choose(page, "Text", "a.txt")
    set_slider(page, "Window", 9)
    settled(page, "s.run.budget === 13")
    error = page.locator(".sx-error")
    expect(error).to_be_visible()
    expect(error).to_contain_text("b.bin")
    press(page, "Dismiss")
    expect(error).to_be_hidden()


def test_a_saved_chat_opens_as_its_bubbles(lab, page, tmp_path):
    chat, messages = lab.show(repr(TEXT), "tiny.terse()"), ["Hello <b>", "And then?"]
    choose(chat, "Speed", "60 tokens/s")
    press(chat, "Chat")
    for number, message in enumerate(messages, 1):
        chat.get_by_role("textbox", name="Message").fill(message)
        chat.keyboard.press("Enter")
        expect(chat.locator(".sx-by-user")).to_have_count(number)
        settled(chat, "!s.status.playing")
    replies = chat.locator(".sx-by-model").all_text_contents()
    assert replies
    saved = download(chat, "Download run").path()
    press(chat, "Read")
    expect(chat.locator(".sx-by-user")).to_have_count(0)

    upload(chat, "chat.sinktrace", saved.read_bytes())
    ex.export_html(ex.open_trace(saved), tmp_path / "chat.html")
    page.goto((tmp_path / "chat.html").as_uri())
    for each in (chat, page):
        expect(each.locator(".sx-by-user")).to_have_text(messages)
        assert each.locator(".sx-by-model").all_text_contents() == replies
        assert "<|im_start|>" not in panel(each, "text").locator(".sx-scroller").inner_text()
        each.get_by_role("checkbox", name="Raw tokens").check()
        assert (
            panel(each, "text").locator(".sx-scroller").inner_text().count("<|im_start|>user") == 2
        )


def test_a_chat_of_a_log_is_picked_and_shown_as_a_chat(lab):
    chats = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": TEXT.strip()}]
        for asked in ("The first question?", "A <b>second</b> 今天?")
    ]
    lines = [json.dumps({"messages": messages}) for messages in (chats[0], [], chats[1])]
    page = lab.show("'Brief.', ex.Sink(2, 20)")
    upload(page, "log.jsonl", "\n".join(lines).encode())
    expect(page.locator(".sx-by-user")).to_have_text("The first question?")
    expect(page.locator(".sx-notices")).to_contain_text(
        "1 row had to be left out: log.jsonl, line 2"
    )
    choose(page, "Chat", "2. A <b>second</b> 今天?")
    expect(page.locator(".sx-by-user")).to_have_text(chats[1][0]["content"])
    expect(page.locator(".sx-by-model")).to_contain_text(TEXT[-30:].strip())
    settled(page)
    text = tiny.speaker().tokenizer.apply_chat_template(chats[1], tokenize=False)
    losses = fresh(page, ex.Sink(2, 20), text=text).nll
    assert_allclose(read(page, "s.step.perplexity"), np.exp(losses[23:].mean()), rtol=1e-3)

    for name in ("Why sinks form", "Eviction cost"):
        open_study(page, name)
        run_study(page)
        assert read(page, "s.status.error") == ""
        assert "log.jsonl, line 3" in read(page, "s.study.caption")
    expect(page.locator(".sx-harmed .sx-by-user")).to_contain_text("A <b>second</b>")


def test_side_by_side_each_download_has_both_policies(lab):
    page, policies = lab.show(f"{TEXT!r}, ex.Sink(2, 9)"), [ex.Sink(2, 9), ex.TOVA(11)]
    choose(page, "Compare with", "TOVA")
    settled(page, "s.beside.run")
    traces = [fresh(page, policy, text=TEXT) for policy in policies]
    for button, ending in (("run", "sinktrace"), ("CSV", "csv"), ("HTML", "html")):
        with (  # the browser may report them in either order
            page.expect_download(lambda file: "run-1" in file.suggested_filename) as first,
            page.expect_download(lambda file: "run-2" in file.suggested_filename) as second,
        ):
            press(page, f"Download {button}")
        files = [first.value, second.value]
        names = [file.suggested_filename for file in files]
        assert names == [f"run-1-Sink-2-9.{ending}", f"run-2-TOVA-11.{ending}"]
        for file, trace, policy in zip(files, traces, policies, strict=True):
            if ending == "html":
                assert f'"policy":"{policy.label}"' in file.path().read_text(encoding="utf-8")
            elif ending == "csv":
                assert_allclose(pd.read_csv(file.path())["loss"][1:], trace.nll, atol=1e-4)
            else:
                assert_allclose(ex.open_trace(file.path()).nll, trace.nll, atol=1e-4)
