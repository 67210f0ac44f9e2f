"""CSV that a spreadsheet opens as text, never as formulas."""

import os
from typing import TYPE_CHECKING

from explorer.record.files import replacing

if TYPE_CHECKING:
    import pandas as pd


def _as_text(cell: object) -> object:
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell


def csv_bytes(frame: "pd.DataFrame") -> bytes:
    safe = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        safe[name] = frame[name].map(_as_text)
    # Without the byte-order mark, Excel reads UTF-8 as the local code page.
    return safe.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig")


def write_csv(frame: "pd.DataFrame", path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        file.write(csv_bytes(frame))
