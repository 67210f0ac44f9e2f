"""The files behind the page's download buttons."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace

from explorer.app.controls.upload import LIMITS
from explorer.app.frames.scored import scoring_events
from explorer.app.serve import export
from explorer.app.state.page_state import STUDIES_TAB
from explorer.app.state.playback import WINDOW_BYTES, Playback
from explorer.app.state.session import Session
from explorer.policies.files import policy_bytes
from explorer.record import archive
from explorer.record.csv_files import csv_bytes
from explorer.record.detail import Detail
from explorer.words import over_limit

_RUN_ATTENTION_BYTES = 100e6
_STEP_OVERHEAD = 4096  # bytes: the zip's entries for a step's arrays


def downloads(session: Session, kind: str) -> Iterator[tuple[str, bytes]]:
    """Yield each file's name and content. Side by side, each policy has a file of its own."""
    with session.lock:
        lanes = session.shown.lanes if session.shown else ()
        index, head = session.index, session.head
        finding = session.studies.findings.get(session.studies.chosen)
        is_on_studies = session.page_state.tab == STUDIES_TAB
        policy = session.setup.policy
        budgets = session.studies.budgets_on_show()
    if kind == "policy":
        yield "policy.json", policy_bytes(policy)
        return
    if kind == "fitted":
        if budgets:  # or else the study has been left since the button was pressed
            fitted, tokens = budgets
            yield f"policy-by-head-{tokens}.json", policy_bytes(fitted.result.policy(tokens))
        return
    if kind == "csv" and is_on_studies:
        if finding is None:
            raise ValueError("There is no table to download yet. Press Run study")
        name = finding.request.name.lower().replace(" ", "-")
        yield f"{name}.csv", csv_bytes(finding.result.to_frame())
        return
    if index < 0:
        raise ValueError("There is no run to download yet")
    for number, shown in enumerate(lanes, 1):
        words = re.findall(r"\w+", shown.facts.label)
        name = "-".join(["run", str(number), *words])[:80] if len(lanes) > 1 else "run"
        if kind == "html":
            yield f"{name}.html", export.page(shown, lanes, index, head)
        elif kind == "csv":
            yield f"{name}.csv", csv_bytes(shown.trace.to_frame()[: index + 1])
        else:
            yield f"{name}.sinktrace", _run_file(shown, index, scoring_events(lanes))


def _run_file(shown: Playback, index: int, scored_after: dict[str, int]) -> bytes:
    """With as much of the newest attention as Open file will take back."""
    baselines = {name: losses[: index + 1] for name, losses in shown.baselines().items()}
    if (sizes := shown.window_bytes()) is not None:
        baselines[WINDOW_BYTES] = sizes[: index + 1]

    def written(details: dict[int, Detail]) -> bytes:
        file = io.BytesIO()
        contents = shown.records.contents(index + 1, details)
        archive.write(replace(contents, baselines=baselines, scored_after=scored_after), file)
        return file.getvalue()

    limit = LIMITS["run"]
    if (bare := len(written({}))) > limit:
        raise ValueError(
            f"{over_limit('Even with no attention, the run', bare, limit)}. Download it from an "
            "earlier step, or use trace.save in Python"
        )
    details, room = {}, min(_RUN_ATTENTION_BYTES, limit - bare)
    for at, detail in shown.recent_details(index, index + 1).items():
        if (room := room - detail.nbytes - _STEP_OVERHEAD) < 0:
            break
        details[at] = detail
    return written(details)
