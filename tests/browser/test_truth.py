"""What is shown equals a fresh run with the settings shown, or is marked as not current."""

import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, number_of, press, set_slider, settled, until
from explorer.words import size_text
from tests import own, tiny
from tests.browser import screen
from tests.browser.notebook import IMPORTS
from tests.browser.screen import download, fresh, open_study, panel, perplexity, read, run_study

TEXT = ex.sample_text()[:400]
SHORT = "ex.sample_text()[:400]"
MINE = """from dataclasses import dataclass
SIGN = 1
def measure(view):
    return view.keys.norm(dim=-1)
@dataclass(frozen=True)
class Mine(ex.Scorer):
    def score(self, view):
        return SIGN * measure(view)
"""


def speaker():
    tokenizer = tiny.speaker().tokenizer
    return ex.wrap(tiny.build(vocab_size=len(tokenizer)), tokenizer, compile=False)


def assert_scores(lab, policy, model):
    """Both the tile and `explorer.trace` must have the losses of a fresh run."""
    trace = fresh(lab.look(), policy, model, text=TEXT)
    expected = np.exp(trace.nll[policy.budget + 1 :].mean())
    until(lab.page, f"Math.abs(s.step.perplexity / {expected} - 1) < 1e-4")
    settled(lab.page)
    assert perplexity(lab.page) == pytest.approx(expected, rel=1e-4)
    total = float(lab.ask("float(explorer.trace.nll.sum())"))
    assert total == pytest.approx(trace.nll.sum(), abs=0.01)
    return round(expected)


def test_a_constant_a_helper_a_widget_a_hook_and_a_weight_are_followed(lab):
    made = "model = ex.wrap(tiny.build(vocab_size=49152), tiny.speaker().tokenizer, compile=False)"
    button = """import ipywidgets
sign = ipywidgets.Button(description="Flip")
sign.on_click(lambda _: globals().update(SIGN=-SIGN))
sign"""
    shown = f"explorer = ex.Explorer(model, {SHORT}, Mine(16))\nexplorer"
    lab.write(f"{IMPORTS}{MINE}{made}\n{shown}", button)
    lab.run(0)
    lab.run(1)
    page, model, seen = lab.look(), speaker(), []

    def assert_follows(sign, part):
        policy = own.scorer(lambda view: sign * getattr(view, part).norm(dim=-1), capacity=16)
        seen.append(assert_scores(lab, policy, model))

    assert_follows(1, "keys")
    set_slider(page, "Capacity", 20)
    settled(page, "s.run.budget === 20")
    lab.execute("SIGN = -1")
    set_slider(page, "Capacity", 16)
    assert_follows(-1, "keys")
    lab.execute("def measure(view): return view.values.norm(dim=-1)")
    assert_follows(-1, "values")
    page.get_by_role("button", name="Flip").click()
    assert_follows(1, "values")

    lab.execute("explorer.policy = ex.Sink(2, 14)")
    seen.append(assert_scores(lab, ex.Sink(2, 14), model))
    lab.execute("before = explorer.trace")
    assert lab.ask("explorer.trace is before") == "True"  # nothing that it depends on has changed
    for change in (
        "model.hf_model.model.layers[0].mlp.down_proj.weight.data.neg_()",
        "model.hf_model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: 2 * out)",
    ):
        lab.execute(change)
        exec(change, {"model": model})
        seen.append(assert_scores(lab, ex.Sink(2, 14), model))
    assert len(set(seen)) == len(seen)

    lab.execute("epoch = explorer.session.setup.epoch")  # whose own end begins one more
    press(page, "Back")  # the page's own messages are not the user's code
    settled(page, "s.step.index === s.status.length - 2")
    assert lab.ask("explorer.session.setup.epoch - epoch") == "1"


