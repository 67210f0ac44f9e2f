import gzip
import io
import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

import explorer as ex
from explorer.bench import driver
from explorer.bench.driver import choose, number_of, press, set_slider, settled, until
from explorer.serving import ENGINES
from tests import tiny
from tests.browser.screen import (
    download,
    fresh,
    opacity,
    open_study,
    panel,
    read,
    run_study,
    upload,
)
from tests.studies.test_chats import chat, reply_losses
from tests.studies.test_templates import call, result, tool, under

FIGURES = ["policy", "texts", "cache_bytes", "divergence", "perplexity"]
DRAWN = "document.querySelector('.sx-study .js-plotly-plot')._fullData"
OVERPRINTED = """(plot) => {
    const boxes = [...plot.querySelectorAll(".main-svg text")]
        .map((text) => [text.textContent, text.getBoundingClientRect()]).filter(([text]) => text);
    const apart = (a, b) =>
        Math.max(a.left - b.right, b.left - a.right, a.top - b.bottom, b.top - a.bottom) > -3;
    const { left, right } = plot.getBoundingClientRect();
    const spoilt = ([, a], i) =>
        a.left < left - 2 || a.right > right + 2 || boxes.slice(0, i).some(([, b]) => !apart(a, b));
    return boxes.filter(spoilt).map(([text]) => text);
}"""


def type_in(page, name, text):
    page.get_by_role("textbox", name=name, exact=True).fill(text)


def tick_only(page, *names):
    for box in page.locator(".sx-row-policies, .sx-row-formats").get_by_role("checkbox").all():
        box.set_checked(box.get_attribute("aria-label") in names)


def chat_log(chats):
    return "\n".join(json.dumps({"messages": each}) for each in chats).encode()


def test_every_study_draws_and_answers_clicks(lab):
    page = lab.show("policy=ex.Sink(2, 30)")
    for name in ("Compare", "Choose", "Why sinks form", "Eviction cost", "Sweep"):
        open_study(page, name)
        if name == "Compare":
            set_slider(page, "Tokens", 256)
        if name == "Choose":
            type_in(page, "Budgets in MB", "15 kB")
            page.get_by_role("checkbox", name="How a canal").uncheck()
        if name == "Sweep":
            set_slider(page, "Tokens", 768)
            type_in(page, "Within % of dense", "500")
        run_study(page)
        expect(page.locator(".sx-study .trace").first).to_be_attached()
        if name == "Choose":  # each of the two samples gives three passages
            assert read(page, "s.study.rows[0][s.study.columns.indexOf('texts')]") == "6"
        if name == "Compare":
            expect(page.locator(".sx-study td:first-child")).to_have_text(
                ["Sink(2, 30)", "Window(32)", "Dense", "Recompute(32)"]
            )
        if name == "Eviction cost":
            page.locator('.sx-harmed [data-index="150"]').click()
            cost = ex.eviction_cost(
                tiny.speaker(), ex.sample_text(), ex.Sink(2, 30), max_tokens=256
            )
            boxed = page.locator(".sx-missed").evaluate_all(
                "(all) => all.map((e) => +e.dataset.index)"
            )
            assert boxed == sorted(cost.missed(150)["token"])

    assert pd.read_csv(download(page, "Download CSV").path()).shape[0] == 9
    expect(page.locator(".sx-finding")).to_contain_text("The smallest cache")
    expect(page.locator(".sx-study .shapelayer path")).to_have_count(1)
    cells = page.locator(".sx-study .nsewdrag").first
    cells.hover()
    expect(page.locator(".sx-study .hovertext")).to_contain_text("1 sinks, window 64")
    cells.click()
    expect(number_of(page, "Window")).to_have_value("64")
    expect(number_of(page, "Sinks")).to_have_value("1")

    page.locator(".sx-page").evaluate("(page) => (page.style.width = '390px')")
    plot = page.locator(".sx-study .js-plotly-plot")
    for name in ("Compare", "Choose", "Why sinks form", "Eviction cost", "Sweep"):
        open_study(page, name)
        height = "document.querySelector('.sx-study .plotly').offsetHeight"
        until(page, f"{height} === s.study.narrow.layout.height")
        assert plot.evaluate(OVERPRINTED) == [], name


