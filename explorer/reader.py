"""The one place where a user's file becomes text."""

import csv
import io
import json
import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from explorer.checks import known_keywords
from explorer.words import over_limit

TEXT_LIMIT = 10_000_000  # bytes of a file, and characters of a string; a long novel has 3 million

_JSON_FILES = (".jsonl", ".ndjson", ".json")
# A few words with one accent fit many encodings about equally, and this one is far the commonest.
_WEIGHTS = {"Windows-1252": 2}
_KINDS = {
    "pdf": "a PDF",
    "doc": "a Word document",
    "docx": "a Word document",
    "rtf": "an RTF document",
    "odt": "an OpenDocument file",
    "epub": "an EPUB book",
    "xls": "an Excel workbook",
    "xlsx": "an Excel workbook",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_SURROGATES = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Decoded:
    text: str
    note: str = ""  # names the encoding, if it had to be guessed


@known_keywords
def read_text(path: str | os.PathLike[str], *, encoding: str | None = None) -> str:
    """A plain-text file in any common encoding, with "\\n" line ends and no byte-order mark.

    It warns with the encoding's name if that had to be guessed. `encoding` overrules the guess.
    """
    decoded = read_file(path, encoding)
    if decoded.note:
        warnings.warn(decoded.note, stacklevel=3)
    return decoded.text


def read_file(path: str | os.PathLike[str], encoding: str | None = None) -> Decoded:
    with _opened(path, TEXT_LIMIT) as file:
        data = file.read(TEXT_LIMIT + 1)  # a pipe has no size to ask for
    return decode(data, str(path), encoding)


def read_json(path: str | os.PathLike[str]) -> Any:
    return parse_json(read_text(path, encoding="utf-8"), str(path))


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{name}, line {first_line + error.lineno - 1}"
        raise ValueError(f"{place}: not valid JSON ({error.msg})") from error


def is_json(name: str) -> bool:
    """Return whether a file of this name holds JSON or JSON Lines. Editors like to add ".txt"."""
    return name.lower().removesuffix(".txt").endswith(_JSON_FILES)


def read_lines(path: str | os.PathLike[str], limit: int, encoding: str) -> Iterator[str]:
    """Yield the lines of a file of up to `limit` bytes, one at a time."""
    with _opened(path, limit) as file:
        _refuse_other_formats(file.peek(), str(path))
        yield from _lines(file, str(path), encoding)


def read_numbers(path: str | os.PathLike[str]) -> list[list[float]]:
    """A table of finite numbers with no header, cut at tabs, semicolons, commas or spaces."""
    text = read_text(path)
    cut = next((mark for mark in "\t;," if mark in text), " ")
    rows: list[list[float]] = []
    for line, cells in enumerate(csv.reader(text.split("\n"), delimiter=cut), 1):
        cells = [cell for cell in cells if cell] if cut == " " else cells
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells:
            continue
        rows.append([_number(cell, f"{path}, line {line}") for cell in cells])
        if len(cells) != len(rows[0]):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} numbers, after rows of {len(rows[0])}"
            )
    if not rows:
        raise ValueError(f"{path} holds no numbers")
    return rows


def _number(cell: str, where: str) -> float:
    try:
        number = float(cell.replace(",", "."))  # a comma that cuts no cells is a decimal one
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(
            f"{where}: {cell[:40]!r} is not a number; the table has no header or labels"
        )
    return number


def decode(data: bytes, name: str, encoding: str | None = None) -> Decoded:
    _check_size(name, len(data), TEXT_LIMIT)
    _refuse_other_formats(data, name)
    used = encoding or ("utf-8" if is_json(name) else _guess(data))
    if used is None:  # chardet also takes a text that begins with "BM" for a picture
        _refuse_controls(data[:10_000].decode("latin-1"), name)
        used = "utf-8"
    text = "".join(_lines(io.BytesIO(data), name, used))
    _refuse_controls(text[:10_000], name)
    sure = encoding or used in ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
    note = "" if sure else f"{name} is not UTF-8. It was read as {used}, which is a guess."
    return Decoded(clean(text, name), note)


def _guess(data: bytes) -> str | None:
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect_all(data, ignore_threshold=True, encoding_era=era, max_bytes=TEXT_LIMIT)
    best = max(found, key=lambda x: x["confidence"] * _WEIGHTS.get(x["encoding"] or "", 1))
    return best["encoding"] and best["encoding"].lower()


def _lines(file: IO[bytes], name: str, encoding: str) -> Iterator[str]:
    """Yield the file's lines as text, and refuse the first one that is not in `encoding`."""
    number = 1
    try:
        # Bad bytes become surrogates, since an error would not say in which line they are.
        for line in io.TextIOWrapper(file, encoding, "surrogateescape"):
            if _SURROGATES.search(line):
                raise UnicodeError
            yield line
            number += 1
    except LookupError:
        raise ValueError(
            f"encoding must be one such as 'utf-8' or 'cp1252', not {encoding!r}"
        ) from None
    except UnicodeError:
        raise ValueError(
            f"{name}, line {number}: this is damaged, or not {encoding} text. Save the file as "
            "UTF-8, or name its `encoding` where that is an option"
        ) from None


def clean(text: str, name: str) -> str:
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{name} is empty, or holds only spaces")
    return text


def check_length(text: str) -> None:
    if len(text) > TEXT_LIMIT:
        raise ValueError(
            f"text has {len(text):,} characters, and the limit is {TEXT_LIMIT:,} at a time"
        )
    if lone := _SURROGATES.search(text):
        raise ValueError(f"text holds half of a character at place {lone.start()}")


@contextmanager
def _opened(path: str | os.PathLike[str], limit: int) -> Iterator["io.BufferedReader[io.FileIO]"]:
    try:
        with io.BufferedReader(io.FileIO(Path(path))) as file:
            _check_size(str(path), os.fstat(file.fileno()).st_size, limit)
            yield file
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error


def _refuse_other_formats(data: bytes, name: str) -> None:
    import filetype

    kind = filetype.guess(data) if data else None
    # Short signatures such as "BM" also begin ordinary sentences.
    if kind and (kind.extension in _KINDS or b"\0\0" in data):
        raise _not_text(name, _KINDS.get(kind.extension, f"a binary file ({kind.mime})"))


def _refuse_controls(start: str, name: str) -> None:
    if len(_CONTROLS.findall(start)) > len(start) / 50:
        raise _not_text(name, "a binary file")


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(over_limit(name, size, limit))


def _not_text(name: str, kind: str) -> ValueError:
    return ValueError(f"{name} is {kind}, not plain text. Save it as UTF-8 text first")
