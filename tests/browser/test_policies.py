import nbformat
import numpy as np
import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, press, set_slider, settled, until
from tests import own, tiny
from tests.browser import screen
from tests.browser.notebook import IMPORTS
from tests.browser.screen import assert_all_change, fresh, looks, panel, read
from tests.test_examples import ROOT

GREEN = [0, 158, 115]


def assert_scores(page, policy):
    step = fresh(page, policy)[-1]
    row = read(page, "((r) => [[...r.origins], [...r.scores]])(s.rows.get(s.step.index))")
    assert row[0] == step.origins[1, 0].tolist()
    assert row[1] == pytest.approx(step.scores[1, 0], rel=1e-2, abs=1e-4)


def test_a_policy_typed_in_a_cell_runs_live(lab):
    cells = nbformat.read(ROOT / "notebooks" / "6-write-your-own-policy.ipynb", 4).cells
    definition = next(cell.source for cell in cells if cell.cell_type == "code")
    lab.write(f"{IMPORTS}ex.Explorer(tiny.speaker(), policy=Loud(64, 8))", definition)
    lab.run(1)
    lab.run(0)
    page = lab.look("s.run.policy === 'Loud(64, protected=8)'")
    picker = page.get_by_role("combobox", name="Policy")
    assert "Loud" in picker.locator('[label="Your own"] option').all_text_contents()
    expect(panel(page, "text")).to_contain_text("whose values the heads draw on most")
    expect(panel(page, "reasons")).to_be_visible()
    assert_scores(page, own.Loud(64, 8))

    set_slider(page, "Capacity", 40)
    page.get_by_label("Decay").fill("0.5")
    page.keyboard.press("Enter")
    settled(page, "s.run.policy === 'Loud(40, protected=8, decay=0.5)'")
    assert_scores(page, own.Loud(40, 8, decay=0.5))

    lab.run(1, definition.replace("view.values", "view.valeus"))
    page.locator(".sx-page").scroll_into_view_if_needed()
    expect(page.locator(".sx-error")).to_contain_text(
        "layer 0: score raised AttributeError", timeout=60_000
    )
    expect(page.locator(".sx-error")).to_contain_text("view.valeus.norm(dim=-1)")
    edited = definition.replace(" * view.values.norm(dim=-1)", "").replace("Keeps the", "Edited:")
    lab.run(1, edited)
    lab.look("s.run.summary.startsWith('Edited')")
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


def test_the_newer_methods_show_what_they_keep_and_why(lab):
    page = lab.show()
    groups = page.get_by_role("combobox", name="Policy").locator("optgroup")
    headings = groups.evaluate_all("(all) => all.map((e) => e.label)")
    assert [heading.split(",")[0] for heading in headings[:5]] == [
        "By position",
        *["By score"] * 3,
        "By head",
    ]

    for name in ("Knorm", "ExpectedAttention", "AdaKV", "KVzip"):
        before = looks(page, ["reasons", "retention"])
        choose(page, "Policy", name)
        policy = getattr(ex, name).sized(64)
        settled(page, f"s.run.policy === '{policy.label}' && s.selection")
        assert_all_change(page, before, ["reasons", "retention"])
        trace = fresh(page, policy, prompt=160)
        panel(page, "reasons").locator("canvas").hover(position={"x": 300, "y": 60})
        shown = screen.tooltip(page)
        expected = trace.selection.pooled[1, 0, int(shown["stream index"])]
        assert float(shown.get("score") or shown["pooled vote"]) == pytest.approx(
            expected, rel=1e-2
        )
        assert read(page, "s.step.cacheBytes") == trace[-1].cache_bytes
        if name in ("AdaKV", "KVzip"):
            expect(panel(page, "tiles")).to_contain_text("fullest head")

    chosen = trace.selection
    assert float(shown["cut-off"]) == pytest.approx(chosen.pooled[~chosen.kept].max(), rel=1e-2)
    assert "cut-off" in screen.written(page, "reasons")
    expect(panel(page, "reasons")).to_contain_text("The model was asked to repeat the prompt.")
    expect(panel(page, "reasons")).to_contain_text(f"kept {chosen.kept[1, 0].sum()} of 160 keys")
    since_the_cut = len(trace) - 1 - 160
    held = chosen.kept.sum(-1) + since_the_cut
    expect(panel(page, "held")).to_contain_text(f"{held.min()} to {held.max()} keys")
    expect(panel(page, "held")).to_contain_text("before this token is added")
    expect(panel(page, "tiles")).to_contain_text(f"{held.max() + 1} tokens")
    assert "KV head 0" in screen.written(page, "held")
    text_height = panel(page, "text").locator(".sx-scroller").bounding_box()["height"]
    assert -text_height % 23 <= 3  # no line of 23 pixels loses the tops of its letters


