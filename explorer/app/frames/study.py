"""A study's result as a part of a frame."""

import json
from typing import Any

from explorer.app.frames.parts import Part
from explorer.app.state.catalogue import StudyRequest
from explorer.checks import size_text

_SHARES = ("excess", "success", "sink_mass", "sink_rate", "lost_attention")


def study(request: StudyRequest, result: Any) -> Part:
    part = {
        "caption": request.caption,
        "summary": result.summary,
        "figure": json.loads(result.figure().to_json()),
    }
    frame = result.to_frame()
    if request.tab == "Eviction cost":
        columns = {name: frame[name].to_numpy() for name in ("kl", "loss", "dense_loss")}
        return part | {
            "cost": {"text": list(frame["text"]), "missed": result.most_missed, **columns}
        }
    rows = [[_cell(*item) for item in row.items()] for row in frame.to_dict("records")]
    return part | {"columns": [name.replace("_", " ") for name in frame.columns], "rows": rows}


def _cell(column: str, value: Any) -> str:
    if column == "cache_bytes":
        return size_text(value)
    if isinstance(value, bool):
        return "yes" if value else ""
    if not isinstance(value, float):
        return str(value)
    if value != value:
        return "–"
    return f"{value:.1%}" if column.startswith(_SHARES) else f"{value:,.2f}"
