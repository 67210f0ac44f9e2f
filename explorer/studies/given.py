"""The texts that a study is given: lists, folders, files and rows. It needs no torch."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from explorer import reader

Text = str | Iterable[int]
Texts = str | os.PathLike[str] | Iterable[Any]
ROW_FILES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class GivenText:
    name: str
    text: Text = field(repr=False)
    question: str = ""
    answers: tuple[str, ...] = ()


def are_several(text: Any) -> bool:
    """Whether this is a path or a list of texts, and not one string or its token ids."""
    if isinstance(text, list | tuple):
        return any(isinstance(x, str | Mapping | os.PathLike | GivenText) for x in text) or (
            len(text) > 1 and hasattr(text[0], "__len__")
        )
    return isinstance(text, os.PathLike)


def given_texts(texts: Texts, encoding: str | None = None) -> Iterator[GivenText]:
    """From a file or a folder, or from a list of strings, token ids, rows and paths."""
    if isinstance(texts, str | os.PathLike):
        if not os.path.exists(texts):  # noqa: PTH110, since Path's raises on a long string
            hint = ". To study a string itself, put it in a list" if isinstance(texts, str) else ""
            raise ValueError(f"there is no file or folder {str(texts)[:200]!r}{hint}")
        for file in _files(Path(texts)):
            if file.suffix.lower() in ROW_FILES:
                yield from from_rows(str(file), reader.read_rows(file, encoding))
            else:
                yield GivenText(str(file), reader.read_text(file, encoding=encoding))
        return
    if isinstance(texts, Mapping) or not isinstance(texts, Iterable) or hasattr(texts, "columns"):
        raise ValueError(
            f"texts must be a list, a folder or a JSON Lines file, not a {type(texts).__name__}"
        )
    for at, item in enumerate(texts):
        if isinstance(item, os.PathLike):
            yield from given_texts(item, encoding)
        elif isinstance(item, Mapping) and "input_ids" not in item:
            yield _from_row(f"texts[{at}]", item)
        else:
            yield item if isinstance(item, GivenText) else GivenText(f"texts[{at}]", item)


def from_rows(name: str, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> Iterator[GivenText]:
    return (_from_row(f"{name}, {place}", row) for place, row in rows)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    inside = (each for each in path.rglob("*") if each.is_file())
    files = [x for x in inside if not any(p.startswith(".") for p in x.relative_to(path).parts)]
    if not files:
        raise ValueError(f"{path} holds no files")
    return sorted(files)


def _from_row(name: str, row: Mapping[str, Any]) -> GivenText:
    """The second name of the text and of the question is LongBench's."""
    text, question, answers = (
        next((row[key] for key in keys if row.get(key) not in (None, "", [])), None)
        for keys in (("text", "context"), ("question", "input"), ("answers", "answer"))
    )
    if not isinstance(text, str):
        filled = [key for key, value in row.items() if value]
        raise ValueError(f'{name} needs a string as its "text"; it has {filled}')
    text = reader.clean(text, name)
    if question is None and (answers is None or "input" in row):  # LongBench's summaries have none
        return GivenText(name, text)
    listed = answers if isinstance(answers, list | tuple) else [answers]
    if not isinstance(question, str) or not all(type(x) in (str, int, float) for x in listed):
        raise ValueError(
            f'{name} needs both a "question", as a string, and "answers", as one string or a list'
        )
    return GivenText(name, text, question, tuple(map(str, listed)))
