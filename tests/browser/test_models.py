import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench.driver import choose, settled
from tests import tiny
from tests.browser import screen
from tests.browser.screen import fresh, read


@pytest.mark.parametrize(
    ("kind", "numbers", "note"),
    [
        ("qwen3_5", ["1", "3"], "fixed state of 2.6 kB, which still remembers evicted tokens"),
        ("gemma4", ["0", "1", "2", "3"], "2 of its 4 attention layers use the keys of an earlier"),
    ],
)
def test_a_hybrid_and_a_gemma_4_on_the_screen(lab, kind, numbers, note):
    sizes = {"family": kind}
    if kind == "gemma4":
        words = len(tiny.speaker().tokenizer)
        sizes |= {"vocab_size_per_layer_input": words, "sliding_window": 128}
    model = tiny.speaker(**sizes)
    page = lab.show(model=f"tiny.speaker(**{sizes})")
    expect(page.locator(".sx-notices")).to_contain_text(note)
    assert ("+ 2.6 kB state" in screen.panel(page, "tiles").inner_text()) == (kind == "qwen3_5")
    expect(page.get_by_label("Layer", exact=True).locator("option")).to_have_text(numbers)
    choose(page, "Layer", "3")
    settled(page, f"s.layer === {len(numbers) - 1}")
    assert lab.ask("explorer.layer") == "3"
    screen.assert_shows(page, fresh(page, ex.Sink(4, 60), model))
    page.locator(".sx-heads canvas").hover(position={"x": 50, "y": 5})
    expect(page.get_by_role("tooltip")).to_contain_text(f"Layer {numbers[0]}, head 0")

    choose(page, "Policy", "DuoAttention")
    settled(page, "s.run.fullHeads && s.retention")
    trace = fresh(page, ex.DuoAttention(0.25, 4, 60), model)
    assert read(page, "s.run.fullHeads") == trace.info.policy_facts.full_heads
    assert read(page, "s.step.cacheBytes") == trace[-1].cache_bytes


def test_learned_positions_are_not_said_to_shift(lab):
    page = lab.show(model="tiny.speaker(family='gpt2')")
    chosen = page.get_by_role("combobox", name="Positions").locator(":checked")
    expect(chosen).to_have_text("shifted (runs as stale)")
    expect(screen.panel(page, "positions")).to_contain_text("cannot shift")
