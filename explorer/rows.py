"""The one reader of rows: JSON Lines, JSON, CSV and TSV. Keys come in small letters."""

import ast
import csv
import io
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from explorer import reader

JSON_LIMIT = 500_000_000  # bytes of a file, which holds many texts
# A quoted string or the end of an object, and any space that alone parts it from the next.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|})(\s+(?=['"{]))?""")
_NO_LITERAL = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
Rows = Iterator[tuple[str, dict[str, Any]]]  # each with its place, such as "line 3"


def holds_rows(name: str) -> bool:
    return reader.is_json(name) or _is_table(name)


def read_rows(path: str | os.PathLike[str], encoding: str | None = None) -> Rows:
    """Yield a file's rows. JSON is UTF-8, unless `encoding` says otherwise."""
    if _is_table(name := str(path)):
        return rows_in(reader.read_text(path, encoding=encoding), name)
    return _checked(_objects(reader.read_lines(path, JSON_LIMIT, encoding or "utf-8"), name), name)


def rows_in(text: str, name: str) -> Rows:
    """Yield the rows of a file that has been read already."""
    found = _records(text, name) if _is_table(name) else _objects(io.StringIO(text), name)
    return _checked(found, name)


def with_plain_keys(row: Mapping[Any, Any], name: str) -> dict[str, Any]:
    return _keyed(list(row.items()), name)


def _keyed(pairs: list[tuple[Any, Any]], name: str) -> dict[str, Any]:
    row = {}
    for given, value in pairs:
        if (key := str(given).strip().lower()) in row:
            raise ValueError(f"{name} has the key {key!r} twice")
        if key:  # pandas leaves its index without a name
            row[key] = value
    return row


def _is_table(name: str) -> bool:
    return name.lower().removesuffix(".txt").endswith((".csv", ".tsv"))


def _checked(found: Iterable[tuple[str, Any]], name: str) -> Rows:
    place = ""
    for place, row in found:
        if not isinstance(row, dict):
            raise ValueError(f"{name}, {place}: expected a JSON object")
        yield place, with_plain_keys(row, f"{name}, {place}")
    if not place:
        raise ValueError(f"{name} is empty: it holds no rows")


def _objects(lines: Iterable[str], name: str) -> Iterator[tuple[str, Any]]:
    # Files that were joined have a byte-order mark in the middle.
    numbered = enumerate((line.lstrip("\ufeff") for line in lines), 1)
    filled = ((number, line) for number, line in numbered if line.strip())
    for number, line in filled:
        if line.lstrip().startswith("[") or line.rstrip().endswith(("{", "[", ",")):
            rest = chain([line], (each for _, each in numbered))  # one value, over many lines
            whole = reader.parse_json("".join(rest), name, number)
            listed = whole if isinstance(whole, list) else [whole]
            yield from ((f"row {at}", row) for at, row in enumerate(listed, 1))
        else:
            yield f"line {number}", reader.parse_json(line.rstrip(), name, number)


def _records(text: str, name: str) -> Iterator[tuple[str, Any]]:
    text = re.sub(r"\Asep=.$", "", text, flags=re.MULTILINE)  # a line that is meant for Excel
    heading = text.lstrip().partition("\n")[0]
    cut = max("\t,;" if ".tsv" in name.lower() else ",;\t", key=heading.count)
    csv.field_size_limit(max(csv.field_size_limit(), reader.TEXT_LIMIT))
    table = csv.reader(io.StringIO(text), delimiter=cut, strict=True, skipinitialspace=True)
    keys, line = list[str](), 1
    try:
        for cells in table:
            place, line = f"line {line}", table.line_num + 1
            if not "".join(cells).strip():
                continue
            if not keys:
                keys = cells
            elif "".join(cells[len(keys) :]).strip():
                raise ValueError(
                    f"{name}, {place}: {len(cells)} cells under {len(keys)} headings. A cell that "
                    f"holds {cut!r} needs quotes around it, and the headings must come first"
                )
            else:
                yield place, _keyed(list(zip(keys, map(_cell, cells), strict=False)), name)
    except csv.Error as error:
        raise ValueError(f"{name}, line {line}: a quote is out of place ({error})") from error


def _cell(text: str) -> Any:
    """Answers or messages are written as JSON, or by pandas as Python; an array has no commas."""
    if not text.startswith("["):
        return text
    spelled = _ITEM_END.sub(lambda end: end[1] + "," * bool(end[2]), text)
    for parse in (json.loads, ast.literal_eval):
        with suppress(*_NO_LITERAL), warnings.catch_warnings(action="ignore"):
            listed = parse(spelled)
            if isinstance(listed, list) and all(isinstance(each, str | dict) for each in listed):
                return listed
    return text