def test_a_broken_definition_leaves_an_error_over_faded_results(lab):
    page = lab.show(f"{SHORT}, Mine(16)", before=MINE)
    error = page.locator(".sx-error")
    for right, wrong, words in (
        ("def score", "def scroe", "Mine has no method score"),
        ("view.keys", "view.kesy", "layer 0: score raised AttributeError"),
    ):
        lab.execute(MINE.replace(right, wrong))
        expect(error).to_contain_text(words)
        press(page, "Back")
        until(page, "s.painted && s.status.error")
        for name in ("map", "text", "cache", "tiles:not(.sx-second) .sx-tile-perplexity"):
            expect(panel(page, name)).to_have_css("opacity", "0.45")
        assert lab.execute("explorer.trace", check=False) == "ValueError"
    lab.execute(MINE.replace("SIGN = 1", "SIGN = -1"))
    settled(page, "!s.status.error")
    policy = own.scorer(lambda view: -view.keys.norm(dim=-1), capacity=16)
    screen.assert_shows(page, fresh(page, policy, text=TEXT))
    assert screen.opacity(panel(page, "map")) == 1


def test_the_text_and_the_model_are_set_from_code(lab):
    page, text = lab.show(SHORT), ex.sample_text("essay")[:350]
    lab.execute(f"explorer.text, explorer.model = {text!r}, tiny.speaker(num_hidden_layers=3)")
    settled(page, "s.run.layers === 3")
    expect(page.get_by_role("combobox", name="Text")).to_have_value("Your text (2)")
    model = tiny.speaker(num_hidden_layers=3)
    screen.assert_shows(page, fresh(page, ex.Sink(4, 60), model, text=text))


def test_the_perplexity_says_what_it_stands_beside(lab):
    page = lab.show(f"{SHORT}, ex.Sink(4, 20)")
    tiles, legend = panel(page, "tiles"), page.locator(".sx-charts .sx-legend")
    tile = tiles.locator(".sx-tile-perplexity")
    window = fresh(page, ex.Window(24), text=TEXT)
    expect(tile).to_contain_text(f"window only {np.exp(window.nll[25:].mean()):,.0f}")
    named = f"window only ({size_text(window[-1].cache_bytes)})"
    for policy, first in (
        ("ex.Quantized(ex.Sink(4, 20), 4)", 25),
        ("ex.DuoAttention([(0, 1)], 4, 20)", 25),
        ("ex.SnapKV(24, 4)", None),
    ):
        lab.execute(f"explorer.policy = {policy}")
        settled(page, f"s.run.policy.startsWith('{policy[3:9]}')")
        if first is None:  # its Prompt is longer than the text
            expect(tiles.locator(".sx-tile-cache")).to_contain_text("24 tokens")
            expect(tile).to_contain_text("all predicted before any eviction")
            notices = page.locator(".sx-notices")
            expect(notices).to_contain_text("nothing was evicted before any prediction")
            set_slider(page, "Prompt", first := 50)
            expect(notices).not_to_contain_text("nothing was evicted", use_inner_text=True)
        expected = np.exp(window.nll[first:].mean())
        near = "|".join(f"{expected + rounding:,.0f}" for rounding in (-1, 0, 1))
        expect(tile).to_contain_text(re.compile(f"{re.escape(named)} ({near})"))
        expect(legend).to_contain_text(named)
    screen.assert_nothing_is_clipped(page)
    screen.upload(page, "run.sinktrace", download(page, "Download run").path().read_bytes())
    settled(page, "!s.run.live")
    expect(tile).to_contain_text(named)


def test_compare_has_the_true_dense_cache_and_fades_when_its_size_changes(lab):
    page = lab.show(f"{SHORT}, ex.Quantized(ex.Sink(4, 20), 4)")
    open_study(page, "Compare")
    page.get_by_role("checkbox", name="Recompute").uncheck()
    run_study(page)
    rounded = [ex.Quantized(policy, 4) for policy in (ex.Sink(4, 20), ex.Window(24))]
    expected = ex.compare(tiny.speaker(), TEXT, [*rounded, ex.Dense()]).to_frame()
    table = pd.read_csv(download(page, "Download CSV").path())
    assert table["policy"].tolist() == expected["policy"].tolist()
    assert table["excess"].tolist() == pytest.approx(expected["excess"].tolist(), abs=1e-4)

    choose(page, "Format", "unrounded")
    choose(page, "Policy", "Dense")
    run_study(page)
    caption = page.locator(".sx-caption")
    expect(caption).to_contain_text("Sink(4, 20), Window(24), Dense")
    choose(page, "Policy", "Sink")
    set_slider(page, "Window", 30)
    choose(page, "Policy", "Dense")
    settled(page, "s.run.policy === 'Dense'")
    expect(page.locator(".sx-outdated")).to_have_css("opacity", "0.45")
    run_study(page)
    expect(caption).to_contain_text("Sink(4, 30), Window(34), Dense")


