"""All of the controls, by the row in which they stand."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from explorer.app.controls.control import Control, choice, named
from explorer.app.controls.policy import policy_controls, rival_controls
from explorer.app.controls.source import entry_rows, source_controls
from explorer.app.controls.study import study_rows
from explorer.app.state.page_state import ALL_HEADS, ORDERS, STUDIES_TAB, TABS, THUMBNAILS
from explorer.app.state.session import Session


def rows(session: Session) -> dict[str, list[Control]]:
    page_state = session.page_state

    def open_tab(tab: str) -> None:
        page_state.tab = tab
        if tab == STUDIES_TAB:
            session.play(False)

    found = {
        "tabs": [
            choice("switch", "tab", "Tab", named(TABS), page_state.tab, open_tab, look="tabs")
        ],
        "source": [*source_controls(session)],
        **entry_rows(session),
        "policy": [*policy_controls(session)],
        "rival": [*rival_controls(session)],
    }
    if page_state.tab == STUDIES_TAB:
        found |= study_rows(session)
    if page_state.tab == ALL_HEADS:
        found["gallery"] = [*_gallery_controls(session)]
    return found


def records(session: Session) -> dict[str, list[dict[str, Any]]]:
    return {name: [each.record() for each in row] for name, row in rows(session).items()}


def use(session: Session, id: str, value: Any) -> None:
    """A control that has gone since the page drew it does nothing."""
    found = (control for row in rows(session).values() for control in row if control.id == id)
    if (control := next(found, None)) and not control.disabled:
        control.act(value)


def _gallery_controls(session: Session) -> Iterator[Control]:
    page_state, info = session.page_state, session.shown and session.shown.info

    def sort(order: str) -> None:
        page_state.order, page_state.gallery_page = order, 0

    orders = named(ORDERS[:-1] if session.replaying else ORDERS)  # copying needs the model
    order = page_state.order if page_state.order in orders else ORDERS[0]
    yield choice("select", "order", "Sort by", orders, order, sort)
    if info and (heads := info.layers * info.heads) > THUMBNAILS:
        starts = enumerate(range(0, heads, THUMBNAILS))
        pages = {page: f"{at + 1:,} to {min(at + THUMBNAILS, heads):,}" for page, at in starts}
        turn = partial(setattr, page_state, "gallery_page")
        yield choice(
            "select", "page", "Heads", pages, min(page_state.gallery_page, len(pages) - 1), turn
        )
