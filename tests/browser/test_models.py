import pytest
from playwright.sync_api import expect

import explorer as ex
from explorer.bench import driver
from explorer.bench.driver import settled
from tests import tiny
from tests.browser import screen
from tests.browser.screen import choose, read


@pytest.mark.parametrize(
    ("kind", "numbers", "note"),
    [
        ("qwen3_5", ["1", "3"], "fixed state of 2.6 kB, which still remembers evicted tokens"),
        ("gemma4", ["0", "1", "2", "3"], "2 of its 4 attention layers use the keys of an earlier"),
    ],
)
def test_a_hybrid_and_a_gemma_4_on_the_screen(page, tmp_path, kind, numbers, note):
    tokenizer = tiny.speaker().tokenizer
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    if kind == "gemma4":
        sizes |= {"vocab_size_per_layer_input": len(tokenizer), "sliding_window": 128}
    model = ex.wrap(tiny.build(kind, **sizes), tokenizer)
    for part in (model.hf_model, tokenizer):
        part.save_pretrained(tmp_path)
    ids = tokenizer(ex.sample_text())["input_ids"]

    with driver.serving([*driver.DASHBOARD, "--model", str(tmp_path)]) as (url, _):
        page.goto(url)
        settled(page, "s.step.index === 199 && s.plotly")
        expect(page.locator(".sx-notices")).to_contain_text(note)
        assert ("+ 2.6 kB state" in page.locator(".sx-tile-cache").inner_text()) == (
            kind == "qwen3_5"
        )
        layers = page.get_by_label("Layer", exact=True)
        expect(layers.locator("option")).to_have_text(numbers)
        layers.select_option(label="3")
        settled(page, f"s.layer === {len(numbers) - 1}")
        screen.assert_shows(page, tiny.run(model, ex.Sink(4, 60), ids[:200]).trace)
        page.locator(".sx-heads canvas").hover(position={"x": 50, "y": 5})
        expect(page.get_by_role("tooltip")).to_contain_text(f"Layer {numbers[0]}, head 0")

        choose(page, "Policy", "DuoAttention")
        settled(page, "s.run.fullHeads && s.retention")
        trace = tiny.run(model, ex.DuoAttention(0.25, 4, 60), ids[:200]).trace
        assert read(page, "s.run.fullHeads") == trace.info.policy_facts.full_heads
        assert read(page, "s.step.cacheBytes") == trace[read(page, "s.step.index")].cache_bytes
        page.goto("about:blank")
