"""A folder of predictions: TASK.jsonl, with the settings that made it in TASK.settings."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from explorer import reader
from explorer.record.files import naming_failures, replacing

RESULT = "result.json"
_LOCK = ".lock"


def files_written(out: Path, tasks: Iterable[str]) -> list[Path]:
    """Return every file that a run of these tasks writes."""
    own = (f"{task}.{suffix}" for task in tasks for suffix in ("jsonl", "settings"))
    return [out / name for name in (*own, RESULT, _LOCK)]


@contextmanager
def claiming(out: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        claim = FileLock(out / _LOCK).acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"another run is writing to {out}; wait, or choose another --out"
        ) from None
    with claim:
        yield


def read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in one of the folder's files, or an empty one if there is no file."""
    found = reader.read_json(path) if path.exists() else {}
    if not isinstance(found, dict):
        raise ValueError(f"{path} holds no JSON object; move it away")
    return found


def resume(predictions: Path, settings: dict[str, Any], count: int, prompts: str) -> int:
    """Return how many rows are finished. A half-written last line is cut off, to be done again."""
    stamp = predictions.with_suffix(".settings")
    data = predictions.read_bytes() if predictions.exists() else b""
    if not data:
        with replacing(stamp) as file:
            file.write(json.dumps(settings | {"count": count, "prompts": prompts}).encode())
        return 0
    earlier = read_object(stamp)
    if changed := [name for name in settings if earlier.get(name) != settings[name]]:
        raise ValueError(
            f"{predictions} holds predictions of a run that differs in its {', '.join(changed)}; "
            "choose another --out folder"
        )
    whole = data[: data.rfind(b"\n") + 1]
    try:
        rows = [json.loads(line) for line in whole.splitlines()]
    except ValueError as error:
        raise ValueError(f"{predictions} is damaged; remove it to start again") from error
    check_count(predictions, len(rows), count)
    os.truncate(predictions, len(whole))
    return len(rows)


def append(predictions: Path, row: dict[str, Any]) -> None:
    with naming_failures(predictions), predictions.open("ab") as file:
        file.write(json.dumps(row).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def check_count(predictions: Path, rows: int, inputs: int) -> None:
    if rows > inputs:
        raise ValueError(
            f"{predictions} has {rows} rows for {inputs} inputs, as if two runs had written to it; "
            "remove it to start again"
        )
