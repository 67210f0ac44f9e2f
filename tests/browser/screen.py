"""Reading the screen as a user would, and checking it against a Stream."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import STORE, choose, number_of, press, settled, until
from tests import tiny

CURVES = "document.querySelector('.sx-charts .sx-plot').data"
PANELS = ["tiles", "text", "map", "heads", "charts", "cache", "positions"]


def read(page, expression):
    return page.evaluate(f"((s) => {expression})({STORE})")


def fresh(page, policy, model=None, prompt=0, text=None):
    """A Stream's trace up to the step on show."""
    model = model or tiny.speaker()
    ids = model.tokenizer(text or ex.sample_text())["input_ids"][: read(page, "s.step.index") + 1]
    return tiny.run(model, policy, ids[:prompt], ids[prompt:]).trace


def seek(page, index):
    page.get_by_label("Timeline").fill(str(index))
    settled(page, f"s.step.index === {index} && s.rows.has({index})")


def upload(page, name, data):
    page.locator(".sx-root input[type=file]").set_input_files(
        {"name": name, "mimeType": "text/plain", "buffer": data}
    )


def download(page, name):
    with page.expect_download() as pending:
        press(page, name)
    return pending.value


def opacity(locator):
    """As it is seen, through all that is around it."""
    return locator.evaluate(
        "function seen(e) { return e ? getComputedStyle(e).opacity * seen(e.parentElement) : 1; }"
    )


def panel(page, name, second=False):
    return page.locator(f".sx-{name}{'.sx-second' if second else ':not(.sx-second)'}")


def written(page, name):
    """The labels that a canvas panel writes when it is next drawn."""
    script = """async (canvas) => {
        const [pen, words] = [canvas.getContext("2d"), []];
        pen.fillText = (text, x, y) => {
            const size = pen.measureText(text);
            const within = [x - size.actualBoundingBoxLeft, x + size.actualBoundingBoxRight]
                .map((x) => pen.getTransform().transformPoint({ x, y }))
                .every(({ x, y }) => Math.min(x, y, canvas.width - x, canvas.height - y) >= -1);
            words.push([String(text), within]);
        };
        for (const last of [false, true]) {
            canvas.dispatchEvent(new Event("sx-resize", { bubbles: true }));
            await new Promise(requestAnimationFrame);
            if (!last) delete pen.fillText;
        }
        return words;
    }"""
    words = panel(page, name).locator("canvas").evaluate(script)
    assert [text for text, within in words if not within] == [], name
    return [text for text, _ in words]


def looks(page, names=PANELS):
    """What each panel holds now: its pixels, or its markup."""
    script = """(names) => names.map((name) => {
        const panel = document.querySelector(`.sx-${name}`);
        return panel.querySelector("canvas")?.toDataURL() ?? panel.innerHTML;
    })"""
    return page.evaluate(script, names)


def assert_all_change(page, before, names=PANELS):
    script = """([names, before]) => names.every((name, i) => {
        const panel = document.querySelector(`.sx-${name}`);
        return (panel.querySelector("canvas")?.toDataURL() ?? panel.innerHTML) !== before[i];
    })"""
    page.wait_for_function(script, arg=[names, before], polling=200)


def has_colour(page, name, colour, second=False):
    script = """(canvas, rgb) => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.some((_, at) => at % 4 === 0 && rgb.every((part, i) => data[at + i] === part));
    }"""
    return panel(page, name, second).locator("canvas").evaluate(script, colour)


def tooltip(page):
    tip = page.get_by_role("tooltip")
    expect(tip).to_be_visible()
    return dict(
        zip(tip.locator("dt").all_inner_texts(), tip.locator("dd").all_inner_texts(), strict=True)
    )


def assert_shows(page, trace, second=False):
    """The playhead's step as drawn: the map's rows, the figures, the tooltip and the chart."""
    lane = "s.beside" if second else "s"
    index, layer, head = read(page, f"[{lane}.step.index, {lane}.layer, {lane}.head]")
    step, tiles = trace[index], panel(page, "tiles", second)
    parts = "[r.index, [...r.origins], [...r.positions], [...r.attention]]"
    rows = json.loads(read(page, f"JSON.stringify([...{lane}.rows.values()].map((r) => {parts}))"))
    assert {row[0] for row in rows} >= set(range(max(0, index - 127), index + 1))
    for row in rows:
        assert row[1] == trace[row[0]].origins[layer, head].tolist()
        assert row[2] == trace[row[0]].positions[layer, head].tolist()
        assert_allclose(row[3], trace[row[0]].attention[layer, head], atol=1e-3)
    assert_allclose(read(page, f"[...{lane}.step.sinkMass]"), step.sink_mass.ravel(), atol=1e-3)
    assert float(tiles.locator(".sx-tile-mass b").inner_text()[:-1]) == pytest.approx(
        100 * step.sink_mass.mean(), abs=0.6
    )
    expect(tiles.locator(".sx-tile-cache b")).to_have_text(f"{step.cache_tokens} tokens")

    # A token that only begins a character has no width to point at.
    held = step.origins[layer, head].tolist()
    slot = next(slot for slot in range(-3, -len(held), -1) if trace[held[slot]].text)
    origin = held[slot]
    text = panel(page, "text", second)
    assert (
        text.locator("li > :first-child").first.text_content().strip()
        in step.likeliest[0][0].replace("\n", "↵") + "␣"
    )
    text.locator(f'[data-index="{origin}"]').hover()
    until(page, f"s.pointed === {origin}")
    shown = tooltip(page)
    assert int(shown["position id"]) == step.positions[layer, head, slot]
    for name, values in (
        ("attention", step.attention),
        ("logit", step.attention_logits),
        ("key norm", step.key_norms),
        ("value norm", step.value_norms),
    ):
        assert float(shown[name]) == pytest.approx(values[layer, head, slot], rel=5e-3, abs=1e-3)
    page.mouse.move(0, 0)
    until(page, "s.pointed === null")

    until(page, f"{CURVES}?.[0].x.at(-1) === {index}")
    name = "second policy" if second else "this run"
    loss = read(
        page,
        f"{CURVES}.find((c) => c.name === '{name}').y.at(-1)",
    )
    assert loss == pytest.approx(trace.nll[index - 16 : index].mean(), abs=1e-3)


