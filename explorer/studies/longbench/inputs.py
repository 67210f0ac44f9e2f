"""Reads and checks all of the user's files, before any model runs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from explorer import checks, reader
from explorer.core.policies import SnapKV
from explorer.studies.longbench.tasks import TASKS

Row = dict[str, Any]
_SNAPKV_FIELDS = {
    "max_capacity_prompts": "capacity",
    "window_sizes": "window",
    "kernel_sizes": "kernel",
    "pooling": "pooling",
}


def read_tasks(files: Sequence[Path]) -> dict[str, list[Row]]:
    """The rows by task. A row's `dataset` names its task; without one, the file's name does."""
    tasks: dict[str, list[Row]] = {}
    for file in dict.fromkeys(files):
        for line, row in reader.read_rows(file):
            try:
                name = str(row.get("dataset") or file.stem).removesuffix("_e")
                checks.one_of("the task (its dataset field, or the file's name)", name, TASKS)
                tasks.setdefault(name, []).append(_checked(row, name))
            except ValueError as error:
                raise ValueError(f"{file}, line {line}: {error}") from None
    return tasks


def _checked(row: Row, task: str) -> Row:
    for name in ("context", "input"):
        if not isinstance(row.get(name), str):
            raise ValueError(f"{name} must be a string")
        reader.check_length(row[name])
    if not (row["context"] + row["input"]).strip():
        raise ValueError("context and input are both empty")
    for name in ("answers", "all_classes") if task == "trec" else ("answers",):
        value = row.get(name)
        if not isinstance(value, list) or not value or not all(isinstance(v, str) for v in value):
            raise ValueError(f"{name} must be a list of one or more strings")
    return {
        name: row.get(name) for name in ("context", "input", "answers", "all_classes", "length")
    }


def read_prompts(file: Path | None, tasks: Sequence[str]) -> dict[str, str]:
    """Our prompts, or those in a file like LongBench's dataset2prompt.json."""
    if file is None:
        return {name: TASKS[name].prompt for name in tasks}
    prompts = reader.read_json(file)
    for name in tasks:
        prompt = prompts.get(name) if isinstance(prompts, dict) else None
        if not isinstance(prompt, str) or "{context}" not in prompt:
            raise ValueError(f"{file} has no prompt for {name} with {{context}} in it")
    return {name: prompts[name] for name in tasks}


def fill(prompt: str, row: Row) -> str:
    # Not str.format, which would trip over other braces and reach into attributes.
    return re.sub(r"\{(context|input)\}", lambda match: row[match[1]], prompt)


def read_snapkv(file: Path) -> SnapKV:
    """A policy from one of the SnapKV authors' settings files."""
    settings = reader.read_json(file)
    try:
        if not isinstance(settings, dict) or settings.keys() != _SNAPKV_FIELDS.keys():
            raise ValueError(f"expected exactly the keys {', '.join(_SNAPKV_FIELDS)}")
        pooling = checks.one_of("pooling", settings["pooling"], ("maxpool", "avgpool"))
        fields = {ours: settings[theirs] for theirs, ours in _SNAPKV_FIELDS.items()}
        return SnapKV(**fields | {"pooling": pooling.removesuffix("pool")})
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
