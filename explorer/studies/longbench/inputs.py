"""Reads and checks all of the user's files, before any model runs."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from explorer import checks, reader
from explorer.policies import SnapKV
from explorer.rows import read_rows
from explorer.studies.longbench.tasks import TASKS, task_of

Row = dict[str, Any]
_SNAPKV_FIELDS = {
    "max_capacity_prompts": "capacity",
    "window_sizes": "window",
    "kernel_sizes": "kernel",
    "pooling": "pooling",
}


class Inputs:
    """The files' rows, which are read again when they are needed, since they may be large."""

    def __init__(self, files: Sequence[Path], encoding: str | None = None) -> None:
        self._files, self._encoding = list(dict.fromkeys(files)), encoding
        self.counts: Counter[str] = Counter()  # by task
        hashes: dict[str, Any] = {}
        for name, row in self:
            hashes.setdefault(name, hashlib.sha256()).update(json.dumps(row).encode())
            self.counts[name] += 1
        self.digests: dict[str, str] = {name: each.hexdigest() for name, each in hashes.items()}

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        """Each row with its task, which its `dataset` names, or else the file's name."""
        for file in self._files:
            for place, row in read_rows(file, self._encoding):
                try:
                    given = str(row.get("dataset") or file.stem)
                    what = "the task (its dataset field, or the file's name)"
                    name = checks.one_of(what, given.removesuffix("_e"), TASKS)
                    name += "_e" * (given.endswith("_e") or file.stem == f"{name}_e")
                    checked = _checked(row, name)
                except ValueError as error:
                    raise ValueError(f"{file}, {place}: {error}") from None
                yield name, checked


def _checked(row: Row, task: str) -> Row:
    for name in ("context", "input"):
        if not isinstance(row.get(name), str):
            raise ValueError(f"{name} must be a string")
        reader.check_length(row[name])
    if not (row["context"] + row["input"]).strip():
        raise ValueError("context and input are both empty")
    check_references(row, task, task.endswith("_e"))
    return {
        name: row.get(name) for name in ("context", "input", "answers", "all_classes", "length")
    }


def check_references(row: Row, task: str, by_length: bool) -> None:
    for name in ("answers", "all_classes") if task_of(task) is TASKS["trec"] else ("answers",):
        value = row.get(name)
        if not isinstance(value, list) or not value or not all(isinstance(v, str) for v in value):
            raise ValueError(f"{name} must be a list of one or more strings")
    if by_length:
        checks.number("length, by which LongBench-E is scored,", row.get("length"), 0)


class Prompts(NamedTuple):
    source: str  # where they come from, as reports name it
    by_task: dict[str, str]


def read_prompts(file: Path | None, tasks: Sequence[str]) -> Prompts:
    """Return the prompts in a file like LongBench's dataset2prompt.json, or else our own."""
    if file is None:
        return Prompts("Sink Explorer's own", {name: task_of(name).prompt for name in tasks})
    given, prompts = reader.read_json(file), {}
    for name in tasks:
        prompt = given.get(name.removesuffix("_e")) if isinstance(given, dict) else None
        if not isinstance(prompt, str) or "{context}" not in prompt:
            raise ValueError(f"{file} has no prompt for {name} with {{context}} in it")
        prompts[name] = prompt
    return Prompts(file.name, prompts)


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
