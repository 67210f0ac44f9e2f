"""The record of a study's result."""

import json
from typing import Any, NotRequired, TypedDict

from explorer.app.state.catalogue import HEAD_BUDGETS, in_the_forms_words
from explorer.app.state.request import Finding


class StudyRecord(TypedDict):
    caption: str
    summary: str
    flags: dict[str, str]  # by the paragraph of the summary that gives them
    skipped: list[str]  # why each row that was left out was
    figure: NotRequired[dict[str, Any]]  # plotly's; Budgets by head has a panel of its own
    narrow: NotRequired[dict[str, Any]]  # the same, for a phone
    cost: NotRequired[dict[str, Any]]  # Eviction cost shows the text instead of a table
    columns: NotRequired[list[str]]
    rows: NotRequired[list[list[str]]]


def study_record(finding: Finding) -> StudyRecord:
    from explorer.plots.stacking import stacked  # and plotly, which must not delay the first paint

    result = finding.result
    servings = getattr(result, "serving", {}).values()
    record: StudyRecord = {
        "caption": finding.caption,
        "summary": finding.summary,
        "flags": {str(each): " ".join(each.flags) for each in servings if each.flags},
        "skipped": [*map(in_the_forms_words, getattr(result, "skipped_rows", {}).values())],
    }
    if finding.request.name == HEAD_BUDGETS:
        return record
    figure = result.figure()
    record["figure"] = json.loads(figure.to_json())
    record["narrow"] = json.loads(stacked(figure).to_json())
    if finding.request.name == "Eviction cost":
        frame = result.to_frame()
        columns = {name: frame[name].to_numpy() for name in ("kl", "loss", "dense_loss")}
        record["cost"] = {"text": list(frame["text"]), "label": result.labels, **columns}
        record["cost"]["missed"] = result.most_missed
        record["cost"]["turns"] = finding.reading.turns
    else:
        table = result.in_words()
        record["columns"], record["rows"] = list(table.columns), table.to_numpy().tolist()
    return record
