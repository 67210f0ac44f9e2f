"""The figure of `choose`. Every point has its policy's label as the first of its `customdata`."""

from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer.plots import style

_TITLES = {
    "divergence": "Divergence from dense (nats)",
    "excess": "Perplexity above dense",
    "recall": "Planted facts recalled",
    "answers": "Answers' score",
}
_TICKS = np.array([-0.3, -0.1, -0.03, 0, 0.03, 0.1, 0.3, 1, 3, 10, 100])
_STANDINGS = {
    "best": ("best", style.ACCENT),
    "tie": ("a tie with it", style.GREEN),
    "": ("others", style.GREY),
    "unfinished": ("so far", style.GREY),
    "stopped": ("stopped", style.GREY),
    "dropped": ("dropped early", style.EVICTED),
}
_SYMBOLS = ["circle", "diamond", "triangle-up", "square", "triangle-down", "star", "cross", "x"]
_SYMBOLS += [f"{each}-open" for each in _SYMBOLS]
_NATS = 1e-5, 20  # the ends of the divergence's axis, at most
_ROW_PIXELS = 22


def choice_figure(table: pd.DataFrame, facts: pd.DataFrame, several: bool) -> Figure:
    """With `several` budgets, quality against bytes; else a row for each policy."""
    measures = [name for name in _TITLES if name in table]
    titles = [_TITLES[name] for name in measures]
    height = 480 if several else 150 + _ROW_PIXELS * max(len(table), 6)
    options = {"cols": len(measures), "shared_yaxes": not several}
    figure = style.panels(
        titles, 1, height, horizontal_spacing=0.07 if several else 0.03, **options
    )
    for col, measure in enumerate(measures, 1):
        if several:
            _against_bytes(figure, table, measure, col)
        elif measure == "recall":
            _by_depth(figure, table, facts, col)
        else:
            _by_policy(figure, table, measure, col)
    if several:
        legend = {"orientation": "v", "x": 1.02, "y": 1, "yref": "paper", "tracegroupgap": 0}
        return figure.update_layout(margin_t=40, legend=legend)
    rows = {"tickvals": table.index, "ticktext": [*map(style.literal, table["policy"])]}
    return figure.update_yaxes(range=[len(table) - 0.5, -0.5], showgrid=False, ticks="", **rows)


def _by_policy(figure: Figure, table: pd.DataFrame, measure: str, col: int) -> None:
    for standing, (name, colour) in _STANDINGS.items():
        rows = table[table["standing"] == standing]
        values, errors, about = _points(table, rows, measure)
        marker = {"color": colour, "size": 10 if standing in ("best", "tie") else 8}
        marker["symbol"] = "circle-open" if standing == "dropped" else "circle"
        legend = {"name": name, "legendgroup": name, "showlegend": col == 1}
        figure.add_scatter(
            x=values,
            y=rows.index,
            error_x=errors,
            mode="markers",
            marker=marker,
            **legend,
            **about,
            row=1,
            col=col,
        )
    figure.update_xaxes(**_axis(table, measure), row=1, col=col)


def _by_depth(figure: Figure, table: pd.DataFrame, facts: pd.DataFrame, col: int) -> None:
    grid = facts.pivot_table("recalled", "policy", "depth").reindex(table["policy"])
    distances = facts.groupby("depth")["distance"].median()
    figure.add_heatmap(
        x=[f"{depth:.0%}<br>{distance:,.0f}" for depth, distance in distances.items()],
        y=table.index,
        z=grid.to_numpy().tolist(),
        customdata=[[[label]] * grid.shape[1] for label in grid.index],
        text=grid.map(lambda share: f"{share:.0%}", na_action="ignore")
        .fillna("")
        .to_numpy()
        .tolist(),
        texttemplate="%{text}",
        hoverongaps=False,
        hovertemplate="%{z:.0%} recalled<extra></extra>",
        colorscale=[[0, "#F1F2F5"], [1, "#5CC8A4"]],
        zmin=0,
        zmax=1,
        xgap=2,
        ygap=2,
        showscale=False,
        row=1,
        col=col,
    )
    title = "depth, and tokens back"
    figure.update_xaxes(title_text=title, type="category", showgrid=False, row=1, col=col)