@pytest.mark.main_path
def test_from_two_uploaded_files_to_a_verdict_and_its_policy_live(lab):
    page, texts = lab.show(), [ex.sample_text()[:1200], ex.sample_text("essay")[:1100]]
    open_study(page, "Choose")
    page.locator(".sx-root input[type=file]").set_input_files(
        [
            {"name": name, "mimeType": "text/plain", "buffer": text.encode(encoding)}
            for name, text, encoding in zip(
                ["<b>a.txt", "b.txt"], texts, ["utf-8", "utf-16"], strict=True
            )
        ]
    )
    expect(page.get_by_role("checkbox", name="b.txt", exact=True)).to_be_checked()
    upload(page, "tiny.txt", b"Two words")
    expect(page.get_by_role("checkbox", name="tiny.txt", exact=True)).to_be_checked()
    tick_only(page, "Sink", "H2O")
    type_in(page, "Budgets in MB", "0.01, 0.02")
    run_study(page)
    expect(page.locator(".sx-finding")).to_contain_text("left out: tiny.txt is too short")
    press(page, "Remove tiny.txt")
    expect(page.get_by_role("checkbox", name="tiny.txt")).to_have_count(0)
    expect(page.get_by_role("option", name="tiny.txt")).to_have_count(0)
    expect(page.locator(".sx-state")).to_contain_text("out of date")
    run_study(page)
    expected = ex.choose(tiny.speaker(), texts, [0.01, 0.02], policies=[ex.Sink, ex.H2O], bits=[])
    summary = expected.summary.replace("kv_dtype", "“Count bytes in”")
    expect(page.locator(".sx-finding p")).to_have_text(summary.split("\n"))
    expect(page.locator(".sx-caption")).to_contain_text("<b>a.txt, b.txt")
    expect(page.locator(".sx-study td:first-child")).to_have_text(list(expected.policies))

    point = page.locator(".sx-study .subplot.xy .trace").nth(1).locator(".point").first
    point.scroll_into_view_if_needed()
    point.hover(force=True)
    label = expected.figure().data[1].customdata[0][0]
    expect(page.locator(".sx-study .hovertext")).to_contain_text(label)
    point.click(force=True)
    settled(page, f"s.status.tab === 'Live' && s.run.policy === '{label}'")
    open_study(page, "Choose")
    expect(page.locator(".sx-outdated")).to_have_count(0)
    page.get_by_role("button", name="Dense", exact=True).press("Enter")
    settled(page, "s.status.tab === 'Live' && s.run.policy === 'Dense'")

    open_study(page, "Choose")
    cut = page.get_by_role("combobox", name="Cut a prompt")
    expect(cut).to_have_count(0)
    upload(page, "faq.jsonl", json.dumps({"context": texts[0], "questions": ["Who?"]}).encode())
    expect(page.locator(".sx-row-texts")).to_contain_text("faq.jsonl (1 context, 1 question)")
    expect(cut).to_have_value("as the rows say")


def agents_row(number, spelled=json.dumps):
    system, ask, reply, ask_again, last_reply = chat(number)
    looked_up = [call(1, f"Port {number}", spelled), result(1, f"Flood at {number}")]
    return {"messages": [system, ask, *looked_up, reply, ask_again, last_reply], "tools": [tool()]}


