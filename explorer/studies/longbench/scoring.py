"""Scores a folder of predictions, ours or anyone's."""

import json
from bisect import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explorer.record.files import replacing
from explorer.rows import read_rows
from explorer.studies.longbench import inputs
from explorer.studies.longbench.folder import RESULT, check_count, read_object
from explorer.studies.longbench.tasks import TASKS, is_task, task_of
from explorer.text.thoughts import set_apart

Score = float | dict[str, float | None]  # for LongBench-E, by length
_LENGTHS, _BOUNDS = ("0-4k", "4-8k", "8k+"), (4000, 8000)


@dataclass(frozen=True)
class _Scored:
    task: str
    score: Score | None  # None if there are no rows yet
    rows: int
    wanted: int
    cut_off: int  # replies that end within their thought
    details: dict[str, Any]  # how the predictions were made, if our own command made them

    @property
    def progress(self) -> str:
        return f"{self.rows} of {self.wanted} rows" if self.rows < self.wanted else ""


def score_folder(folder: Path, all_e: bool = False) -> str:
    """Score every task in `folder`, and return a report. `all_e`: all are of LongBench-E."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    files = (x for kind in ("*.jsonl", "*.settings") for x in folder.glob(kind))
    names = sorted({file.stem for file in files if not file.name.startswith(".")})
    if not (tasks := list(filter(is_task, names))):
        raise ValueError(f"{folder} holds no TASK.jsonl for any of {', '.join(TASKS)}")
    report = score_tasks(folder, tasks, all_e)
    if others := [name for name in names if name not in tasks]:
        report += f"\nNot scored, as no English or code task of LongBench: {', '.join(others)}"
    return report


def score_tasks(folder: Path, tasks: Iterable[str], all_e: bool = False) -> str:
    """Add the finished tasks' scores to `folder`/result.json, and return a table of all."""
    scored = [_scored(folder / f"{task}.jsonl", all_e or task.endswith("_e")) for task in tasks]
    result = read_result(folder)
    details, unfinished = result.pop("details", {}), result.pop("unfinished", {})
    for each in scored:
        unfinished[each.task] = each.progress
        if not each.progress:
            result[each.task], details[each.task] = each.score, each.details
    for name, by_task in (("details", details), ("unfinished", unfinished)):
        if filled := {task: value for task, value in by_task.items() if value}:
            result[name] = filled
    with replacing(folder / RESULT) as written:
        written.write(json.dumps(result, indent=4).encode())
    return _table(scored)


def read_result(folder: Path) -> dict[str, Any]:
    result = read_object(folder / RESULT)
    if not all(isinstance(result.get(name, {}), dict) for name in ("details", "unfinished")):
        raise ValueError(f"{folder / RESULT} is another program's; move it away")
    return result


def _scored(predictions: Path, by_length: bool) -> _Scored:
    task, settings = predictions.stem, read_object(predictions.with_suffix(".settings"))
    not_begun = settings and not (predictions.exists() and predictions.stat().st_size)
    rows = [] if not_begun else list(_rows(predictions, by_length))
    wanted = settings.get("count", len(rows))
    check_count(predictions, len(rows), wanted)
    scores, details = [task_of(task).score(row) for row in rows], {}
    score: Score | None = None
    if rows:
        score = _by_length(scores, [x["length"] for x in rows]) if by_length else _mean(scores)
    if "prompts" in settings:
        details = {name: settings[name] for name in ("prompts", "prompt")}
        details |= {"rows": len(rows), "rows_cut": sum(bool(x.get("tokens_cut")) for x in rows)}
    if cut_off := sum(bool(row.get("thought_cut_off")) for row in rows):
        details["thoughts_cut_off"] = cut_off
    return _Scored(task, score, len(rows), wanted, cut_off, details)


def _rows(file: Path, by_length: bool) -> Iterator[inputs.Row]:
    for place, row in read_rows(file):
        try:
            if not isinstance(row.get("pred"), str):
                raise ValueError("pred must be a string")
            inputs.check_references(row, file.stem, by_length)
        except ValueError as error:
            raise ValueError(f"{file}, {place}: {error}") from None
        reply = set_apart(row["pred"])
        yield row | {"pred": reply.answer} | ({"thought_cut_off": True} if reply.is_cut_off else {})


def _table(scored: list[_Scored]) -> str:
    lines = [("task", "rows", "rows cut", "prompts", "score")]
    for each in scored:
        cut, prompts = (str(each.details.get(name, "–")) for name in ("rows_cut", "prompts"))
        unfinished = each.progress and f"  (unfinished: {each.progress})"
        thoughts = f"  (thoughts cut off: {each.cut_off})" * bool(each.cut_off)
        score = _in_words(each.score) + unfinished + thoughts
        lines.append((each.task, str(each.rows), cut, prompts, score))
    width = max(len(line[3]) for line in lines)
    return "\n".join("{:<24}{:>6}{:>10}  {:<{w}}  {}".format(*line, w=width) for line in lines)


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
