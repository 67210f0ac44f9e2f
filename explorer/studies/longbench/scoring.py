"""Scores a folder of predictions, ours or anyone's."""

import json
from bisect import bisect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from explorer import reader
from explorer.record.files import replacing
from explorer.studies.longbench import inputs
from explorer.studies.longbench.tasks import TASKS, is_task, task_of

Score = float | dict[str, float | None]  # for LongBench-E, by length
_LENGTHS, _BOUNDS = ("0-4k", "4-8k", "8k+"), (4000, 8000)


def score_folder(folder: Path, all_e: bool = False) -> str:
    """Write `folder`/result.json, and return a report. `all_e`: every file is of LongBench-E."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    files = sorted(x for x in folder.glob("*.jsonl") if not x.name.startswith("."))
    result, report = score_files([file for file in files if is_task(file.stem)], all_e)
    if not result:
        raise ValueError(f"{folder} holds no TASK.jsonl for any of {', '.join(TASKS)}")
    with replacing(folder / "result.json") as written:
        written.write(json.dumps(result, indent=4).encode())
    if others := [file.name for file in files if file.stem not in result]:
        report += f"\nNot scored, as no English or code task of LongBench: {', '.join(others)}"
    return report


def score_files(files: list[Path], all_e: bool = False) -> tuple[dict[str, Score], str]:
    """The score of each task, and a table of them."""
    result: dict[str, Score] = {}
    lines = [f"{'task':<24}{'rows':>6}  score"]
    for file in files:
        by_length = all_e or file.stem.endswith("_e")
        scores, lengths = zip(*_rows(file, by_length), strict=True)
        score = result[file.stem] = _by_length(scores, lengths) if by_length else _mean(scores)
        lines.append(
            f"{file.stem:<24}{len(scores):>6}  {_in_words(score)}{_gap(file, len(scores))}"
        )
    return result, "\n".join(lines)


def check_count(predictions: Path, rows: int, inputs: int) -> None:
    if rows > inputs:
        raise ValueError(
            f"{predictions} has {rows} rows for {inputs} inputs, as if two runs had written to it; "
            "remove it to start again"
        )


def _rows(file: Path, by_length: bool) -> Iterable[tuple[float, Any]]:
    for place, row in reader.read_rows(file):
        try:
            if not isinstance(row.get("pred"), str):
                raise ValueError("pred must be a string")
            inputs.check_references(row, file.stem, by_length)
        except ValueError as error:
            raise ValueError(f"{file}, {place}: {error}") from None
        yield task_of(file.stem).score(row), row.get("length")


def _gap(predictions: Path, rows: int) -> str:
    """Beside our own predictions lies the number that there should be."""
    stamp = predictions.with_suffix(".settings")
    wanted = reader.read_json(stamp).get("count", rows) if stamp.exists() else rows
    check_count(predictions, rows, wanted)
    return f"  (unfinished: {rows} of {wanted} rows)" if rows < wanted else ""


def _mean(scores: Any) -> float:
    return round(100 * sum(scores) / len(scores), 2)


def _by_length(scores: Iterable[float], lengths: Iterable[float]) -> dict[str, float | None]:
    groups: dict[str, list[float]] = {name: [] for name in _LENGTHS}
    for score, length in zip(scores, lengths, strict=True):
        groups[_LENGTHS[bisect(_BOUNDS, length)]].append(score)
    return {name: _mean(group) if group else None for name, group in groups.items()}


def _in_words(score: Score | None) -> str:
    if isinstance(score, dict):
        return ", ".join(f"{name}: {_in_words(value)}" for name, value in score.items())
    return "no rows" if score is None else f"{score:.2f}"