def test_the_dashboard_goes_from_an_agents_log_to_a_verdict_and_its_winner_live(
    page, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model, rows = under("qwen2_5"), [agents_row(number) for number in range(5)]
    for part in (model.hf_model, model.tokenizer):
        part.save_pretrained("agent")
    lines = [*map(json.dumps, rows), '{"messages": []}', '{"messages": [{"role']
    Path("log.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    pd.DataFrame(rows).to_parquet("log.parquet")
    expected = ex.choose(model, "log.jsonl.gz", 0.1, policies=[ex.Sink, ex.SnapKV], formats=[])

    with driver.serving([*driver.DASHBOARD, "--model", str(tmp_path / "agent")]) as (url, _):
        page.goto(url)
        settled(page, "s.plotly")
        open_study(page, "Choose")
        tick_only(page, "Sink", "SnapKV")
        type_in(page, "Budgets in MB", "0.1")
        upload(page, "log.parquet", Path("log.parquet").read_bytes())
        expect(page.get_by_role("checkbox", name="log.parquet")).to_be_checked()
        run_study(page)
        from_parquet = pd.read_csv(download(page, "Download CSV").path())
        pd.testing.assert_frame_equal(
            from_parquet[FIGURES], expected.to_frame()[FIGURES], rtol=1e-2
        )

        press(page, "Remove log.parquet")
        upload(page, "log.jsonl.gz", Path("log.jsonl.gz").read_bytes())
        expect(page.get_by_role("checkbox", name="log.jsonl.gz")).to_be_checked()
        run_study(page)
        expect(page.locator(".sx-finding p").first).to_have_text(expected.summary.split("\n")[0])
        expect(page.locator(".sx-finding")).to_contain_text("2 rows had to be left out")
        page.get_by_text("Left out: 2").click()
        expect(page.locator(".sx-skipped p")).to_have_text(re.compile("line 6.*line 7", re.DOTALL))
        expect(page.locator(".sx-study td:first-child")).to_have_text(list(expected.policies))

        built = (agents_row(number, dict) for number in range(5))  # as a server parses arguments
        render = partial(model.tokenizer.apply_chat_template, tokenize=False)
        texts = [render(row["messages"], tools=row["tools"]) for row in built]
        text = max(texts, key=lambda each: len(model.tokenizer(each)["input_ids"]))
        before_reply = text.partition("<|im_start|>assistant")[0] + "<|im_start|>assistant"
        prompt = len(model.tokenizer(before_reply)["input_ids"])
        pinned = next(x for x in expected.policies if x.startswith("Pinned(Sink"))
        for label in (expected.best.label, pinned):
            open_study(page, "Choose")
            page.get_by_role("button", name=label, exact=True).click()
            settled(page, f"s.status.tab === 'Live' && s.run.policy === '{label}'")
            expect(panel(page, "text")).to_contain_text("Flood at")
            policy = expected.policies[label]
            trace = fresh(page, policy, model, prompt * policy.rules.needs_prompt, text)
            assert len(trace) == len(model.tokenizer(text)["input_ids"])
            assert read(page, "[...s.step.sinkMass]") == pytest.approx(
                trace[-1].sink_mass.ravel(), abs=1e-3
            )
        page.goto("about:blank")


def test_a_cancelled_choice_is_marked_as_stopped_and_has_no_winner(lab):
    page, words = lab.show(), ex.sample_text().split()
    texts = np.random.default_rng(0).choice(words, (300, 60))
    open_study(page, "Choose")
    upload(page, "many.jsonl", "\n".join(json.dumps({"text": " ".join(x)}) for x in texts).encode())
    expect(page.get_by_role("checkbox", name="many.jsonl")).to_be_checked()
    tick_only(page, "Sink", "H2O")
    type_in(page, "Budgets in MB", "0.01")
    press(page, "Run study")
    expect(page.locator(".sx-finding")).to_contain_text("So far")
    press(page, "Cancel")
    expect(page.locator(".sx-finding")).to_have_text(
        re.compile(r"The study was stopped after \d+ of 300 texts, so there is no winner.")
    )
    shown = read(page, "s.study.rows.map((row) => row[s.study.columns.indexOf('standing')])")
    saved = pd.read_csv(download(page, "Download CSV").path(), keep_default_na=False)["standing"]
    assert shown == saved.tolist()
    assert {"stopped"} <= set(shown) <= {"", "stopped", "dropped"}


def test_recall_draws_a_map_for_each_policy_and_marks_a_stop(lab):
    page = lab.show("policy=ex.Sink(2, 30)")
    open_study(page, "Recall")
    type_in(page, "Depths in %", "0, 0.5")
    run_study(page)
    expect(page.locator(".sx-error")).to_contain_text("whole numbers from 0 to 100")
    type_in(page, "Depths in %", "0, 50%")
    type_in(page, "Lengths in tokens", "48, 64")
    choose(page, "Cut a prompt", "before the question")
    run_study(page)
    policies = [ex.Sink(2, 30), ex.Dense(), ex.SnapKV.sized(32)]
    form = {"lengths": [48, 64], "depths": [0, 0.5], "cut": "context", "trials": 2}
    expected = ex.recall(tiny.speaker(), policies, haystack=ex.sample_text(), **form)
    expect(page.locator(".sx-finding")).to_have_text(expected.summary)
    saved = pd.read_csv(download(page, "Download CSV").path())
    pd.testing.assert_frame_equal(saved, expected.to_frame())
    plot = page.locator(".sx-study .js-plotly-plot")
    expect(plot.locator(".hm")).to_have_count(3)
    assert plot.evaluate(OVERPRINTED) == []

    type_in(page, "Lengths in tokens", "48, 1000, 1500, 2000")
    press(page, "Run study")
    expect(page.locator(".sx-finding")).to_contain_text("So far")
    press(page, "Cancel")
    expect(page.locator(".sx-finding")).to_contain_text("The study was stopped after")
    saved = pd.read_csv(download(page, "Download CSV").path())
    assert set(saved["trials"]) == {0, 2}
    assert saved["success"].isna().tolist() == (saved["trials"] == 0).tolist()
    page.locator(".sx-page").evaluate("(page) => (page.style.width = '390px')")
    height = "document.querySelector('.sx-study .plotly').offsetHeight"
    until(page, f"{height} === s.study.narrow.layout.height")
    assert plot.evaluate(OVERPRINTED) == []


def test_only_a_chats_replies_count_and_errors_use_the_forms_words(lab):
    page, chats = lab.show("policy=ex.Sink(2, 30)"), [chat(0), chat(1)]
    open_study(page, "Compare")
    upload(page, "log.jsonl", chat_log(chats))
    expect(page.get_by_role("combobox", name="Text")).to_contain_text("log.jsonl")
    tick_only(page, "Sink", "Window", "Dense")
    run_study(page)
    table = pd.read_csv(download(page, "Download CSV").path()).set_index("policy")["perplexity"]
    losses = [loss for each in chats for loss in reply_losses(each).values()]
    assert table["Dense"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)
    ends = read(page, f"{DRAWN}.filter((x) => x.yaxis === 'y2').map((x) => [x.name, x.y.at(-1)])")
    assert dict(ends) == pytest.approx(table.to_dict(), rel=1e-4)
    first = read(page, f"{DRAWN}[0].x[0]")
    assert first == min(min(reply_losses(each)) for each in chats)

    open_study(page, "Choose")
    set_slider(page, "Tokens", 16)  # fewer than the system prompt has
    run_study(page)
    expect(page.locator(".sx-error")).to_contain_text("within “Tokens”")
    expect(page.locator(".sx-error")).not_to_contain_text("_")


def test_figures_can_be_read_in_both_themes_and_flags_copied(lab):
    page = lab.show("policy=ex.Sink(2, 30)", "tiny.speaker(head_dim=32)")
    plot = page.locator(".sx-study .js-plotly-plot")
    open_study(page, "Sweep")
    set_slider(page, "Tokens", 200)
    type_in(page, "Sink counts", "4")
    type_in(page, "Window sizes", "160")
    run_study(page)
    assert pd.read_csv(download(page, "Download CSV").path())["excess_high"].abs().max() < 0.25
    assert plot.locator(".y2tick").count() >= 3

    open_study(page, "Choose")
    choose(page, "Serve with", "llama.cpp")
    for name in ("How a canal", "A seed library"):
        page.get_by_role("checkbox", name=name).uncheck()
    formats = ENGINES["llama.cpp"].formats
    tick_only(page, "Dense", *formats)
    type_in(page, "Budgets in MB", "0.05, 0.1")
    run_study(page)
    expect(plot.locator(".legendtext")).to_have_count(len(["unrounded", "Dense", *formats]))
    lines = read(page, f"{DRAWN}.filter((x) => x.showlegend === false).map((x) => x.line.color)")
    assert len(set(lines)) == 1 + len(formats) == 10
    assert plot.evaluate(OVERPRINTED) == []
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy the flags").last.click()
    expect(page.get_by_role("dialog", name="Flags")).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "-ctk q8_0 -ctv q8_0"
    press(page, "Close")

    open_study(page, "Knock-out map")
    choose(page, "In each", "head")
    set_slider(page, "Tokens", 40)
    run_study(page)
    harm = np.array(read(page, "s.study.figure.data[0].z"))
    for _ in ("light", "dark"):
        picture = np.array(Image.open(io.BytesIO(plot.locator(".nsewdrag").screenshot())), float)
        rows, columns = (
            ((np.arange(cells) + 0.5) * pixels / cells).astype(int)
            for cells, pixels in zip(harm.shape, picture.shape, strict=False)
        )
        card = page.locator(".sx-study").evaluate("(e) => getComputedStyle(e).backgroundColor")
        behind = [float(each) for each in re.findall(r"\d+", card)]
        contrast = np.linalg.norm(picture[np.ix_(rows, columns)][..., :3] - behind, axis=-1)
        assert np.corrcoef(contrast.ravel(), harm.ravel())[0, 1] > 0.9
        press(page, "Switch theme")
        settled(page)


def test_a_result_belongs_to_its_inputs(lab):
    page, text = lab.show(), ex.sample_text("essay")[:900]
    open_study(page, "Sweep")
    choose(page, "Text", "Paste a text…")
    page.get_by_placeholder("Paste a text here").fill(text)
    run_study(page)
    expected = ex.sweep(tiny.speaker(), text, [0, 1, 4], [32, 64, 128]).to_frame()["perplexity"]
    table = pd.read_csv(download(page, "Download CSV").path())
    assert table["perplexity"].tolist() == pytest.approx(expected.tolist(), rel=1e-3)
    caption, finding = page.locator(".sx-caption"), page.locator(".sx-finding")
    expect(caption).to_have_text(f"{tiny.speaker().name} · Pasted text")

    set_slider(page, "Window", 20)  # which a sweep does not depend on
    settled(page, "s.run.budget === 24")
    assert opacity(finding) == 1
    choose(page, "Text", "The tide clerk (story)")
    expect(page.locator(".sx-outdated")).to_have_css("opacity", "0.45")
    expect(caption).to_contain_text("Pasted text")
    expect(page.locator(".sx-state")).to_contain_text("out of date")
    choose(page, "Text", "Pasted text")
    expect(page.locator(".sx-outdated")).to_have_count(0)


def test_a_study_says_what_it_runs_and_what_cut_its_text(lab):
    page = lab.show("policy=ex.Sink(0, 300)")
    open_study(page, "Sweep")
    type_in(page, "Window sizes", "256, 1024")
    run_study(page)
    expect(page.locator(".sx-error")).to_contain_text("The Tokens control cut it to the first 768")
    open_study(page, "Compare")
    set_slider(page, "Tokens", 256)
    page.get_by_role("checkbox", name="Recompute").uncheck()
    run_study(page)
    expect(page.locator(".sx-finding")).to_contain_text(
        "The Tokens control cut it to the first 256"
    )

    set_slider(page, "Window", 32)
    open_study(page, "Why sinks form")
    run_study(page)
    expect(page.locator(".sx-caption")).to_contain_text("Sink(4, 28) instead of Sink(0, 32)")

    open_study(page, "Sweep")
    type_in(page, "Window sizes", " ".join(map(str, range(8, 200))))
    set_slider(page, "Tokens", 768)
    press(page, "Run study")
    open_study(page, "Eviction cost")
    expect(page.locator(".sx-state")).to_contain_text("Running Sweep")
    press(page, "Cancel")
    expect(page.locator(".sx-state")).to_have_text("Press Run study to find out.")


def test_parts_of_characters_show_as_bytes(lab):
    text = "今天天气很好，我们去公园散步。" * 4
    page, trace = lab.show(repr(text)), tiny.run(tiny.speaker(), ex.Dense(), text).trace
    step = next(step for step in trace[20:] if not step.text)
    page.get_by_label("Timeline").fill(str(step.index))
    settled(page, f"s.step.index === {step.index}")
    query = page.locator(".sx-text .sx-tokens .sx-is-query")
    assert query.evaluate("(e) => getComputedStyle(e, ':after').content") == f'"{step.label}"'
    open_study(page, "Eviction cost")
    run_study(page)
    token = page.locator(f'.sx-harmed [data-index="{step.index}"]')
    expect(token).to_have_text(step.label)
    token.click()
    expect(page.locator(".sx-study h4")).to_contain_text(step.label)
    assert read(page, "s.study.cost.text.join('')") == text
