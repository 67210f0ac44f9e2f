import copy
import json
import shutil
import tracemalloc

import pytest
import torch

import explorer as ex
from explorer.cli import main
from explorer.core import batching
from explorer.studies.longbench import folder, inputs, run
from explorer.studies.longbench.prompting import fitted_prompt
from explorer.studies.longbench.tasks import TASKS
from explorer.studies.replies import Limits
from tests import tiny


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "hotpotqa.jsonl"
    made = [
        {
            "context": f"Room {n} is blue. " * 9,
            "input": "Which {colour}?",
            "answers": [f"blue {n}"],
            "all_classes": None,
            "length": n,
        }
        for n in range(4)
    ]
    path.write_text("\n\n".join(map(json.dumps, made)), encoding="utf-8-sig")
    return path


@pytest.mark.parametrize(
    ("task", "prediction", "answers", "score"),
    [
        ("hotpotqa", "The Eiffel Tower, Paris!", ["London", "an eiffel tower"], 0.8),
        ("triviaqa", "\nParis\nQuestion: more", ["paris"], 1),
        ("narrativeqa", "", ["x"], 0),
        (
            "gov_report",
            "the cat sat down",
            ["the dog sat"],
            2 * (2 / 4) * (2 / 3) / (2 / 4 + 2 / 3),
        ),
        ("trec", "City or Other location\nDate", ["Other location"], 0.5),
        ("trec", "Date", ["City"], 0),
        ("passage_count", "12 or 7, maybe 12", ["12"], 2 / 3),
        ("passage_retrieval_en", "Paragraph 3", ["Paragraph 30"], 0),
        ("gov_report", "cat cat cat dog", ["cat dog"], 1),  # each word counts once
        ("gov_report", "...", ["cat"], 0),
        ("hotpotqa", "the—end", ["—end"], 1),
        ("lcc", "abcxyz", ["xyzabdc"], 0.46),
        ("lcc", "\n```c\n// note\nabcd\nmore", ["abce"], 0.75),
    ],
)
def test_scores_worked_out_by_formula(task, prediction, answers, score):
    row = {
        "pred": prediction,
        "answers": answers,
        "all_classes": ["City", "Date", "location", "Other location"],
    }
    assert TASKS[task].score(row) == pytest.approx(score)


def predicted(model, task, ids):
    job = run.predict(model, ex.Dense(), TASKS[task], ids, Limits(TASKS[task].new_tokens))
    return next(batching.run([job])).answer


@pytest.mark.parametrize("task", ["hotpotqa", "lcc"])
def test_a_prediction_equals_stock_on_a_prompt_without_its_middle(task):
    model, words = (
        tiny.speaker(),
        [f" {word}" for word in ("one", "two", "red", "cat", "dog", "sun") * 5],
    )
    prompt = "".join(words[:4] + words[-4:])
    if task == "hotpotqa":
        prompt = model.tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
        )
    ids = torch.tensor([model.tokenizer(prompt)["input_ids"]])
    expected = model.hf_model.generate(ids, max_new_tokens=TASKS[task].new_tokens)[
        0, ids.shape[1] :
    ]
    fitted = fitted_prompt(model, "".join(words), 32, TASKS[task].chat, max_length=8)
    assert fitted.tokens_cut == 22
    got = predicted(model, task, fitted.ids)
    assert got == model.tokenizer.decode(expected, skip_special_tokens=True)


def test_a_prompt_leaves_room_for_a_long_chat_template():
    tokenizer = copy.copy(tiny.speaker().tokenizer)
    tokenizer.chat_template = "Be good. " * 40 + tokenizer.chat_template
    model = ex.wrap(tiny.build(vocab_size=len(tokenizer)), tokenizer, compile=False)
    assert 240 < len(fitted_prompt(model, "word " * 999, 32, as_chat=True).ids) + 32 <= 256