def test_full_heads_are_marked(lab):
    page = lab.show("policy=ex.DuoAttention(0.25, 4, 60)", "tiny.real()")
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
    press(page, "More")
    choose(page, "Format", "8 bits")
    settled(page, "s.run.policy.startsWith('Quantized(DuoAttention(10%')")
    assert read(page, "s.step.cacheBytes") == plain * 34 // 128
    press(page, "Step")
    until(page, "s.step.index === 200")


def test_the_scoring_policies(lab):
    page = lab.show()
    choose(page, "Policy", "SnapKV")
    settled(page, "s.selection && s.retention")
    before = looks(page, ["reasons", "retention"])
    set_slider(page, "Capacity", 48)
    settled(page, "s.run.policy === 'SnapKV(48, 16, 7)'")
    assert_all_change(page, before, ["reasons", "retention"])
    trace = fresh(page, ex.SnapKV(48, 16, 7), prompt=160)
    screen.assert_shows(page, trace)
    evicted = page.locator(".sx-reading [data-index].sx-is-evicted").evaluate_all(
        "(all) => all.map((e) => +e.dataset.index)"
    )
    assert set(evicted) == set(range(200)) - set(trace[-1].origins[1, 0].tolist())
    panel(page, "reasons").locator("canvas").hover(position={"x": 300, "y": 60})
    shown = screen.tooltip(page)
    assert float(shown["pooled vote"]) == pytest.approx(
        trace.selection.pooled[1, 0, int(shown["stream index"])], rel=1e-2
    )
    megabytes = read(page, f"{screen.CURVES}.find((c) => c.name === 'cache').y")
    assert megabytes[160] < megabytes[199] == pytest.approx(trace[-1].cache_bytes / 1e6)
    expect(panel(page, "text")).to_contain_text("the cache grows again")

    for name, policy in (("H2O", ex.H2O(24, 24)), ("TOVA", ex.TOVA(48))):
        choose(page, "Policy", name)
        settled(page, f"s.run.policy === '{policy.label}'")
        assert_scores(page, policy)
        expect(panel(page, "reasons")).to_be_visible()


def test_lookahead(lab):
    page, prompt = lab.show("'Brief.'", "tiny.real()"), ("The cat sat on the mat. " * 4).strip()
    press(page, "Generate")
    choose(page, "Decoder", "Lookahead")
    page.get_by_placeholder("The start of a text").fill(prompt)
    page.keyboard.press("Enter")
    settled(page, "s.tokens.get(1)?.text === ' cat' && s.step.index > 50")
    press(page, "Pause")
    settled(page, "!s.status.playing && s.step.lookahead.timing.tokens === s.step.lookahead.tokens")
    index, greedy = read(page, "s.step.index"), tiny.run(tiny.real(), ex.Sink(4, 60), prompt)
    tiny.written(greedy, index + 1 - len(greedy))
    assert (
        read(page, "[...s.tokens].sort((a, b) => a[0] - b[0]).map(([, t]) => t.text).join('')")
        == greedy.trace.text
    )
    written = read(page, "s.step.lookahead.tokens")
    expect(panel(page, "lookahead")).to_contain_text(f"wrote the same first {written} tokens")
    expect(page.locator(".sx-guess")).to_have_count(4 * 7)
    expect(page.locator(".sx-verdict")).to_contain_text("tokens per pass")
    expect(page.locator(".sx-verdict")).to_contain_text("wall time")
    assert float(page.locator(".sx-verdict b").first.inner_text()) > 1
    for back in range(1, 12):
        if page.locator(".sx-agreed").count() > 1:
            break
        press(page, "Back")
        settled(page, f"s.step.index === {index - back}")
    assert page.locator(".sx-agreed").count() > 1


