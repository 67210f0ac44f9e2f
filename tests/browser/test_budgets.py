"""From texts to budgets by head, live beside even ones, and to a file and back."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, press, set_slider, settled, until
from tests import tiny
from tests.browser.screen import (
    download,
    drag,
    fresh,
    open_study,
    panel,
    perplexity,
    read,
    run_study,
    upload,
    written,
)
from tests.browser.test_studies import tick_only, type_in

CURVE = "document.querySelector('.sx-budgets .sx-plot')"
TEXTS = [ex.sample_text()[start : start + 500] for start in range(0, 3000, 500)]


def upload_texts(page):
    upload(page, "texts.csv", pd.DataFrame({"text": TEXTS}).to_csv().encode())
    expect(page.get_by_role("checkbox", name="texts.csv")).to_be_checked()


def numbers_in(page, name):
    """The cells come first, layer by layer."""
    return np.reshape([int(each) for each in written(page, name)[:4]], (2, 2))


def test_from_texts_to_a_fitted_policy_beside_the_even_one_and_to_a_file(lab):
    page, model = lab.show(), tiny.speaker()
    expected = ex.head_budgets(model, TEXTS)
    open_study(page, "Budgets by head")
    upload_texts(page)
    run_study(page)
    expect(page.locator(".sx-finding")).to_have_text(expected.summary)

    first = numbers_in(page, "budgets")
    assert drag(page, "Mean budget", 90) > expected.usual_tokens
    settled(page)
    assert numbers_in(page, "budgets").sum() > first.sum()
    set_slider(page, "Mean budget", 40)
    settled(page)
    fitted = expected.policy(40)
    assert numbers_in(page, "budgets").tolist() == [*map(list, fitted.capacities)]
    assert np.ptp(fitted.capacities) > 10
    expect(page.locator(".sx-outdated")).to_have_count(0)

    canvas = panel(page, "budgets").locator("canvas")
    for layer, group, x, y in ((0, 1, 100, 55), (1, 0, canvas.bounding_box()["width"] - 20, 10)):
        canvas.click(position={"x": x, "y": y})
        name = f"Layer {layer}, key-value head {group}"
        expect(panel(page, "budgets").locator("h4")).to_contain_text(name)
        until(page, f"{CURVE}.layout.shapes[0].x0 === {fitted.capacities[layer][group]}")
        curve = read(page, f"{CURVE}.data[1]")
        assert curve["x"] == expected.sizes.tolist()
        harm = [value or 0 for value in curve["y"]]  # the curve ends where the harm does
        assert harm == pytest.approx(expected.harm[layer, group], rel=1e-2)
    file = download(page, "Download the policy").path()
    assert ex.open_policy(file).capacities == fitted.capacities

    press(page, "Open beside even budgets")
    settled(page, f"s.run.policy === '{fitted.label}' && s.beside.run?.policy === 'H2O(20, 20)'")
    text = max(TEXTS, key=lambda each: len(model.tokenizer(each.strip())["input_ids"]))
    ours, even = (fresh(page, policy, text=text) for policy in (fitted, ex.H2O(20, 20)))
    assert numbers_in(page, "held").tolist() == [*map(list, fitted.capacities)]
    expect(panel(page, "held", second=True)).to_contain_text("40 keys each, and 160 in all")
    assert 0.97 * even[-1].cache_bytes <= ours[-1].cache_bytes <= even[-1].cache_bytes
    assert read(page, "s.step.cacheBytes") == ours[-1].cache_bytes
    start = read(page, "s.step.scoredFrom") - 1
    for second, trace in enumerate((ours, even)):
        scored = np.exp(trace.nll[start:].mean())
        assert perplexity(page, second) == pytest.approx(scored, rel=1e-3)

    press(page, "Stop comparing")
    choose(page, "Policy", "Sink")
    settled(page, "s.run.policy === 'Sink(4, 36)'")
    expect(panel(page, "held")).to_be_hidden()
    choose(page, "Policy", "PerHead")
    settled(page, f"s.run.policy === '{fitted.label}'")
    choose(page, "Policy", "Window")
    upload(page, "mine.json", file.read_bytes())
    settled(page, f"s.run.policy === '{fitted.label}'")
    press(page, "More")
    choose(page, "Format", "8 bits")
    settled(page, "s.run.format")
    again = ex.open_policy(download(page, "Download policy").path())
    assert again.label == ex.Quantized(fitted, bits=8).label

    upload(page, "cut.json", file.read_bytes()[:150])
    expect(page.locator(".sx-error")).to_contain_text("cut.json")
    ex.PerHead(ex.H2O, [[8, 16]] * 3).save(other := file.with_name("other.json"))
    upload(page, "other.json", other.read_bytes())
    expect(page.locator(".sx-error")).to_contain_text("is for 3 layers of 2 key-value heads")
    settled(page, f"s.run.policy === '{again.label}'")

    open_study(page, "Choose")
    expect(page.get_by_role("checkbox", name="PerHead")).to_have_count(0)
    tick_only(page, "H2O")
    type_in(page, "Budgets in MB", "0.01")
    page.get_by_role("checkbox", name="Fit a budget to each head").check()
    run_study(page)
    choice = ex.choose(model, TEXTS, 0.01, policies=[ex.H2O], formats=[], fit=True)
    expect(page.locator(".sx-study td:first-child")).to_have_text(list(choice.policies))
    label = next(each for each in choice.policies if "PerHead" in each)
    press(page, label)
    settled(page, f"s.run.policy === '{choice.policies[label].label}'")
    expect(panel(page, "held")).to_be_visible()
