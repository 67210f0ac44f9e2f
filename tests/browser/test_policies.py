import nbformat
import numpy as np
import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import press, set_slider, settled, until
from tests import own, tiny
from tests.browser import screen
from tests.browser.screen import assert_all_change, choose, looks, read
from tests.browser.test_dashboard import fresh
from tests.test_examples import ROOT

GREEN = [0, 158, 115]


def run_cell(page, number, source):
    page.evaluate(
        """async ([number, source]) => {
            const notebook = jupyterapp.shell.currentWidget.content;
            notebook.activeCellIndex = number;
            notebook.activeCell.model.sharedModel.setSource(source);
            await jupyterapp.commands.execute("notebook:run-cell");
        }""",
        [number, source],
    )


def assert_scores(page, policy):
    step = fresh(page, policy)[-1]
    row = read(page, "((r) => [[...r.origins], [...r.scores]])(s.rows.get(s.step.index))")
    assert row[0] == step.origins[20, 0].tolist()
    assert row[1] == pytest.approx(step.scores[20, 0], rel=1e-2, abs=1e-4)


def test_a_policy_typed_in_a_cell_runs_live(lab, page):
    cells = nbformat.read(ROOT / "notebooks" / "6-write-your-own-policy.ipynb", 4).cells
    definition, display = [cell.source for cell in cells if cell.cell_type == "code"][:2]
    screen.open_notebook(page, lab)
    page.evaluate("jupyterapp.commands.execute('notebook:insert-cell-below')")
    run_cell(page, 1, definition)
    run_cell(page, 0, display)
    settled(page, "s.run.policy === 'Loud(64, protected=8)'")
    expect(page.locator('optgroup[label="Your own"] option')).to_have_text(["Loud"])
    expect(page.locator(".sx-text .sx-hint")).to_contain_text("whose values the heads draw on most")
    expect(page.locator(".sx-reasons")).to_be_visible()
    assert_scores(page, own.Loud(64, 8))

    set_slider(page, "Capacity", 40)
    page.get_by_label("Decay").fill("0.5")
    page.keyboard.press("Enter")
    settled(page, "s.run.policy === 'Loud(40, protected=8, decay=0.5)'")
    assert_scores(page, own.Loud(40, 8, decay=0.5))

    run_cell(page, 1, definition.replace("view.values", "view.valeus"))
    expect(page.locator(".sx-error")).to_contain_text(
        "layer 0: score raised AttributeError", timeout=60_000
    )
    expect(page.locator(".sx-error")).to_contain_text("view.valeus.norm(dim=-1)")
    edited = definition.replace(" * view.values.norm(dim=-1)", "").replace("Keeps the", "Edited:")
    run_cell(page, 1, edited)
    settled(page, "s.run.summary.startsWith('Edited')")
    expect(page.locator(".sx-error")).to_be_hidden()
    faded = own.scorer(lambda v: 0.5 * v.previous + v.attention.mean(1), capacity=40, protected=8)
    assert_scores(page, faded)


def marked_heads(page):
    """The (layer, group) pairs that have a green left edge on the head grid."""
    script = """() => {
        const canvas = document.querySelector(".sx-heads canvas");
        const [wide, high] = [(canvas.width - 94) / 30, (canvas.height - 20) / 3];
        const pixel = (x, y) => [...canvas.getContext("2d").getImageData(x, y, 1, 1).data];
        return Array.from({ length: 90 }, (_, i) =>
            pixel(44 + Math.floor(i / 3) * wide + 0.5, 2 + (i % 3 + 0.85) * high).slice(0, 3));
    }"""
    distance = np.abs(np.array(page.evaluate(script)) - GREEN).sum(1)
    return {divmod(place, 3) for place in np.flatnonzero(distance < 90).tolist()}


def test_the_newer_methods_show_what_they_keep_and_why(voila, page):
    page.goto(voila)
    settled(page)
    headings = page.locator("optgroup").evaluate_all("(all) => all.map((e) => e.label)")
    assert [heading.split(",")[0] for heading in headings] == [
        "By position",
        *["By score"] * 2,
        "By head",
    ]

    for name in ("Knorm", "ExpectedAttention", "AdaKV"):
        before = looks(page, ["reasons", "retention"])
        choose(page, "Policy", name)
        policy = getattr(ex, name).sized(64)
        settled(page, f"s.run.policy === '{policy.label}' && s.selection")
        assert_all_change(page, before, ["reasons", "retention"])
        trace = fresh(page, policy, prompt=160)
        page.locator(".sx-reasons canvas").hover(position={"x": 300, "y": 60})
        shown = screen.tooltip(page)
        expected = trace.selection.pooled[20, 0, int(shown["stream index"])]
        assert float(shown.get("score") or shown["pooled vote"]) == pytest.approx(
            expected, rel=1e-2
        )
        assert read(page, "s.step.cacheBytes") == trace[-1].cache_bytes
    expect(page.locator(".sx-tile-cache")).to_contain_text("fullest head")

    choose(page, "Policy", "DuoAttention")
    settled(page, "s.run.fullHeads")
    set_slider(page, "Full heads", 0.1)
    settled(page, "s.run.fullHeads.length === 9")
    page.wait_for_function(
        "document.querySelector('.sx-heads .sx-hint').innerText.includes('Green')"
    )
    before = looks(page, ["heads"])
    page.get_by_label("Layer", exact=True).select_option("0")
    assert_all_change(page, before, ["heads"])
    assert marked_heads(page) == set(ex.retrieval_heads(tiny.real()).top(0.1))

    plain = read(page, "s.step.cacheBytes")
    choose(page, "Bits", "8")
    settled(page, "s.run.policy.startsWith('Quantized(DuoAttention(10%')")
    assert read(page, "s.step.cacheBytes") == plain * 34 // 128
    press(page, "Step")
    until(page, "s.step.index === 200")


def test_an_own_policys_page_explains_it_with_no_python(page, tmp_path):
    policy = own.scorer(lambda view: -view.keys.norm(dim=-1), "<b>Mine</b>", capacity=12)
    trace = tiny.run(tiny.speaker(), policy, ex.sample_text()[:300]).trace
    ex.export_html(trace, tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri())
    settled(page)
    expect(page.locator(".sx-header")).to_contain_text("<b>Mine</b>(12)")
    screen.assert_shows(page, trace)
    page.locator(".sx-reasons canvas").hover(position={"x": 300, "y": 60})
    shown = screen.tooltip(page)
    assert float(shown["score"]) == pytest.approx(-float(shown["key norm"]), rel=1e-3)
