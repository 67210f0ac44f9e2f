"""The record of a study's result."""

import json
from typing import Any, NotRequired, TypedDict

from explorer.app.state.catalogue import Finding
from explorer.checks import size_text

_SHARES = ("excess", "success", "sink_mass", "sink_rate", "lost_attention")


class StudyRecord(TypedDict):
    caption: str
    summary: str
    figure: dict[str, Any]  # plotly's
    narrow: dict[str, Any]  # the same, for a phone
    cost: NotRequired[dict[str, Any]]  # Eviction cost shows the text instead of a table
    columns: NotRequired[list[str]]
    rows: NotRequired[list[list[str]]]


def study_record(finding: Finding) -> StudyRecord:
    from explorer.plots.stacking import stacked  # and plotly, which must not delay the first paint

    result, figure = finding.result, finding.result.figure()
    record: StudyRecord = {
        "caption": finding.caption,
        "summary": finding.summary,
        "figure": json.loads(figure.to_json()),
        "narrow": json.loads(stacked(figure).to_json()),
    }
    frame = result.to_frame()
    if finding.request.name == "Eviction cost":
        columns = {name: frame[name].to_numpy() for name in ("kl", "loss", "dense_loss")}
        record["cost"] = {"text": list(frame["text"]), "label": result.labels, **columns}
        record["cost"]["missed"] = result.most_missed
    else:
        record["columns"] = [name.replace("_", " ") for name in frame.columns]
        record["rows"] = [
            [_cell(*item) for item in row.items()] for row in frame.to_dict("records")
        ]
    return record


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