def test_a_winner_of_choose_opens_as_it_was_studied(lab):
    page, text = lab.show(), ex.sample_text("essay")
    choose(page, "Compare with", "Window")
    press(page, "Generate")
    choose(page, "Decoder", "Contrastive")
    open_study(page, "Choose")
    for box in page.locator(".sx-row-policies, .sx-row-formats").get_by_role("checkbox").all():
        box.set_checked(box.get_attribute("aria-label") == "SnapKV")
    screen.upload(page, "essay.txt", text.encode())
    expect(page.get_by_role("checkbox", name="essay.txt")).to_be_checked()
    set_slider(page, "Tokens", 400)
    page.get_by_role("textbox", name="Budgets in MB").fill("50 kB")
    run_study(page)
    choice = ex.choose(tiny.speaker(), [text], 0.05, policies=[ex.SnapKV], bits=[], max_tokens=400)
    press(page, choice.best.label)
    settled(page, "s.status.tab === 'Live' && s.status.mode === 'Read' && s.step.index === 399")
    expect(number_of(page, "Prompt")).to_have_value("271")
    assert read(page, "[s.run.policy, s.run.firstEviction]") == [choice.best.label, 271]
    assert not read(page, "s.beside.run")
    studied = choice.to_frame().set_index("policy")["perplexity"][choice.best.label]
    assert perplexity(page) == pytest.approx(studied, rel=1e-3)


def test_on_a_narrow_page_pairs_stay_together_and_name_their_policies(lab):
    page = lab.show(f"{SHORT}, ex.TOVA(24)")
    choose(page, "Compare with", "H2O")
    settled(page, "s.beside.run")
    labels, pairs = ["TOVA(24)", "H2O(12, 12)"], ["tiles", "text", "map", "cache", "positions"]
    script = """(all) => all
        .sort((a, b) => a.getBoundingClientRect().top - b.getBoundingClientRect().top)
        .map((e) => [
            e.className.match(/sx-(?!card)(\\w+)/)[1],
            e.querySelector(".sx-policy-name, .sx-lane-name")?.innerText,
        ])"""
    for width in (820, 768):
        page.set_viewport_size({"width": width, "height": 900})
        screen.assert_nothing_is_clipped(page)
        assert page.locator(".sx-live > :visible").evaluate_all(script) == [
            *([name, label] for name in (*pairs, "reasons", "retention") for label in labels),
            ["heads", labels[0]],
            ["charts", None],
        ]


def test_attention_that_cannot_be_recomputed_is_not_drawn(lab):
    random = "own.scorer(lambda view: torch.rand(view.origins.shape), capacity=200)"
    page = lab.show(f"policy={random}, memory_mb=1", before="import torch")
    screen.seek(page, 600)
    page.get_by_label("Timeline").fill("400")
    choose(page, "Head", "1")
    expect(page.locator(".sx-notices")).to_contain_text("depends on more than it is shown")
    settled(page, "s.step.index === 400 && s.head === 1")
    assert read(page, "s.rows.size") == 0
    assert screen.written(page, "map") == ["Older steps cannot be recomputed; see the note above."]
    press(page, "Play")
    until(page, "s.step.index > 402")
    lab.execute("explorer.close()")  # or it would draw the random numbers of the next test's model


def test_a_run_stops_where_the_models_frequencies_would_change(lab):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 150}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    made = f"hf_model = tiny.build(vocab_size=49152, rope_parameters={rope})"
    page = lab.show("policy=ex.Dense()", "ex.wrap(hf_model, tiny.speaker().tokenizer)", made)
    expect(page.locator(".sx-notices")).to_contain_text("The run stops after 150 tokens")
    expect(page.locator(".sx-place")).to_have_text("token 149 (0 to 149)")
    model = ex.wrap(tiny.build(vocab_size=49152, rope_parameters=rope), tiny.speaker().tokenizer)
    screen.assert_shows(page, fresh(page, ex.Dense(), model))