def assert_map_pixels(page, step, second=False):
    """By slot, the newest row's darkness must rank its keys as their attention does."""
    layer, head = read(page, "[s.layer, s.head]")
    before = looks(page, ["map"])
    choose(page, "Keys by", "cache slot")
    assert_all_change(page, before, ["map"])
    attention = step.attention[layer, head]
    script = """(canvas) => {
        const pen = canvas.getContext("2d");
        return [...pen.getImageData(104, pen.canvas.height - 67, pen.canvas.width - 166, 1).data];
    }"""
    green = np.array(panel(page, "map", second).locator("canvas").evaluate(script))[1::4]
    sinks = read(page, "s.beside.run.massTokens" if second else "s.run.massTokens")
    start, window = sinks * max(12, len(green) / len(attention)), attention[sinks:]
    centres = start + (np.arange(len(window)) + 0.5) * (len(green) - start) / len(window)
    assert np.corrcoef(green[centres.astype(int)], np.log(window.clip(1e-4)))[0, 1] < -0.95
    choose(page, "Keys by", "stream index")


def drag(page, name, value):
    slider = page.get_by_role("slider", name=name, exact=True)
    box, most = slider.bounding_box(), int(slider.get_attribute("max"))
    slider.hover()
    page.mouse.down()
    page.mouse.move(box["x"] + 8 + (box["width"] - 16) * value / most, box["y"], steps=4)
    page.mouse.up()
    return int(number_of(page, name).input_value())


def perplexity(page, second=False):
    shown = panel(page, "tiles", second).locator(".sx-tile-perplexity b").inner_text()
    return float(shown.replace(",", ""))


def assert_in_view(page, *locators):
    size = page.viewport_size
    for locator in locators:
        box = locator.bounding_box()
        assert 0 <= box["y"] <= size["height"] - box["height"], locator
        assert 0 <= box["x"] <= size["width"] - box["width"], locator


def assert_nothing_is_clipped(page):
    page.wait_for_function(
        """[...document.querySelectorAll('.sx-root, .sx-card, .sx-tile *, #rendered_cells')]
        .every((e) => e.scrollWidth <= e.clientWidth + 1 &&
            (!e.matches('.sx-tile, .sx-text') || e.scrollHeight <= e.clientHeight))"""
    )
    for name in ("map", "cache", "positions", "heads"):
        assert written(page, name)


def work_the_controls(page, model):
    before = looks(page)
    press(page, "Step")
    until(page, "s.step.index === 200")
    assert_all_change(page, before)
    press(page, "Play")
    until(page, "s.step.index > 205")
    sinks, window = drag(page, "Sinks", 2), drag(page, "Window", 80)
    assert sinks == 2 and 70 < window < 90
    settled(page, f"s.run.sinks === 2 && s.run.budget === {2 + window} && s.status.playing")
    assert_all_change(page, looks(page))
    press(page, "Pause")
    until(page, "!s.status.playing")
    page.locator(".sx-heads canvas").click(position={"x": 46, "y": 5})
    settled(page, "s.layer === 0 && s.head === 0")
    choose(page, "Head", "3")
    settled(page, "s.head === 3")
    trace = fresh(page, ex.Sink(sinks, window), model)
    assert_shows(page, trace)
    assert_map_pixels(page, trace[-1])
    scored = trace.nll[sinks + window + 1 :]
    assert perplexity(page) == pytest.approx(np.exp(scored.mean()), abs=0.06, rel=1e-3)


def assert_is_not_live(page):
    expect(page.get_by_role("status").filter(has_text="no longer live")).to_be_visible(timeout=15e3)
    expect(page.get_by_role("slider", name="Sinks", exact=True)).to_be_disabled()
    expect(page.get_by_role("button", name="Step")).to_be_disabled()
    assert opacity(panel(page, "map")) < 0.5
    icons = "(all) => all.some((e) => getComputedStyle(e, ':before').display !== 'none')"
    assert not page.locator(".sx-host, .sx-host > *").evaluate_all(icons)


def open_study(page, name):
    press(page, "Studies")
    press(page, name)
    until(page, f"s.studies?.name === '{name}'")


def run_study(page):
    press(page, "Run study")
    settled(page, "!s.studies.running && (s.status.error || (s.study && !s.studies.outdated))")
