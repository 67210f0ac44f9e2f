import pandas as pd
import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench import driver
from explorer.bench.driver import press, set_slider, settled, slider, until
from tests import tiny
from tests.browser import screen
from tests.browser.screen import read

AWKWARD = (
    "今天天气很好 🙂 <script>alert(1)</script> <b>x</b> <img src=x onerror=alert(1)> $a_b$ =1+1 "
)


@pytest.fixture(scope="module")
def served(model_folder):
    with driver.serving(
        [*driver.DASHBOARD, "--model", str(model_folder), "--sinks", "2", "--window", "30"]
    ) as (url, _):
        yield url


def upload(page, name, data):
    page.locator("input[type=file]").set_input_files(
        {"name": name, "mimeType": "text/plain", "buffer": data}
    )


def download(page, name):
    with page.expect_download() as pending:
        press(page, name)
    return pending.value


def assert_literal(page):
    assert AWKWARD in "".join(page.locator(".sx-text [data-index]").all_text_contents())
    assert "\ufffd" not in page.locator(".sx-root").inner_text()
    assert page.locator(".sx-text :is(b, img, script)").count() == 0


def test_files_in_and_out(served, page, tmp_path):
    page.emulate_media(color_scheme="dark")
    page.goto(served)
    settled(page, "s.run.budget === 32")
    expect(page.locator(".sx-root")).to_have_attribute("data-theme", "dark")
    upload(page, "<b>big.txt", b"a" * 11_000_000)
    expect(page.get_by_role("alert")).to_contain_text(
        "<b>big.txt has 11.0 MB, and the limit is 10.0 MB"
    )
    upload(page, "mine.txt", (AWKWARD * 2).encode("gb18030"))
    settled(page, "s.status.note.includes('gb18030') && s.status.length < 200")
    assert_literal(page)
    expected = tiny.run(tiny.speaker(), ex.Sink(2, 30), AWKWARD * 2).trace
    screen.assert_shows(page, expected)

    table = pd.read_csv(download(page, "Download CSV").path())
    assert table["loss"][1:].tolist() == pytest.approx(expected.nll, abs=1e-3)
    download(page, "Download HTML").save_as(tmp_path / "run.html")
    saved = download(page, "Download run").path().read_bytes()
    set_slider(page, "Window", 9)
    settled(page, "s.run.budget === 11")
    upload(page, "run.sinktrace", saved)
    settled(page, "s.run.machine.includes('saved run')")
    screen.assert_shows(page, expected)

    page.goto((tmp_path / "run.html").as_uri())
    settled(page)
    assert_literal(page)


def test_every_study_draws_and_answers_clicks(served, page):
    page.goto(served)
    settled(page)
    for tab in ("Compare", "Recall", "Why sinks form", "Eviction cost", "Sweep"):
        press(page, tab)
        until(page, f"s.status.tab === '{tab}'")
        if tab == "Compare":
            set_slider(page, "Tokens", 256)
        press(page, "Run study")
        until(page, "s.study")
        expect(page.locator(".sx-study .scatterlayer .trace").first).to_be_attached()
        output = page.locator(".jp-OutputArea-output:has(.sx-root)")
        assert output.evaluate("(box) => box.scrollHeight - box.clientHeight") == 0
        if tab == "Compare":
            expect(page.locator(".sx-table td:first-child")).to_have_text(
                ["Sink(2, 30)", "Window(32)", "Dense", "Recompute(32)"]
            )
        if tab == "Eviction cost":
            page.locator('.sx-harmed [data-index="150"]').click()
            cost = ex.eviction_cost(
                tiny.speaker(), ex.sample_text(), ex.Sink(2, 30), max_tokens=256
            )
            boxed = page.locator(".sx-missed").evaluate_all(
                "(all) => all.map((e) => +e.dataset.index)"
            )
            assert boxed == sorted(cost.missed(150)["token"])

    assert pd.read_csv(download(page, "Download CSV").path()).shape[0] == 9
    cells = page.locator(".sx-study .nsewdrag").first
    cells.hover()
    expect(page.locator(".sx-study .hovertext")).to_contain_text("1 sinks, window 64")
    cells.click()
    expect(slider(page, "Window").locator(".widget-readout")).to_have_text("64")
    expect(slider(page, "Sinks").locator(".widget-readout")).to_have_text("1")


def test_the_exported_page_scrubs_with_no_network(page, tmp_path):
    ids = tiny.real().tokenizer(ex.sample_text())["input_ids"][:512]
    trace = tiny.run(tiny.real(), ex.Sink(4, 252), ids).trace
    ex.export_html(trace, tmp_path / "run.html")
    assert (tmp_path / "run.html").stat().st_size <= 15e6
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)
    page.goto((tmp_path / "run.html").as_uri())
    settled(page, "s.step.index === 511")
    expect(page.locator(".sx-left-out")).to_contain_text("of 270 heads. Left out:")
    before = screen.looks(page)
    page.get_by_label("Timeline").fill("300")
    screen.assert_all_change(page, before)
    page.get_by_label("Head", exact=True).select_option("5")
    until(page, "s.head === 5 && s.step.index === 300")
    screen.assert_shows(page, trace)
    press(page, "Play")
    until(page, "s.step.index > 305")
    assert read(page, "s.rows.size") == 512
    assert len(requests) == 1
