"""The dashboard as Voilà serves it."""

import pandas as pd
import psutil
import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench import driver
from explorer.bench.driver import choose, press, set_slider, settled, until
from tests import tiny
from tests.browser import screen
from tests.browser.screen import (
    assert_in_view,
    assert_is_not_live,
    assert_nothing_is_clipped,
    download,
    drag,
    panel,
    perplexity,
    read,
    upload,
    work_the_controls,
)
from tests.browser.test_leaving import say
from tests.browser.test_serving import kernels
from tests.browser.test_what_if import change, hide_the_first_token

AWKWARD = (
    "今天天气很好 🙂 <script>alert(1)</script> <b>x</b> <img src=x onerror=alert(1)> $a_b$ =1+1 "
)


def test_a_first_visit(page):
    with driver.serving(driver.DASHBOARD) as (url, _):
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url)
        expect(page.locator(".sx-waiting")).to_be_visible(timeout=60_000)
        expect(panel(page, "tiles")).to_contain_text("computing", timeout=90_000)
        settled(page, "s.step.index === 199 && s.plotly")
        controls = [page.get_by_role("slider", name=name) for name in ("Sinks", "Window")]
        controls.append(page.get_by_role("button", name="Play"))
        assert_in_view(page, *controls, *(panel(page, name) for name in screen.PANELS))
        healthy = perplexity(page)
        assert drag(page, "Sinks", -1) == 0
        expect(panel(page, "text").locator("aside")).to_have_css("opacity", "0.45")
        settled(page, "s.run.sinks === 0")
        assert perplexity(page) > 3 * healthy
        set_slider(page, "Sinks", 4)
        settled(page, "s.run.sinks === 4")
        assert perplexity(page) == healthy

        choose(page, "Compare with", "Window")
        settled(page, "s.beside.run")
        assert perplexity(page, second=True) > 3 * perplexity(page) == 3 * healthy
        press(page, "Stop comparing")
        settled(page, "!s.beside.run")
        hide_the_first_token(page, tiny.real())
        work_the_controls(page, tiny.real())
        assert [x for x in asked if x.startswith("http") and "//127.0.0.1:" not in x] == []

        for width, height in ((1280, 720), (390, 844)):
            page.set_viewport_size({"width": width, "height": height})
            assert_nothing_is_clipped(page)
            page.get_by_role("button", name="Switch theme").scroll_into_view_if_needed()
            assert_in_view(page, *controls)
        page.goto("about:blank")


def assert_literal(page):
    assert AWKWARD in "".join(page.locator(".sx-text [data-index]").all_text_contents())
    assert "\ufffd" not in page.locator(".sx-root").inner_text()
    assert page.locator(".sx-text :is(b, img, script)").count() == 0


def test_files_a_lost_kernel_and_a_reload(model_folder, page, tmp_path):
    options = ["--sinks", "2", "--window", "30", "--memory-mb", "1", "--dtype", "bfloat16"]
    with driver.serving([*driver.DASHBOARD, "--model", str(model_folder), *options]) as served:
        url, server = served
        page.emulate_media(color_scheme="dark")
        page.goto(url)
        settled(page, "s.run.budget === 32 && s.run.machine.includes('bfloat16')")
        expect(page.locator(".sx-root")).to_have_attribute("data-theme", "dark")
        screen.seek(page, 1000)
        saved = ex.open_trace(download(page, "Download run").path())
        assert not saved[400].has_attention and saved[1000].has_attention

        upload(page, "<b>big.txt", b"a" * 11_000_000)
        expect(page.locator(".sx-error")).to_contain_text(
            "<b>big.txt has 11.0 MB, and the limit is 10.0 MB"
        )
        upload(page, "mine.txt", (AWKWARD * 2).encode("gb18030"))
        settled(page, "s.status.note.includes('gb18030') && s.status.length < 200")
        assert_literal(page)
        set_slider(page, "Window", 9)
        choose(page, "Head", "2")
        screen.seek(page, 80)
        press(page, "Switch theme")
        table = pd.read_csv(download(page, "Download CSV").path())
        assert table["cache_tokens"].tolist() == [min(at + 1, 11) for at in range(81)]

        upload(page, "second.txt", ex.sample_text()[:600].encode())
        upload(page, "huge.txt", b"many words " * 100_000)
        settled(page, "s.status.length > 100000")
        choose(page, "Text", "second.txt")
        screen.open_study(page, "Sweep")
        page.get_by_role("textbox", name="Window sizes", exact=True).fill("8, 24")
        screen.run_study(page)
        press(page, "Live")
        choose(page, "Text", "mine.txt")
        settled(page, "s.status.length < 200")
        screen.seek(page, 80)
        page.get_by_role("checkbox", name="Zoom").check()
        change(page, 1, "Remove its value")
        screen.seek(page, 80)

        server_process = psutil.Process(server.pid)
        server_process.suspend()  # as if the network were gone
        try:
            assert_is_not_live(page)
        finally:
            server_process.resume()
        expect(page.locator(".sx-disconnected")).to_be_hidden()
        before = perplexity(page)
        kernels(server)[0].kill()
        set_slider(page, "Sinks", 0)
        page.wait_for_timeout(400)
        assert screen.opacity(panel(page, "map")) < 0.5
        assert_is_not_live(page)

        page.reload()
        settled(page, "s.run.policy === 'Sink(2, 9)' && s.step.index === 80 && s.head === 2")
        settled(page, "s.beside.run.policy === 'Knockout(Sink(2, 9), 1; from 80; value)'")
        assert perplexity(page) == pytest.approx(before, rel=0.02)
        press(page, "Stop comparing")
        expect(page.get_by_role("combobox", name="Text")).to_have_value("mine.txt")
        expect(page.locator(".sx-root")).to_have_attribute("data-theme", "light")
        expect(page.get_by_role("checkbox", name="Zoom")).to_be_checked()
        expect(page.get_by_role("option", name="second.txt")).to_be_attached()
        expect(page.locator(".sx-error")).to_contain_text("huge.txt was too long to be kept")
        expect(page.locator(".sx-error")).to_contain_text(
            "The result of Sweep was not kept over the reload. Press Run study to get it back."
        )
        screen.open_study(page, "Sweep")
        expect(page.get_by_role("textbox", name="Window sizes", exact=True)).to_have_value("8, 24")
        press(page, "Live")
        screen.seek(page, read(page, "s.status.length - 1"))
        download(page, "Download HTML").save_as(tmp_path / "run.html")

        choose(page, "Speed", "60 tokens/s")
        press(page, "Chat")
        say(page, "Hello")
        length = read(page, "s.status.length")
        choose(page, "Speed", "2 tokens/s")
        until(page, "s.settings.speed === 2")
        page.reload()
        settled(page, "s.run.chat")
        assert read(page, "[s.step.index + 1, s.status.playing]") == [length, False]
    assert_is_not_live(page)

    page.goto((tmp_path / "run.html").as_uri())
    settled(page)
    assert_literal(page)