def _against_bytes(figure: Figure, table: pd.DataFrame, measure: str, col: int) -> None:
    """Of kinds and formats, the more numerous are told apart by colour, the others by symbol."""
    table = table.assign(format=table["format"].replace("", "unrounded"))
    by_colour, by_symbol = sorted(["kind", "format"], key=lambda name: -table[name].nunique())
    colours = style.colours(list(table[by_colour].unique()))
    symbols = dict(zip(table[by_symbol].unique(), cycle(_SYMBOLS), strict=False))
    for (coloured, marked), unsorted in table.groupby([by_colour, by_symbol], sort=False):
        rows = unsorted.sort_values("cache_bytes")
        values, errors, about = _points(table, rows, measure)
        line = {"color": colours[str(coloured)], "width": 1.5}
        sizes = np.where(rows["standing"] == "best", 14, 8)
        figure.add_scatter(
            x=rows["cache_bytes"] / 1e6,
            y=values,
            error_y=errors,
            mode="lines+markers",
            line=line,
            marker={"symbol": symbols[marked], "size": sizes, "opacity": 1, "line": line},
            legendgroup=str(coloured),
            showlegend=False,
            **about,
            row=1,
            col=col,
        )
    if col == 1:
        _add_key(figure, colours, symbols)
    megabytes = _log_axis(table["cache_bytes"] / 1e6)
    figure.update_xaxes(title_text="cache (MB)", **megabytes, row=1, col=col)
    figure.update_yaxes(**_axis(table, measure), row=1, col=col)


def _add_key(figure: Figure, colours: dict[str, str], symbols: dict[str, str]) -> None:
    """The legend's entries are traces with no points."""
    add_entry = partial(figure.add_scatter, x=[None], y=[None], row=1, col=1)
    for name, colour in colours.items():
        line = {"color": colour, "width": 4}
        add_entry(name=style.literal(name), legendgroup=name, mode="lines", line=line)
    for name, symbol in symbols.items():
        marker = {"symbol": symbol, "color": style.GREY, "size": 9}
        add_entry(name=style.literal(name), mode="markers", marker=marker)


def _log_axis(values: Any) -> dict[str, Any]:
    """With ticks that are neither missing nor overprinted, however far the values spread."""
    decades = float(np.ptp(np.log10(values)))
    axis = {"type": "log", "exponentformat": "none", "tickformat": ",~r"}
    if decades < 0.5:
        return axis | {"nticks": 5}
    return axis | {"dtick": "D2" if decades < 1.5 else 1 + int(decades > 4)}  # "D2" is 1, 2 and 5


def _points(
    table: pd.DataFrame, rows: pd.DataFrame, measure: str
) -> tuple[np.ndarray, dict[str, Any], dict[str, Any]]:
    """Where the points lie, their error bars, and what they say of themselves."""
    shown = rows[measure]
    if measure == "divergence":
        low, value, high = (
            rows[f"{measure}{x}"].clip(*_NATS).to_numpy() for x in ("_low", "", "_high")
        )
    elif measure == "excess":
        low, value, high = (_spread(rows[f"excess{end}"]) for end in ("_low", "", "_high"))
    else:  # the interval is of the gap to Dense, which is the first row
        gaps = (rows[f"{measure}_gap{end}"] for end in ("_low", "", "_high"))
        low, value, high = ((table[measure][0] + gap).clip(0, 1).to_numpy() for gap in gaps)
        shown = pd.Series(value, rows.index)
    has_bar = (rows["standing"] != "dropped").to_numpy()  # theirs would fill the panel
    errors = {"array": (high - value) * has_bar, "arrayminus": (value - low) * has_bar}
    about = {
        "customdata": [[*pair] for pair in zip(rows["policy"], shown, strict=True)],
        "text": [*map(style.literal, rows["policy"])],
        "hovertemplate": "%{text}<br>%{customdata[1]:"
        + (".2r" if measure == "divergence" else ".1%")
        + "}<extra></extra>",
    }
    if measure == "divergence":  # Dense has no place on a logarithmic axis
        value = np.where(rows.index > 0, value, np.nan)
    return value, errors | {"thickness": 1, "width": 0}, about


def _axis(table: pd.DataFrame, measure: str) -> dict[str, Any]:
    if measure == "divergence":
        ends = table[table["standing"] != "dropped"][["divergence_low", "divergence_high"]][1:]
        shown = np.clip([*table["divergence"][1:], *ends.to_numpy().ravel()] or 1, *_NATS)
        return _log_axis(shown)
    if measure != "excess":
        return {"tickformat": ".0%", "range": [-0.05, 1.05]}
    return {"tickvals": _spread(_TICKS), "ticktext": [f"{x:+,.0%}" if x else "0" for x in _TICKS]}


def _spread(excess: Any) -> np.ndarray:
    """Even near 0 and logarithmic far from it, so that both +1% and a collapse can be read."""
    return np.arcsinh(np.clip(np.asarray(excess), -0.5, 1000) / 0.03)
