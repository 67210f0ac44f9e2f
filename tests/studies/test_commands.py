import json

import pandas as pd
import pytest
import torch

import explorer as ex
from explorer.cli import main
from explorer.studies.longbench import inputs, run
from explorer.studies.longbench.tasks import TASKS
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
    got = run.predict(model, ex.Dense(), TASKS[task], "".join(words), max_length=8)
    assert got == model.tokenizer.decode(expected, skip_special_tokens=True)


def test_an_interrupted_run_resumes_with_no_row_lost_or_doubled(
    model_folder, rows, tmp_path, monkeypatch, capsys
):
    def command(out, *more):
        return main(
            [
                "longbench",
                str(rows),
                "--model",
                str(model_folder),
                "--out",
                str(tmp_path / out),
                "--policy",
                "SnapKV",
                "--capacity",
                "40",
                *more,
            ]
        )

    assert command("whole") == 0
    printed = capsys.readouterr().out
    assert "SnapKV(40, 32, 7)" in printed
    assert "hotpotqa     4" in printed
    assert "Scores depend on the prompts" in printed

    predict, calls = run.predict, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return predict(*arguments)

    monkeypatch.setattr(run, "predict", interrupted)
    assert command("parts") == 130
    with (tmp_path / "parts" / "hotpotqa.jsonl").open("a") as file:
        file.write('{"pred": "half a ro')
    assert command("parts") == 0
    assert len(calls) == 5
    whole, parts = ((tmp_path / out / "hotpotqa.jsonl").read_text() for out in ("whole", "parts"))
    assert whole == parts
    assert [list(json.loads(line)) for line in parts.splitlines()] == [
        ["pred", "answers", "all_classes", "length"]
    ] * 4
    assert command("parts", "--kernel", "3") == 2
    assert "made with another policy" in capsys.readouterr().err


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
    prompt = inputs.read_prompts(tmp_path / "prompts.json", ["hotpotqa"])["hotpotqa"]
    assert inputs.fill(prompt, {"context": "{input}", "input": "x"}) == "{input} Q: x {other}"
    files = [
        "--snapkv-config",
        str(tmp_path / "snap.json"),
        "--prompts",
        str(tmp_path / "prompts.json"),
    ]
    assert (
        main(["longbench", str(rows), "--model", str(model_folder), "--out", str(tmp_path), *files])
        == 2
    )
    assert "another" in capsys.readouterr().err  # the input file is never taken for predictions
    assert (
        main(
            [
                "longbench",
                str(rows),
                "--model",
                str(model_folder),
                "--out",
                str(tmp_path / "out"),
                *files,
            ]
        )
        == 0
    )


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


def test_the_sweep_command(model_folder, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(ex.sample_text(), encoding="utf-16")
    sizes = ["--sinks", "0", "2", "--windows", "8", "--max-tokens", "60"]
    assert (
        main(
            [
                "sweep",
                str(tmp_path / "a.txt"),
                "--model",
                str(model_folder),
                *sizes,
                "--csv",
                str(tmp_path / "a.csv"),
            ]
        )
        == 0
    )
    expected = ex.sweep(tiny.speaker(), ex.sample_text(), [0, 2], [8], max_tokens=60)
    assert expected.summary in capsys.readouterr().out
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a.csv"), expected.to_frame(), rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--sinks", "-1"], "sinks must be a whole number"),
        (["--text", "no-such-file"], "cannot read"),
        (["--token", ""], "never served without one"),
        (["--port", "99999"], "--port must be"),
        (["--memory-mb", "0"], "--memory-mb must be"),
        (["--memory-mb", "64", "bench"], "--memory-mb applies only to the dashboard"),
        (["bench", "--dtype", "float16"], "--dtype does not apply to bench"),
        (["bench", "everything"], "must be one of 'reading'"),
    ],
)
def test_bad_options_stop_the_command(arguments, words, capsys):
    assert main(arguments) == 2
    assert words in capsys.readouterr().err


def test_bench_prints_a_groups_rows(model_folder, capfd):
    assert main(["bench", "lookahead", "--model", str(model_folder)]) == 0
    assert capfd.readouterr().out.count("× greedy's time; the same text |") == 2
    assert main(["bench", "speed"]) == 2
    assert "a group must be one of" in capfd.readouterr().err
