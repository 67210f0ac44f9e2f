"""The one reader of rows: JSON Lines, JSON, CSV, TSV and Parquet. Keys come in small letters."""

import ast
import csv
import io
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any

from explorer import reader

ROWS_LIMIT = 500_000_000  # bytes of a file of JSON or Parquet, which holds many texts
# A table's headings are the first line that has one of these.
_MAIN_KEYS = {
    *("text", "context", "question", "query", "problem", "input", "instruction"),
    *("messages", "conversations", "conversation", "contents"),
}
# A table's cell under one of these may spell a list or an object.
_NESTED_KEYS = {
    *("answers", "answer", "target", "outputs", "all_classes", "ctxs", "passages", "documents"),
    *("contexts", "messages", "conversations", "conversation", "contents", "tools", "functions"),
    *("questions", "multi_turns", "options", "choices"),
}
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_PARQUET = b"PAR1\x15"  # its signature, and the start of its first page
_JSON_START = re.compile(r'\ufeff?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_NESTED_START = re.compile(r"""\[\s*['"{]|\{\s*['"]|\[\s*\]$|\(\s*['"]|array\(\[""")
_SENTENCE = re.compile(r".{41}|.* .*[.?!]$", re.DOTALL)
_FENCE = re.compile(r"```\w*\s*")  # a line around rows that were copied from Markdown
_NUMBERS = re.compile(r"\[[-+\d\s.,]+\]")

Row = dict[str, Any]
# Each row comes with its place, such as "line 3". One that cannot be read comes as the error.
Rows = Iterator[tuple[str, Row | ValueError]]


def read_rows(
    path: str | os.PathLike[str], encoding: str | None = None
) -> Iterator[tuple[str, Row]]:
    """Yield a file's rows with their places, and refuse the first that cannot be read."""
    with reader.opened(path, ROWS_LIMIT) as file:
        for place, row in rows_in(file, str(path), encoding):
            if isinstance(row, ValueError):
                raise row
            yield place, row


def is_named_for_rows(name: str) -> bool:
    return reader.is_json(name) or reader.suffix(name) in (*_DELIMITERS, ".parquet")


def holds_rows(file: reader.File, name: str) -> bool:
    """Return whether a file holds rows, and read none of it. JSON and Parquet do under any name."""
    start = file.peek()
    text = start.decode(json.detect_encoding(start), "ignore")
    return is_named_for_rows(name) or start.startswith(_PARQUET) or _is_json(text)


def _is_json(start: str) -> bool:
    """A log may begin with a banner or a cut line. Prose may quote an object, but goes on."""
    lines = islice(filter(str.strip, start.split("\n")), 20)
    are_objects = [bool(_JSON_START.match(line)) for line in lines]
    if True in are_objects[:5]:
        rest = are_objects[are_objects.index(True) :]
        if sum(rest) > len(rest) / 2:
            return True
    return bool(_JSON_START.match(start))


def rows_in(file: reader.File, name: str, encoding: str | None = None) -> Rows:
    """Yield the rows of an open file. JSON Lines are read one at a time."""
    start = file.peek()
    if start.startswith(_PARQUET):
        found = _parquet_rows(file.read(), name)
    elif reader.suffix(name) in _DELIMITERS:
        found = _table_rows(reader.decode(file.read(), name, encoding).announced(), name)
    else:
        reader.refuse_other_formats(start, name)
        found = _json_rows(reader.lines(file, name, encoding or json.detect_encoding(start)), name)
    if (first := next(found, None)) is None:
        raise ValueError(f"{name} is empty: it holds no rows")
    yield first
    yield from found


def as_text(data: bytes, name: str) -> reader.Decoded:
    """Return any file as text that the page can show. Parquet becomes JSON Lines."""
    if not data.startswith(_PARQUET):
        return reader.decode(data, name)
    records = _parquet_records(data, name, reader.TEXT_LIMIT)
    lines = (json.dumps(each, ensure_ascii=False, default=str) for each in records)
    return reader.decode("\n".join(lines).encode(), name, "utf-8")


def with_plain_keys(pairs: Iterable[tuple[Any, Any]], name: str) -> Row:
    row = {}
    for given, value in pairs:
        if (key := _plain(given)) in row:
            raise ValueError(f"{name} has the key {key!r} twice")
        if key:  # pandas leaves its index without a name
            row[key] = value
    return row


def _plain(key: Any) -> str:
    # Files that were joined have a byte-order mark in the middle, also before a quote.
    return str(key).strip('\ufeff\xa0\t "').lower()


def _row(value: Any, name: str) -> Row | ValueError:
    if not isinstance(value, dict):
        return ValueError(f"{name}: expected a JSON object")
    try:
        return with_plain_keys(value.items(), name)
    except ValueError as error:
        return error


def _json_rows(lines: Iterator[str], name: str) -> Rows:
    bare = ("\n" if _FENCE.fullmatch(line) else line.lstrip("\ufeff") for line in lines)
    numbered = enumerate(bare, 1)
    filled = ((number, line.rstrip()) for number, line in numbered if line.strip())
    head = list(islice(filled, 5))
    if _begins_document([line for _, line in head]):
        first = head[0][0]
        known = dict(head)
        start = (known.get(number, "") + "\n" for number in range(first, head[-1][0] + 1))
        yield from _json_document("".join(chain(start, (x for _, x in numbered))), name, first)
        return
    for number, line in chain(head, filled):
        place = f"line {number}"
        try:
            yield place, _row(reader.parse_json(line, name, number), f"{name}, {place}")
        except ValueError as error:
            yield place, error


def _begins_document(head: list[str]) -> bool:
    """Return whether these first lines begin one value, and not a log with a bad first line."""
    if not head or not (head[0].lstrip().startswith("[") or head[0].endswith(("{", "[", ","))):
        return False
    # Within one value, a comma or a bracket follows an object.
    are_whole = [line.startswith("{") and line.endswith("}") for line in head[1:]]
    return not (are_whole == [True] or any(map(all, pairwise(are_whole))))


def _json_document(text: str, name: str, first_line: int) -> Rows:
    """Yield the rows of one value that may take many lines: an array of objects, or an object."""
    whole = reader.parse_json(text, name, first_line)
    for number, value in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield f"row {number}", _row(value, f"{name}, row {number}")


def _parquet_rows(data: bytes, name: str) -> Rows:
    for number, record in enumerate(_parquet_records(data, name, ROWS_LIMIT), 1):
        yield f"row {number}", _row(record, f"{name}, row {number}")


def _parquet_records(data: bytes, name: str, limit: int) -> Iterator[Any]:
    import pyarrow.parquet

    size = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(io.BytesIO(data)).iter_batches(batch_size=32):
            size += batch.nbytes
            if size > limit:
                raise reader.holds_too_much(name, limit)
            yield from map(_without_nulls, batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{name} is damaged, and cannot be read as Parquet ({error})") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all others in its column, with null for a value."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _table_rows(text: str, name: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), reader.TEXT_LIMIT))
    lines = io.StringIO(text).readlines()
    above, delimiter = _find_headings(lines, name)
    is_bare = delimiter == "\t" and _has_bare_quotes(lines[above:])
    table = csv.reader(
        lines[above:],
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
        strict=True,
        skipinitialspace=True,
    )
    headings: list[str] = []
    next_line = above + 1
    try:
        for cells in table:
            place = f"line {next_line}"
            next_line = above + table.line_num + 1
            if not headings or _are_headings_again(cells, headings):
                headings = list(map(_plain, cells))
                with_plain_keys(((key, "") for key in headings), name)  # refuses doubles
            elif "".join(cells).strip() and not _FENCE.fullmatch(delimiter.join(cells)):
                yield place, _table_row(headings, cells, delimiter, f"{name}, {place}")
    except csv.Error as error:
        raise ValueError(f"{name}, line {next_line}: a quote is out of place ({error})") from error


def _has_bare_quotes(lines: list[str]) -> bool:
    """Return whether a TSV has a row in each line, and quotes that are part of its texts."""
    if len({line.count("\t") for line in lines if line.strip()}) > 1:
        return False
    try:
        cells = chain.from_iterable(csv.reader(lines, delimiter="\t", strict=True))
        return any("\t" in cell and "\n" in cell for cell in cells)
    except csv.Error as error:
        return "expected after" in str(error)  # a quote that stays open may be a cut file's


def _find_headings(lines: list[str], name: str) -> tuple[int, str]:
    """Return how many lines lie above the headings, and the mark that sets our keys apart there.

    A title may hold a key too. The line below it then has one as well, among shorter cells.
    """
    found: tuple[int, str] | None = None
    fewest_words = 0
    for above, line in enumerate(lines[:100]):
        if not line.strip():
            continue
        cuts = {mark: line.strip().split(mark) for mark in _DELIMITERS[reader.suffix(name)]}
        delimiter = next((x for x in cuts if _MAIN_KEYS.intersection(map(_plain, cuts[x]))), "")
        words = max(len(cell.split()) for cell in cuts.get(delimiter, [line]))
        if delimiter and (not found or words < fewest_words):
            found = above, delimiter
            fewest_words = words
        elif found:
            break
    if found:
        return found
    raise ValueError(
        f'{name} has no row of headings: it needs a "text", a "question", "messages", '
        '"conversations" or an "instruction"'
    )


def _are_headings_again(cells: list[str], headings: list[str]) -> bool:
    """Return whether a second table begins here. Its columns may be in another order."""
    keys = set(map(_plain, cells)) - {""}
    if keys == set(headings) - {""}:
        return True
    # A row may have labels such as "text" and "question", beside a real text.
    texts = (cell for key, cell in zip(headings, cells, strict=False) if key in _MAIN_KEYS)
    known = keys & {*headings, *_MAIN_KEYS, *_NESTED_KEYS}
    return len(known) > 1 and not any(map(_SENTENCE.match, texts))


def _table_row(
    headings: list[str], cells: list[str], delimiter: str, name: str
) -> Row | ValueError:
    if "".join(cells[len(headings) :]).strip():
        return ValueError(
            f"{name}: {len(cells)} cells under {len(headings)} headings. A cell that holds "
            f"{delimiter!r} needs quotes around it"
        )
    if len(cells) == 1 < len(headings):  # such as a note under the table
        return ValueError(f"{name}: one cell under {len(headings)} headings")
    row: Row = {key: cell for key, cell in zip(headings, cells, strict=False) if key}
    for key in _NESTED_KEYS.intersection(row):
        cell = row[key].strip()
        is_numbers = bool(_NUMBERS.fullmatch(cell))
        if is_numbers and key in ("answer", "target"):
            return ValueError(
                f'{name}: the {key} {cell[:40]} may be one answer or several. Write ["{cell[:40]}"]'
                ' for one, or use the heading "answers" for several'
            )
        if is_numbers or _NESTED_START.match(cell):
            row[key] = _nested(cell)
            if row[key] is None:
                return ValueError(
                    f'{name}: the cell under "{key}" begins like JSON, but is not: {cell[:40]}. '
                    "Save the table as JSON Lines or Parquet"
                )
    return row


def _nested(cell: str) -> Any:
    """Return the value that a cell spells as JSON, or exactly as Python prints it, or None."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    unreadable = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    with suppress(*unreadable), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(cell)
        # numpy prints ['a' 'b'], which Python would read as ['ab'].
        if repr(value).replace(" ", "") == cell.replace(" ", ""):
            return value
    return None
