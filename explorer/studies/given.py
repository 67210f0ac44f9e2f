"""The texts that a study is given: lists, folders, files and rows. It needs no torch."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from explorer import reader, rows
from explorer.studies.layouts import GivenText, from_row

Texts = str | os.PathLike[str] | Iterable[Any]

_LONGEST_PATH = 1024
# What systems and editors leave in a folder.
_HIDDEN = re.compile(r"\..*|~\$.*|.*~|desktop\.ini|thumbs\.db|__macosx|icon\r", re.IGNORECASE)
_WORD = re.compile(r"[-\w~:]{1,40}", re.ASCII)
_PATH_SHAPES = re.compile(
    r"""
      [-\w~:./\\]*[/\\][-\w~.]{0,40}                       # no spaces, and a folder
    | \S+\.[a-z]\w{0,7}                                    # no spaces, and a suffix
    | .+\.(txt|text|md|rst|csv|tsv|json|jsonl|ndjson|gz|parquet)  # a text file's suffix
    | (/|~/|\.\.?[/\\]|[a-z]:[/\\])[^\s/*].*               # the start of a path
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


Text = str | os.PathLike[str] | Iterable[int] | GivenText


def _is_path(given: Any, among_prose: bool = False) -> bool:
    """Return whether this is a `Path`, or a string that names a file or is shaped like a path.

    A single word is taken for a mistyped name, unless it stands among prose.
    """
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    if len(given) > _LONGEST_PATH or "\n" in given:
        return False
    # Path.exists raises on a long name.
    if os.path.exists(given) or _PATH_SHAPES.fullmatch(given):  # noqa: PTH110
        return True
    return bool(_WORD.fullmatch(given)) and not among_prose


def one_or_more(text: Any) -> Iterator[GivenText]:
    """Yield the texts of an argument that may also be the token ids of a single text."""
    if _may_hold_texts(text):
        text = list(text)
    if isinstance(text, list | tuple):
        named = any(isinstance(x, str | Mapping | os.PathLike | GivenText) for x in text)
        if named or (len(text) > 1 and hasattr(text[0], "__len__")):
            return given_texts(text)
    return _from_item("text", text, None)


def _may_hold_texts(given: Any) -> bool:
    """Return whether this is a generator, a column or the like, and not an array of numbers."""
    if hasattr(given, "dtype"):
        return getattr(given.dtype, "kind", None) in ("O", "U") and given.ndim == 1
    is_other = isinstance(given, Sequence | Mapping) or hasattr(given, "columns")
    return isinstance(given, Iterable) and not is_other


def only_one(texts: Iterable[GivenText]) -> GivenText:
    """Return the text of a study that takes just one."""
    first, *others = islice(texts, 2)
    if others:
        raise ValueError(f"text must be one text, but {first.name} is followed by {others[0].name}")
    return first


def given_texts(texts: Texts, encoding: str | None = None) -> Iterator[GivenText]:
    """Yield the texts of a path or a string, or of a list of strings, token ids, rows and paths."""
    faults, has_good_text = [], False
    for text in _from_items(texts, encoding):
        if text.fault:
            faults.append(text.fault)
        else:
            has_good_text = True
        yield text
    if faults and not has_good_text:
        raise nothing_readable(faults)


def nothing_readable(faults: list[str]) -> ValueError:
    """Return the error for texts of which every one has a fault."""
    if len(faults) == 1:
        return ValueError(faults[0])
    return ValueError(f"none of the {len(faults):,} rows can be used. {faults[0]}")


def _from_items(texts: Texts, encoding: str | None) -> Iterator[GivenText]:
    if isinstance(texts, str | os.PathLike):
        yield from _from_item("text", texts, encoding)
        return
    if isinstance(texts, Mapping) or not isinstance(texts, Iterable) or hasattr(texts, "columns"):
        raise ValueError(f"texts must be a list, a folder or a file, not a {type(texts).__name__}")
    items = list(texts)
    has_prose = any(isinstance(item, str) and not _is_path(item) for item in items)
    for at, item in enumerate(items):
        if has_prose and isinstance(item, str) and _is_path(item, among_prose=True):
            raise ValueError(
                f"texts mixes paths and prose: texts[{at}] is {item[:200]!r}. Give a file as "
                'Path(…), and a string that is to be studied as {"text": …}'
            )
    for at, item in enumerate(items):
        name = f"texts[{at}]"
        if has_prose and isinstance(item, str):
            yield GivenText(name, item)
        else:
            yield from _from_item(name, item, encoding)


def _from_item(name: str, item: Any, encoding: str | None) -> Iterator[GivenText]:
    if _is_path(item):
        yield from _from_path(item, encoding)
    elif isinstance(item, Mapping) and "input_ids" not in item:
        yield from_row(name, rows.with_plain_keys(item.items(), name))
    else:
        yield item if isinstance(item, GivenText) else GivenText(name, item)


def _from_path(path: str | os.PathLike[str], encoding: str | None) -> Iterator[GivenText]:
    if not os.path.exists(path):  # noqa: PTH110
        hint = '. To study the string itself, give {"text": …}' if isinstance(path, str) else ""
        raise ValueError(f"there is no file or folder {str(path)[:200]!r}{hint}")
    for name in map(str, files_in(Path(path))):
        with reader.opened(name, rows.ROWS_LIMIT) as file:
            if rows.holds_rows(file, name):
                yield from _from_rows(name, rows.rows_in(file, name, encoding))
            else:
                yield GivenText(name, reader.decode(file.read(), name, encoding).announced())


def from_upload(name: str, text: str) -> Iterator[GivenText]:
    """Yield the texts of a file that is text already. Nothing in it is taken for a path."""
    file_name = re.sub(r" \(\d+\)$", "", name)  # see `numbered`
    file = io.BufferedReader(io.BytesIO(text.encode()), reader.PEEK_SIZE)
    if rows.holds_rows(file, file_name):
        yield from _from_rows(name, rows.rows_in(file, file_name, "utf-8"))
    else:
        yield GivenText(name, text)


def _from_rows(name: str, found: rows.Rows) -> Iterator[GivenText]:
    for place, row in found:
        if isinstance(row, ValueError):
            yield GivenText(f"{name}, {place}", fault=str(row))
            continue
        text = from_row(f"{name}, {place}", row)
        if text.fault and not rows.is_named_for_rows(name):
            hint = 'To study the file as prose, give [{"text": ex.read_text(path)}]'
            text = replace(text, fault=f"{text.fault}. {hint}")
        yield text


def files_in(path: Path) -> list[Path]:
    """Return the files that are read for `path`: itself, or all in a folder that are not hidden."""
    if not path.is_dir():
        return [path]
    inside = (each for each in path.rglob("*") if each.is_file())
    files = [x for x in inside if not any(map(_HIDDEN.fullmatch, x.relative_to(path).parts))]
    if not files:
        raise ValueError(f"{path} holds no files")
    return sorted(files)