def test_the_words_say_what_runs(lab):
    page = lab.show("policy=ex.Dense()")
    page.evaluate(
        """() => {
            window.seen = new Set();
            document.querySelector(".sx-page").addEventListener("sx-painted", ({ target }) => {
                const text = target.querySelector(".sx-text");
                const evicts = Boolean(text.querySelector("[data-index].sx-is-evicted"));
                seen.add(`${evicts} ${text.querySelector(".sx-hint").textContent.split(" ", 1)}`);
            });
        }"""
    )
    choose(page, "Policy", "Recompute")
    settled(page, "s.run.policy === 'Recompute(64)'")
    assert set(page.evaluate("[...seen]")) - {"false Keeps"} == {"true Reads"}

    choose(page, "Policy", "Window")
    settled(page, "s.run.policy === 'Window(64)'")
    for name in ("text", "positions"):
        assert "sink" not in panel(page, name).inner_text()
    choose(page, "Policy", "SnapKV")
    set_slider(page, "Capacity", 200)
    expect(page.locator(".sx-notices")).to_contain_text("160 tokens fit in SnapKV(200, 16, 7)")


def test_periodic_policies_show_their_last_cut_and_a_saw_tooth(lab):
    page = lab.show()
    for name in ("RKV", "TriAttention"):
        choose(page, "Policy", name)
        policy = getattr(ex, name).sized(64)
        settled(page, f"s.run.policy === '{policy.label}'")
        trace = fresh(page, policy)
        screen.assert_shows(page, trace)
        cut = [step for step in trace if step.scores is not None][-1]
        expect(panel(page, "reasons")).to_contain_text(
            f"went after token {cut.index}, and go every"
        )
        panel(page, "reasons").locator("canvas").hover(position={"x": 300, "y": 60})
        shown, head = screen.tooltip(page), tuple(read(page, "[s.layer, s.head]"))
        slot = cut.origins[head].tolist().index(int(shown["stream index"]))
        assert float(shown["score"]) == pytest.approx(cut.scores[head][slot], rel=1e-2)
        curve = f"{screen.CURVES}.find((each) => each.name === 'cache')"
        x, sizes = page.evaluate(f"[[...{curve}.x], [...{curve}.y]]")
        assert sizes == pytest.approx([trace[at].cache_bytes / 1e6 for at in x], rel=1e-3)
        assert sizes[x.index(cut.index)] < 0.7 * sizes[x.index(cut.index - 1)]

    press(page, "More")
    page.get_by_role("checkbox", name="Shifted").check()
    settled(page, "s.run.policy.startsWith('Shifted(TriAttention')")
    screen.assert_shows(page, fresh(page, ex.Shifted(policy)))
    choose(page, "Policy", "Knorm")
    choose(page, "When", "every so many tokens")
    set_slider(page, "Every", 10)
    settled(page, "s.run.period === 10")
    screen.assert_shows(page, fresh(page, ex.Knorm(64, 0, 10)))

    set_slider(page, "Every", 256)
    settled(page, "s.run.period === 256")
    assert "The first cut is still to come." in screen.written(page, "reasons")
    screen.seek(page, 560)
    cut = [step for step in fresh(page, ex.Knorm(64, 0, 256)) if step.scores is not None][-1]
    expect(panel(page, "reasons")).to_contain_text(f"went after token {cut.index}, and go every")
    assert read(page, "[...s.cut.scores]") == pytest.approx(cut.scores[head], rel=1e-3)


def test_a_format_shows_its_error_by_layer_beside_the_unrounded_cache(lab):
    page = lab.show("policy=ex.Sink(2, 20)")
    expect(panel(page, "rounding")).to_be_hidden()
    press(page, "More")
    choose(page, "Format", "4 bits")
    page.get_by_role("button", name="Beside unrounded").click()
    set_slider(page, "Window", 30)
    settled(
        page,
        "s.run.policy === 'Quantized(Sink(2, 30), 4)' && s.beside?.run.policy === 'Sink(2, 30)'",
    )
    rounded = fresh(page, ex.Quantized(ex.Sink(2, 30), 4))
    screen.assert_shows(page, fresh(page, ex.Sink(2, 30)), second=True)
    errors = np.mean([step.rounding_error for step in rounded], 0)
    assert read(page, "[...s.step.rounding]") == pytest.approx(errors.ravel(), rel=0.02)
    assert "layer" in screen.written(page, "rounding")
    assert not screen.has_colour(page, "rounding", GREEN)  # which is the second policy's
