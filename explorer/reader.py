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
from typing import IO, Any, TypeAlias

from explorer.checks import known_keywords
from explorer.words import over_limit, size_text

TEXT_LIMIT = 10_000_000  # bytes of a file, and characters of a string; a long novel has 3 million
PEEK_SIZE = 1_000_000  # bytes that show what a file holds; a line of a log may be very long

_JSON_FILES = (".jsonl", ".ndjson", ".json")
_ADDED_SUFFIXES = re.compile(r"(\.(txt|gz|bz2|zst|[\d-]+))+$")  # by editors, packers and loggers
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}  # filetype's names, and pyarrow's
# Western text with few accents fits these about as well as Windows-1252, and they are far rarer.
_RARE_ENCODINGS = [
    *("maccentraleurope", "viscii", "windows-1257", "windows-1258"),
    *(f"ibm{page}" for page in (852, 855, 862, 865, 866)),
    *(f"iso-8859-{part}" for part in (3, 4, 5, 10, 13, 15, 16)),
]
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
_CUT_OBJECT = re.compile(r"(\{[^\ud800-\udfff\n]*)[\ud800-\udfff]{1,3}")

File: TypeAlias = "io.BufferedReader[Any]"


@dataclass(frozen=True)
class Decoded:
    text: str
    note: str = ""  # names the encoding, if it had to be guessed

    def announced(self) -> str:
        """Return the text, with a warning if its encoding is a guess."""
        if self.note:
            warnings.warn(self.note, stacklevel=4)
        return self.text


@known_keywords
def read_text(path: str | os.PathLike[str], *, encoding: str | None = None) -> str:
    """A plain-text file in any common encoding, with "\\n" line ends and no byte-order mark.

    It warns with the encoding's name if that had to be guessed. `encoding` overrules the guess.
    """
    return read_file(path, encoding).announced()


def read_file(path: str | os.PathLike[str], encoding: str | None = None) -> Decoded:
    with opened(path, TEXT_LIMIT) as file:
        return decode(file.read(), str(path), encoding)


@contextmanager
def opened(path: str | os.PathLike[str], limit: int) -> Iterator[File]:
    """Open a file of up to `limit` bytes. A compressed one is unpacked as it is read."""
    try:
        with io.BufferedReader(io.FileIO(Path(path))) as file:
            _check_size(str(path), os.fstat(file.fileno()).st_size, limit)
            yield _unpacking(file, str(path), limit)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error


def _unpacking(file: File, name: str, limit: int) -> File:
    import filetype

    source = file
    if codec := _CODECS.get(filetype.guess_extension(file.peek())):
        import pyarrow

        source = pyarrow.CompressedInputStream(file, codec)
    return io.BufferedReader(_Limited(source, name, limit), PEEK_SIZE)


class _Limited(io.RawIOBase):
    """Counts bytes as they come, since a pipe or a compressed file has no size to ask for."""

    def __init__(self, source: File, name: str, limit: int) -> None:
        self._source = source
        self._name = name
        self._limit = limit
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._source.readinto(buffer)
        except OSError as error:
            raise ValueError(f"{self._name} is damaged, and cannot be read ({error})") from error
        self._size += count
        if self._size > self._limit:
            raise holds_too_much(self._name, self._limit)
        return count


def suffix(name: str) -> str:
    """Return the suffix that says what a file holds: ".jsonl" for "Log.JSONL.1.gz"."""
    return Path(_ADDED_SUFFIXES.sub("", name.lower())).suffix


def is_json(name: str) -> bool:
    return suffix(name) in _JSON_FILES


def read_json(path: str | os.PathLike[str]) -> Any:
    with opened(path, TEXT_LIMIT) as file:
        data = file.read()
    return parse_json(decode(data, str(path), json.detect_encoding(data)).text, str(path))


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{name}, line {first_line + error.lineno - 1}"
        raise ValueError(f"{place}: not valid JSON ({error.msg})") from error
    except RecursionError:
        raise ValueError(f"{name}, line {first_line}: its JSON is nested too deeply") from None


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
    """Return the text of a file, which may be compressed. JSON's encoding is never guessed."""
    _check_size(name, len(data), TEXT_LIMIT)
    data = _unpacking(io.BufferedReader(io.BytesIO(data)), name, TEXT_LIMIT).read()
    refuse_other_formats(data, name)
    if encoding or is_json(name):
        known = encoding or json.detect_encoding(data)
        decoded = Decoded("".join(lines(io.BytesIO(data), name, known)))
    else:
        decoded = _in_any_encoding(data, name)
    return Decoded(clean(decoded.text, name), decoded.note)


def _in_any_encoding(data: bytes, name: str) -> Decoded:
    from bs4 import UnicodeDammit

    found = UnicodeDammit(data, user_encodings=["utf-8"], exclude_encodings=_RARE_ENCODINGS)
    text, encoding = found.unicode_markup or "", found.original_encoding or "utf-8"
    if len(_CONTROLS.findall(text[:10_000])) > len(text[:10_000]) / 50:
        raise _not_text(name, "a binary file")
    if text and found.contains_replacement_characters:
        line = text.partition("\N{REPLACEMENT CHARACTER}")[0].count("\n") + 1
        raise _damaged(name, line, encoding)
    if encoding.startswith("utf-"):
        return Decoded(text)
    return Decoded(text, f"{name} is not UTF-8. It was read as {encoding}, which is a guess.")


def lines(file: IO[bytes], name: str, encoding: str) -> Iterator[str]:
    """Yield a file's lines as text, and refuse the first one that is not in `encoding`.

    A last line of JSON that was cut inside a character is yielded, for its parser to refuse.
    """
    number = 1
    try:
        # Bad bytes become surrogates, since an error would not say in which line they are.
        for line in io.TextIOWrapper(file, encoding, "surrogateescape"):
            if not _SURROGATES.search(line):
                yield line
            elif cut := _CUT_OBJECT.fullmatch(line):
                yield cut[1] + "\N{REPLACEMENT CHARACTER}"
            else:
                raise UnicodeError
            number += 1
    except LookupError:
        raise ValueError(
            f"encoding must be one such as 'utf-8' or 'cp1252', not {encoding!r}"
        ) from None
    except UnicodeError:
        raise _damaged(name, number, encoding) from None


def clean(text: str, name: str) -> str:
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{name} is empty, or holds only spaces")
    return text


def check_length(text: str, name: str = "text") -> None:
    if len(text) > TEXT_LIMIT:
        raise ValueError(
            f"{name} has {len(text):,} characters, and the limit is {TEXT_LIMIT:,} at a time"
        )
    if lone := _SURROGATES.search(text):
        raise ValueError(f"{name} holds half of a character at place {lone.start()}")


def refuse_other_formats(data: bytes, name: str) -> None:
    import filetype

    kind = filetype.guess(data) if data else None
    # Short signatures such as "BM" also begin ordinary sentences.
    if kind and (kind.extension in _KINDS or b"\0\0" in data):
        raise _not_text(name, _KINDS.get(kind.extension, f"a binary file ({kind.mime})"))


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(over_limit(name, size, limit))


def holds_too_much(name: str, limit: int) -> ValueError:
    return ValueError(f"{name} holds more than the limit of {size_text(limit)}")


def _not_text(name: str, kind: str) -> ValueError:
    return ValueError(f"{name} is {kind}, not plain text. Save it as UTF-8 text first")


def _damaged(name: str, line: int, encoding: str) -> ValueError:
    return ValueError(
        f"{name}, line {line}: this is damaged, or not {encoding} text. Save the file as UTF-8, "
        "or name its `encoding` where that is an option"
    )