@pytest.mark.usefixtures("one_load")
def test_an_interrupted_run_resumes_with_no_row_lost_or_doubled(
    model_folder, rows, tmp_path, monkeypatch, capsys
):
    def command(out, *more):
        policy = ["--policy", "SnapKV", "--capacity", "40"]
        return longbench(model_folder, tmp_path / out, rows, *policy, *more)

    assert command("whole") == 0
    printed = capsys.readouterr().out
    assert "SnapKV(40, 32, 7)" in printed
    assert ["hotpotqa", "4"] in [line.split()[:2] for line in printed.splitlines()]
    assert "Sink Explorer's own" in printed

    append, calls = run.folder.append, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return append(*arguments)

    monkeypatch.setattr(run.folder, "append", interrupted)
    assert command("parts") == 130
    with (tmp_path / "parts" / "hotpotqa.jsonl").open("a") as file:
        file.write('{"pred": "half a ro')
    assert command("parts") == 0
    assert len(calls) == 5
    whole, parts = ((tmp_path / out / "hotpotqa.jsonl").read_text() for out in ("whole", "parts"))
    assert whole == parts
    assert [list(json.loads(line)) for line in parts.splitlines()] == [
        ["pred", "answers", "all_classes", "length", "tokens_cut"]
    ] * 4
    assert command("parts", "--kernel", "3") == 2
    assert "differs in its policy;" in capsys.readouterr().err


@pytest.mark.usefixtures("one_load")
def test_the_authors_settings_and_prompt_files(model_folder, rows, tmp_path, capsys):
    settings = {
        "window_sizes": [4, 8],
        "max_capacity_prompts": 24,
        "kernel_sizes": [5, 7],
        "pooling": "avgpool",
    }
    (tmp_path / "snap.json").write_text(json.dumps(settings))
    (tmp_path / "prompts.json").write_text(json.dumps({"hotpotqa": "{context} Q: {input} {other}"}))
    assert inputs.read_snapkv(tmp_path / "snap.json") == ex.SnapKV(24, (4, 8), (5, 7), "avg")
    prompt = inputs.read_prompts(tmp_path / "prompts.json", ["hotpotqa"]).by_task["hotpotqa"]
    assert inputs.fill(prompt, {"context": "{input}", "input": "x"}) == "{input} Q: x {other}"
    files = [
        "--snapkv-config",
        str(tmp_path / "snap.json"),
        "--prompts",
        str(tmp_path / "prompts.json"),
    ]
    assert longbench(model_folder, tmp_path / "out", rows, *files) == 0
    assert "SnapKV(24, (4, 8), (5, 7), avg)" in capsys.readouterr().out


@pytest.mark.parametrize("prompts", [[], ["--own-prompts", "--prompts", "p.json"]])
def test_the_prompts_must_be_chosen(rows, capsys, prompts):
    assert main(["longbench", str(rows), "--model", "not a model", *prompts]) == 2
    assert "give one of --prompts dataset2prompt.json" in capsys.readouterr().err


@pytest.mark.usefixtures("one_load")
def test_the_table_and_the_result_give_the_prompts_and_the_rows_cut(model_folder, tmp_path, capsys):
    made = [{"context": " cat" * count, "input": "", "answers": ["x"]} for count in (1952, 3000)]
    write_rows(rows := tmp_path / "hotpotqa.jsonl", made)  # 2,048 positions, less 32 and 64
    out = tmp_path / "out"
    (tmp_path / "p.json").write_text(json.dumps({"hotpotqa": "{context}"}))
    assert longbench(model_folder, out, rows, "--prompts", tmp_path / "p.json") == 0
    assert main(["score", str(out)]) == 0
    lines = [line.split()[:4] for line in capsys.readouterr().out.splitlines()]
    assert lines.count(["hotpotqa", "2", "1", "p.json"]) == 2
    details = {"prompts": "p.json", "prompt": "{context}", "rows": 2, "rows_cut": 1}
    assert result_in(out)["details"] == {"hotpotqa": details}


