"""The one place where a user's file becomes text."""

import codecs
import csv
import json
import math
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explorer.checks import size_text

TEXT_LIMIT = 10_000_000  # bytes of a file, and characters of a string; a long novel has 3 million
ROWS_LIMIT = 500_000_000  # bytes of a JSON Lines file, which holds many texts

_MARKS = (  # UTF-32 comes first, because its mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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


@dataclass(frozen=True)
class Decoded:
    text: str
    note: str = ""  # names the encoding, if it had to be guessed


def read_text(path: str | os.PathLike[str]) -> str:
    """A plain-text file in any common encoding, with "\\n" line ends and no byte-order mark.

    It warns with the encoding's name if that had to be guessed.
    """
    return _announce(read_file(path))


def read_file(path: str | os.PathLike[str], limit: int = TEXT_LIMIT) -> Decoded:
    try:
        with Path(path).open("rb") as file:
            _check_size(str(path), os.fstat(file.fileno()).st_size, limit)
            data = file.read(limit + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    return decode(data, str(path), limit)


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error


def read_rows(path: str | os.PathLike[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSON Lines file, each with its line number. Blank lines are skipped."""
    for number, line in enumerate(_announce(read_file(path, ROWS_LIMIT)).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line.lstrip("\ufeff"))  # joined files have a mark in the middle
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number}: not valid JSON ({error.msg})") from error
        if not isinstance(row, dict):
            raise ValueError(f"{path}, line {number}: expected one JSON object on each line")
        yield number, row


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


def decode(data: bytes, name: str, limit: int = TEXT_LIMIT) -> Decoded:
    _check_size(name, len(data), limit)
    encoding, guessed = _encoding(data, name)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is cut off or damaged at byte {error.start}") from error
    if len(_CONTROLS.findall(text[:10_000])) > len(text[:10_000]) / 50:
        raise _not_text(name, "a binary file")
    note = f"{name} is not UTF-8. It was read as {encoding}, which is a guess." if guessed else ""
    return Decoded(clean(text, name), note)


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
    if lone := re.search(r"[\ud800-\udfff]", text):
        raise ValueError(f"text holds half of a character at place {lone.start()}")


def _encoding(data: bytes, name: str) -> tuple[str, bool]:
    """The encoding, and whether it is a guess."""
    import filetype

    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding, False
    try:
        plain = data.decode("utf-8").count("\0") <= len(data) // 50  # UTF-16 is full of them
    except UnicodeDecodeError as error:
        # Only the last character is broken, after others that only UTF-8 explains.
        plain = error.reason == "unexpected end of data" and not data[: error.start].isascii()
    kind = filetype.guess(data) if data else None
    # Short signatures such as "BM" also begin ordinary sentences, so text wins over them.
    if kind and (kind.extension in _KINDS or (not plain and b"\0" in data)):
        raise _not_text(name, _KINDS.get(kind.extension, f"a binary file ({kind.mime})"))
    if plain:
        return "utf-8", False
    return _guess(data, name), True


def _guess(data: bytes, name: str) -> str:
    import chardet

    # Only the start of its input is looked at, so begin near the first byte that is not ASCII.
    foreign = None if b"\0" in data else re.search(rb"[\x80-\xff]", data)
    start = max(0, foreign.start() - 1000) if foreign else 0
    guesses = chardet.detect_all(
        data[start:], ignore_threshold=True, encoding_era=chardet.EncodingEra.MODERN_WEB
    )
    best = guesses[0]
    if best["encoding"] is None:
        raise _not_text(name, "a binary file")
    for guess in guesses:
        # An accent or two fit many code pages about as well. Most such files are in this one.
        if guess["encoding"] == "Windows-1252" and guess["confidence"] >= 0.8 * best["confidence"]:
            return "windows-1252"
    return best["encoding"].lower()


def _announce(decoded: Decoded) -> str:
    if decoded.note:
        warnings.warn(decoded.note, stacklevel=3)
    return decoded.text


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{name} has {size_text(size)}, and the limit is {size_text(limit)}")


def _not_text(name: str, kind: str) -> ValueError:
    return ValueError(f"{name} is {kind}, not plain text. Save it as UTF-8 text first")
