"""One look for all figures, readable on a light or a dark page and by colour-blind readers."""

import html
from itertools import cycle
from typing import Any

from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

# The Okabe–Ito colours. app/static/style.css gives sinks and window the same two.
SINK, WINDOW, GREY = "#E69F00", "#3D9BDB", "#8A8F98"
GREEN, RED, PINK = "#009E73", "#D55E00", "#CC79A7"
ACCENT, EVICTED = "#7458DC", "#A3A7B3"
# From nearly clear to opaque, so that the largest values stand out on a light and on a dark page.
SHADES = [[0, "rgba(140,110,255,0.08)"], [0.6, "rgba(140,110,255,0.6)"], [1, "rgba(214,40,200,1)"]]
_OF_POLICY = {"Sink": SINK, "Window": WINDOW, "Dense": GREY, "Recompute": GREEN}
_OF_POLICY["unrounded"] = GREY  # among formats, as Dense is among policies
_LINES, _CLEAR = "rgba(138, 143, 152, 0.22)", "rgba(0,0,0,0)"


def literal(text: str) -> str:
    """plotly reads tags and $…$ in its labels; this keeps a user's text as text."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("\n", "↵")


def colours(labels: list[str]) -> dict[str, str]:
    """A policy's usual colour, or a spare one for a second policy of its kind."""
    chosen: dict[str, str] = {}
    spare = cycle(
        [PINK, RED, "#7B68EE", "#8C6D31", "#17BECF", "#9BB40B", "#1F5FA8", "#B0307F", "#4FA08B"]
    )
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
        paper_bgcolor=_CLEAR,
        plot_bgcolor=_CLEAR,
        legend={"orientation": "h", "x": 0, "y": 1, "yref": "container", "yanchor": "top"},
    )
    figure.update_annotations(font_size=13)
    figure.update_xaxes(gridcolor=_LINES, zeroline=False, automargin=True, title_standoff=8)
    figure.update_yaxes(gridcolor=_LINES, zeroline=False, automargin=True, title_standoff=8)
    return figure


def heading(figure: Figure, text: str) -> Figure:
    """A title at the top left, with the legend under it."""
    height = figure.layout.height
    return figure.update_layout(
        title={"text": text, "font_size": 14, "x": 0.01, "y": 1 - 10 / height, "yanchor": "top"},
        legend={"y": 1 - 28 / height, "xref": "container", "traceorder": "normal"},
        margin_t=84 if figure.layout.annotations else 64,
    )


def colour_bar(figure: Figure, row: int, col: int, **options: Any) -> dict[str, Any]:
    """Just right of a panel, and as tall."""
    panel = figure.get_subplot(row, col)
    low, high = panel.yaxis.domain
    place = {"x": panel.xaxis.domain[1], "y": low, "yanchor": "bottom", "len": high - low}
    return {**place, "thickness": 10, "xpad": 6, "ypad": 0, "outlinewidth": 0, **options}


def outline(figure: Figure, x: int, y: int, **where: Any) -> None:
    """A frame around the heatmap's cell in column `x` and row `y`."""
    corners = {"x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
    line = {"color": ACCENT, "width": 3}
    figure.add_shape(type="rect", line=line, fillcolor=_CLEAR, opacity=1, **corners, **where)


def mark(figure: Figure, x: float, label: str, **where: Any) -> None:
    """A dotted line across the panels, named in the first."""
    figure.add_vline(x, line={"dash": "dot", "width": 1, "color": GREY}, opacity=1, **where)
    figure.add_annotation(
        x=x, y=1, yref="y domain", text=label, showarrow=False, xanchor="left", yanchor="top"
    )
