"""One look for all figures, readable on a light or a dark page and by colour-blind readers."""

import html
from itertools import cycle
from typing import Any

from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

# The Okabe–Ito colours. app/static/style.css gives sinks and window the same two.
SINK, WINDOW, GREY = "#E69F00", "#3D9BDB", "#8A8F98"
GREEN, RED, PINK = "#009E73", "#D55E00", "#CC79A7"
_OF_POLICY = {"Sink": SINK, "Window": WINDOW, "Dense": GREY, "Recompute": GREEN}
_LINES = "rgba(138, 143, 152, 0.22)"


def literal(text: str) -> str:
    """plotly reads tags and $…$ in its labels; this keeps a user's text as text."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("\n", "↵")


def colours(labels: list[str]) -> dict[str, str]:
    """A policy's usual colour, or a spare one for a second policy of its kind."""
    chosen: dict[str, str] = {}
    spare = cycle([PINK, RED, "#7B68EE", "#8C6D31", "#17BECF"])
    for label in labels:
        usual = _OF_POLICY.get(label.partition("(")[0])
        chosen[label] = usual if usual and usual not in chosen.values() else next(spare)
    return chosen


def panels(titles: list[str], rows: int, height: int, **options: Any) -> Figure:
    figure = make_subplots(rows, options.pop("cols", 1), subplot_titles=titles, **options)
    figure.update_layout(
        template="none",
        height=height,
        margin={"l": 64, "r": 24, "t": 72, "b": 48},
        font={"family": "Inter, system-ui, sans-serif", "size": 12, "color": "#767C88"},
        paper_bgcolor="rgba(0,0,0,0)",
        plot_bgcolor="rgba(0,0,0,0)",
        legend={"orientation": "h", "x": 0, "y": 1, "yref": "container", "yanchor": "top"},
    )
    figure.update_annotations(font_size=13)
    figure.update_xaxes(gridcolor=_LINES, zeroline=False, automargin=True)
    figure.update_yaxes(gridcolor=_LINES, zeroline=False, automargin=True)
    return figure


def mark(figure: Figure, x: float, label: str, **where: Any) -> None:
    """A dotted line across the panels, named in the first."""
    figure.add_vline(x, line={"dash": "dot", "width": 1, "color": GREY}, opacity=1, **where)
    figure.add_annotation(
        x=x, y=1, yref="y domain", text=label, showarrow=False, xanchor="left", yanchor="top"
    )
