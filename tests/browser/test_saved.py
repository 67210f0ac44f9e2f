"""Runs and pictures that leave the page, and come back."""

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, press, set_slider, settled, until
from tests import own, tiny
from tests.browser import screen
from tests.browser.screen import download, fresh, panel, read, upload


def test_a_reopened_run_has_its_model_and_baselines_and_says_why_no_study_runs(lab):
    page = lab.show("policy=ex.Dense()", "tiny.real()")
    settled(page, "s.step.baselines.dense")
    choose(page, "Policy", "Sink")
    settled(page, "s.run.sinks && s.step.baselines.window && s.step.baselines.dense")
    tile = panel(page, "tiles").locator(".sx-tile-perplexity")
    figures, saved = tile.text_content(), download(page, "Download run").path().read_bytes()
    assert "window only" in figures and len(saved) > 11e6  # more than one message can hold
    set_slider(page, "Window", 9)
    settled(page, "s.run.budget === 13")
    upload(page, "run.sinktrace", saved)
    settled(page, "!s.run.live")
    expect(tile).to_have_text(figures)
    expect(page.locator(".sx-header")).to_contain_text(tiny.SMOL)
    screen.assert_shows(page, fresh(page, ex.Sink(4, 60), tiny.real()))
    press(page, "Sink tokens")
    settled(page, "s.sinks")
    assert "hidden state: not in a saved run" in screen.written(page, "sinks")
    press(page, "Studies")
    expect(page.get_by_role("button", name="Run study")).to_be_disabled()
    expect(page.locator(".sx-state")).to_contain_text("A saved run has no model")


def test_a_downloaded_page_ends_at_the_playhead(lab, page, tmp_path):
    lab.show()
    lab.execute("explorer._worker._spare_task = lambda runs: None")  # the baselines never catch up
    screen.seek(lab.page, 700)
    expect(panel(lab.page, "tiles")).to_contain_text("dense computing")
    download(lab.page, "Download HTML").save_as(tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri())
    expect(page.locator(".sx-notices")).to_contain_text("steps 189 to 700 of a run of 701 tokens")
    expect(panel(page, "tiles")).to_contain_text("dense not in this file")


def test_a_panel_is_saved_as_it_looks(lab, tmp_path):
    page = lab.show("'A \\x07 bell & <b>. ' + ex.sample_text()")
    until(page, f"{screen.CURVES}?.length")
    for name in ("map", "text", "charts"):
        card = panel(page, name)
        card.hover(position={"x": 3, "y": 3})
        card.screenshot(path=tmp_path / "seen.png")
        with page.expect_download() as pending:
            card.get_by_role("button", name="Save as an image").click()
        saved, seen = (Image.open(x) for x in (pending.value.path(), tmp_path / "seen.png"))
        assert abs(saved.width - 2 * seen.width) <= 4
        small = [
            np.array(x.convert("L").resize((48, 16)), float)[2:-1, 1:-1] for x in (saved, seen)
        ]
        assert np.corrcoef(small[0].ravel(), small[1].ravel())[0, 1] > 0.9, name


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
    expect(page.locator(".sx-notices")).to_contain_text("of 270 heads. It has no model")
    expect(page.locator(".sx-notices")).to_contain_text("every step of a run of 512 tokens")
    before = screen.looks(page)
    page.get_by_label("Timeline").fill("300")
    screen.assert_all_change(page, before)
    choose(page, "Head", "5")
    until(page, "s.head === 5 && s.step.index === 300")
    screen.assert_shows(page, trace)
    press(page, "Play")
    until(page, "s.step.index > 305")
    assert read(page, "s.rows.size") == 512
    assert len(requests) == 1


@pytest.mark.main_path
def test_the_exported_page_holds_what_it_says(page, tmp_path, model_folder):
    model = ex.load(model_folder, compile=False)
    ids = model.tokenizer(ex.sample_text())["input_ids"][:700]
    ids[100] = model.tokenizer(" password")["input_ids"][0]
    ex.export_html(tiny.run(model, ex.Sink(4, 28), ids).trace, tmp_path / "run.html")
    blocks = (tmp_path / "run.html").read_text().partition('id="common"')[2].partition("\n")[0]
    assert " password" not in blocks
    assert str(model_folder) not in blocks
    page.goto((tmp_path / "run.html").as_uri())
    settled(page, "s.step.index === 699")
    assert read(page, "[...s.tokens.keys()]") == [*range(4), *range(700 - 512 - 28, 700)]
    expect(page.locator(".sx-notices")).to_contain_text("steps 188 to 699")
    expect(page.locator(".sx-notices")).to_contain_text("the text of 32 earlier tokens")
    expect(page.locator(".sx-header")).to_contain_text(model_folder.name)
    page.get_by_label("Timeline").fill("188")
    settled(page, "s.step.index === 188")
    expect(panel(page, "text")).to_contain_text("156 more not shown")


def test_an_own_policys_page_explains_it_with_no_python(page, tmp_path):
    policy = own.scorer(lambda view: -view.keys.norm(dim=-1), "<b>Mine</b>", capacity=12)
    trace = tiny.run(tiny.speaker(), policy, ex.sample_text()[:300]).trace
    ex.export_html(trace, tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri())
    settled(page)
    expect(page.locator(".sx-header")).to_contain_text("<b>Mine</b>(12)")
    screen.assert_shows(page, trace)
    widths = [x.bounding_box()["width"] for x in (panel(page, "reasons"), page.locator(".sx-live"))]
    assert widths[0] == widths[1]
    panel(page, "reasons").locator("canvas").hover(position={"x": 300, "y": 60})
    shown = screen.tooltip(page)
    assert abs(float(shown["score"]) / float(shown["key norm"]) + 1) < 1e-3
