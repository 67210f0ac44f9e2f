import errno
import signal
from pathlib import Path

import pandas as pd
import pytest

import explorer as ex
from explorer.cli import main
from explorer.studies.choosing import race
from tests import tiny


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
        (["--sinks", "2", "sweep", "a.txt"], "--sinks applies only to the dashboard"),
        (["--model", "gpt2", "score", "."], "--model does not apply to score"),
        (["--encoding", "cp1252"], "--encoding needs --text"),
        (["--base-url", "http://host/x"], "--base-url must be a path"),
        (
            ["sweep", "README.md", "--csv", "nowhere/s.csv", "--model", "?"],
            "cannot write nowhere/s.csv",
        ),
        (["choose", "nowhere", "--budget-mb", "1", "--model", "?"], "no file or folder 'nowhere'"),
        (["bench", "--dtype", "float16"], "--dtype does not apply to bench"),
        (["bench", "everything"], "must be one of 'reading'"),
    ],
)
def test_bad_options_stop_the_command(arguments, words, capsys):
    assert main(arguments) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "sweep texts/mine.txt --csv texts/mine.txt",
        "sweep texts/mine.txt --csv {here}/texts/../texts/mine.txt",
        "sweep texts/mine.txt --csv soft",
        "sweep soft --csv texts/mine.txt",
        "sweep texts/mine.txt --csv hard",
        "sweep texts/mine.txt --model model --csv model/config.json",
        "choose hard texts/mine.txt --budget-mb 1 --csv soft",
        "choose texts --budget-mb 1 --csv hard",
        "choose texts --budget-mb 1 --csv linked/new.csv",
        "longbench lcc.jsonl --own-prompts --out {here}",
        "longbench lcc.jsonl --own-prompts --out out",
        "longbench lcc.jsonl --prompts texts/result.json --out linked",
        "score out",
    ],
)
def test_no_command_writes_over_its_input(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    row = '{"context": "a", "input": "", "answers": ["b"], "pred": "b", "text": "c"}'
    files = {"texts/mine.txt": "Some words.", "lcc.jsonl": row, "model/config.json": "{}"}
    files |= {"texts/result.json": '{"lcc": "{context}", "text": "c"}'}
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("soft").symlink_to("texts/mine.txt")
    Path("hard").hardlink_to("texts/mine.txt")
    Path("linked").symlink_to("texts")
    Path("out").mkdir()
    Path("out/lcc.jsonl").hardlink_to("lcc.jsonl")
    if command == "score out":
        Path("out/result.json").symlink_to("lcc.jsonl")
    assert main([word.format(here=tmp_path) for word in command.split()]) == 2
    error = capsys.readouterr().err
    assert "would overwrite the input" in error or "is read as input" in error
    assert {name: Path(name).read_text() for name in files} == files


@pytest.mark.slow
def test_bench_prints_a_groups_rows(model_folder, capfd):
    assert main(["bench", "lookahead", "--model", str(model_folder)]) == 0
    assert capfd.readouterr().out.count("× greedy's time; the same text |") == 2
    assert main(["bench", "speed"]) == 2
    assert "a group must be one of" in capfd.readouterr().err


def test_a_full_disk_is_found_before_the_work_and_names_the_file(monkeypatch, capsys):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", full)
    assert main(["sweep", __file__, "--csv", "s.csv", "--model", "?"]) == 2
    assert "cannot write s.csv: No space left" in capsys.readouterr().err


def test_an_interrupted_choice_reports_what_it_has(model_folder, tmp_path, monkeypatch, capsys):
    for name in "story", "essay":
        (tmp_path / f"{name}.txt").write_text(ex.sample_text(name)[:300])
    measure = race.measure
    turns = iter([measure, lambda *_: signal.raise_signal(signal.SIGINT)])
    monkeypatch.setattr(race, "measure", lambda *given: next(turns)(*given))
    files = [str(path) for path in tmp_path.glob("*.txt")]
    options = ["--model", str(model_folder), "--budget-mb", "0.01", "--policies", "sink"]
    outputs = ["--csv", str(tmp_path / "table.csv"), "--save-best", str(tmp_path / "best.json")]
    assert main(["choose", *files, *options, *outputs]) == 130
    assert "stopped after 1 of 2 texts" in capsys.readouterr().out
    assert "stopped" in set(pd.read_csv(tmp_path / "table.csv").standing)
    assert not (tmp_path / "best.json").exists()