def test_a_run_is_not_resumed_with_another_model_of_the_same_name(
    model_folder, rows, tmp_path, capsys
):
    write_rows(rows, [{"context": "a", "input": "b", "answers": ["c"]}] * 2)
    shutil.copytree(model_folder, saved := tmp_path / "model")
    out = tmp_path / "out"
    assert longbench(saved, out, rows, "--max-length", 8) == 0
    begun = (out / "hotpotqa.jsonl").read_text().splitlines(keepends=True)[0]
    (out / "hotpotqa.jsonl").write_text(begun)
    hf_model = copy.deepcopy(tiny.speaker().hf_model)
    hf_model.model.norm.weight.data[0] += 1
    hf_model.save_pretrained(saved)
    (saved / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert longbench(saved, out, rows, "--max-length", 8) == 2
    assert "differs in its weights, configuration;" in capsys.readouterr().err
    assert (out / "hotpotqa.jsonl").read_text() == begun


@pytest.mark.usefixtures("one_load")
def test_duo_attentions_published_pattern(model_folder, rows, tmp_path, capsys):
    (table := tmp_path / "full_attention_heads.tsv").write_text("1\t1\n1\t0.2\n")
    (tmp_path / "config.json").write_text('{"sink_size": 3, "recent_size": 5}')
    rows.write_text(rows.read_text("utf-8-sig").splitlines()[0])

    def policy(out, *options):
        assert longbench(model_folder, tmp_path / out, rows, "--full-heads", *options) == 0
        settings = json.loads((tmp_path / out / "hotpotqa.settings").read_text())
        return [settings["policy"][name] for name in ("full_heads", "sinks", "window")]

    assert policy("a", table, "--policy", "duoattention") == [[[0, 0], [1, 0]], 3, 5]
    assert policy("b", tmp_path, "--sparsity", 0.25, "--window", 7) == [
        [[0, 0], [0, 1], [1, 0]],
        3,
        7,
    ]
    for options, words in (
        (["--full-heads", table, "--policy", "sink"], "--full-heads applies only to"),
        (["--full-heads", table, "--sparsity", 2], "--sparsity must be"),
        (["--policy", "duoattention", "--full-heads", 0.5, "--sparsity", 0], "only to a pattern"),
        (["--full-heads", tmp_path / "typo.tsv"], "cannot read"),
    ):
        assert longbench("not a model", tmp_path / "c", rows, *options) == 2
        assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ('{"context": ', "line 9: not valid JSON"),
        ('{"context": "a", "input": "b"}', "line 9: answers must be"),
        ('{"dataset": "dureader"}', "line 9: the task"),
    ],
)
def test_a_broken_row_is_named_before_any_model_runs(rows, capsys, row, words):
    rows.write_bytes(rows.read_bytes() + f"\n\n{row}".encode())
    assert main(["longbench", str(rows), "--model", "not a model"]) == 2
    assert words in capsys.readouterr().err


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def one_load(monkeypatch):
    """Commands take the speaker as it is, which saves loading it again for each."""
    monkeypatch.setattr("explorer.cli.commands._load", lambda _: tiny.speaker())


def longbench(model_folder, out, *arguments):
    prompts = [] if "--prompts" in arguments else ["--own-prompts"]
    return main(
        ["longbench", *map(str, [*arguments, *prompts, "--model", model_folder, "--out", out])]
    )


def result_in(out):
    return json.loads((out / "result.json").read_text())


def test_score_keeps_other_scores_and_gives_none_to_an_unfinished_task(tmp_path, capsys):
    (result := tmp_path / "result.json").write_text('{"dureader": 12.5, "lcc": 40.0, "qasper": 1}')
    row = {"pred": "x", "answers": ["x"]}
    for task, done, wanted in (("qasper", 2, 2), ("musique", 1, 2), ("lcc", 0, 3)):
        (tmp_path / f"{task}.settings").write_text(json.dumps({"count": wanted}))
        if done:
            write_rows(tmp_path / f"{task}.jsonl", [row] * done)
    assert main(["score", str(tmp_path)]) == 0
    scores = {"dureader": 12.5, "lcc": 40.0, "qasper": 100.0}
    unfinished = {"lcc": "0 of 3 rows", "musique": "1 of 2 rows"}
    assert result_in(tmp_path) == scores | {"unfinished": unfinished}
    for task, done in (("musique", 2), ("lcc", 3)):
        write_rows(tmp_path / f"{task}.jsonl", [row] * done)
    assert main(["score", str(tmp_path)]) == 0
    assert result_in(tmp_path) == scores | {"lcc": 100.0, "musique": 100.0}

    for foreign in ("[1]", '{"lcc": ', '{"details": 1}'):
        result.write_text(foreign)
        assert (main(["score", str(tmp_path)]), result.read_text()) == (2, foreign)
        assert "result.json" in capsys.readouterr().err


def test_anyones_predictions_are_scored_and_longbench_e_by_length(tmp_path, capsys):
    made = [("a b", 10), ("x y z", 3999), ("x", 4000), ("x", 7999)]
    rows = [{"pred": pred, "answers": ["x"], "length": length} for pred, length in made]
    for name in ("hotpotqa", "hotpotqa_e", "dureader"):
        write_rows(tmp_path / f"{name}.jsonl", rows[: 3 + name.endswith("_e")])
    assert main(["score", str(tmp_path)]) == 0
    by_length = {"0-4k": 25.0, "4-8k": 100.0, "8k+": None}
    result = tmp_path / "result.json"
    assert json.loads(result.read_text()) == {"hotpotqa": 50.0, "hotpotqa_e": by_length}
    assert (
        "Not scored, as no English or code task of LongBench: dureader" in capsys.readouterr().out
    )
    assert main(["score", str(tmp_path), "--e"]) == 0
    assert json.loads(result.read_text())["hotpotqa"] == by_length

    write_rows(tmp_path / "lcc.jsonl", [rows[0], {"answers": ["x"]}])
    assert main(["score", str(tmp_path)]) == 2
    assert "lcc.jsonl, line 2: pred must be a string" in capsys.readouterr().err


@pytest.mark.usefixtures("one_load")
def test_longbench_e_is_kept_apart_and_an_array_is_read(model_folder, rows, tmp_path):
    given = [json.loads(line) for line in rows.read_text("utf-8-sig").split("\n\n")]
    (tmp_path / "hotpotqa_e.json").write_text(json.dumps(given[:2], indent=1))
    assert longbench(model_folder, tmp_path / "out", rows, tmp_path / "hotpotqa_e.json") == 0
    plain, e = (
        (tmp_path / "out" / f"hotpotqa{x}.jsonl").read_text().splitlines() for x in ("", "_e")
    )
    assert (len(plain), e) == (4, plain[:2])
    assert list(result_in(tmp_path / "out")) == ["hotpotqa", "hotpotqa_e", "details"]


@pytest.mark.usefixtures("one_load")
def test_a_second_run_is_refused_and_surplus_rows_are_an_error(
    model_folder, rows, tmp_path, capsys
):
    out = tmp_path / "out"
    with folder.claiming(out):
        assert longbench("not a model", out, rows) == 2
    assert "another run is writing" in capsys.readouterr().err
    assert longbench(model_folder, out, rows) == 0
    lines = (out / "hotpotqa.jsonl").read_text().splitlines(keepends=True)
    (out / "hotpotqa.jsonl").write_text("".join(lines[:3]))
    assert main(["score", str(out)]) == 0
    assert "unfinished: 3 of 4 rows" in capsys.readouterr().out
    (out / "hotpotqa.jsonl").write_text("".join(lines + lines[:1]))
    assert (longbench(model_folder, out, rows), main(["score", str(out)])) == (2, 2)
    assert capsys.readouterr().err.count("has 5 rows for 4 inputs") == 2


def test_a_large_file_is_read_row_by_row(tmp_path):
    row = {"context": "Some words. " * 5000, "input": "Which?", "answers": ["x"]}
    write_rows(tmp_path / "musique.jsonl", [row] * 400)
    tracemalloc.start()
    counts, (_, peak) = (
        inputs.Inputs([tmp_path / "musique.jsonl"]).counts,
        tracemalloc.get_traced_memory(),
    )
    tracemalloc.stop()
    assert counts == {"musique": 400}
    assert peak < (tmp_path / "musique.jsonl").stat().st_size / 4


def test_a_list_of_equal_numbers_fits_any_depth():
    ids, model = tiny.ids(40), tiny.model()
    listed, plain = (tiny.run(model, ex.SnapKV(x, 4), ids[:30], ids[30:]) for x in ([12] * 32, 12))
    assert listed.nll.tolist() == plain.nll.tolist()
    with pytest.raises(ValueError, match="lists 32 layers, but there are 2"):
        tiny.run(model, ex.SnapKV([12] * 31 + [13], 4), ids)


def test_samsum_stops_at_a_line_break_but_never_at_once():
    hf_model = tiny.build(vocab_size=len(tiny.speaker().tokenizer))
    line_break, word = tiny.speaker().tokenizer(["\n", " cat"])["input_ids"]
    bias = torch.zeros(hf_model.config.vocab_size)
    bias[line_break], bias[word] = 200, 100
    hf_model.lm_head.bias = torch.nn.Parameter(bias)
    model = ex.wrap(hf_model, tiny.speaker().tokenizer, compile=False)
    assert predicted(model, "samsum", word) == " cat"
    assert predicted(model, "triviaqa", word) == "\n" * 32
