from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer.plots import style

_HOVER = (
    "%{customdata[0]} sinks, window %{customdata[1]}<br>perplexity %{customdata[2]:.2f}"
    "<br>%{customdata[3]:+.1%} (%{customdata[4]:+.1%} to %{customdata[5]:+.1%})<extra></extra>"
)
_RATIOS = [0.5, 1, 2, 3, 5, 10, 20, 50, 100, 1000]
_FACTS = ["sinks", "window", "perplexity", "excess", "excess_low", "excess_high"]


def sweep_figure(cells: pd.DataFrame, tolerance: float, winner: tuple[int, int] | None) -> Figure:
    """Every cell and point carries its sinks and window as the first two of its `customdata`."""
    ran = f", with {cells['positions'].iloc[0]} positions" if "positions" in cells else ""
    titles = [f"Perplexity above dense{ran}", "Quality against bytes, with 95% intervals"]
    figure = style.panels(titles, 1, 440, cols=2, horizontal_spacing=0.1)
    grid = cells.pivot(index="sinks", columns="window", values="excess")
    facts = cells.sort_values(["sinks", "window"])[_FACTS].to_numpy().reshape(*grid.shape, -1)
    figure.add_heatmap(
        x=grid.columns.astype(str),
        y=grid.index.astype(str),
        z=np.sqrt(np.log1p(grid.to_numpy().clip(0))).tolist(),  # so that small gaps show too
        text=grid.map("{:+.1%}".format).to_numpy().tolist(),
        texttemplate="%{text}",
        customdata=facts.tolist(),
        hovertemplate=_HOVER,
        colorscale=[[0, "#E8F4F0"], [0.35, "#FBE3C0"], [1, "#B23E00"]],
        zmin=0,
        zmax=1.3,
        xgap=3,
        ygap=3,
        showscale=False,
    )
    for best, name, colour in (
        (False, "other caches", style.GREY),
        (True, "best trade-offs", style.SINK),
    ):
        chosen = cells[cells["best_trade_off"] == best].sort_values("cache_bytes")
        figure.add_scatter(
            x=chosen["cache_bytes"] / 1e6,
            y=chosen["excess"] + 1,
            error_y={
                "array": chosen["excess_high"] - chosen["excess"],
                "arrayminus": chosen["excess"] - chosen["excess_low"],
                "thickness": 1,
            },
            customdata=chosen[_FACTS].to_numpy().tolist(),
            hovertemplate=_HOVER,
            name=name,
            mode="lines+markers" if best else "markers",
            marker={"color": colour, "size": 9 if best else 6},
            row=1,
            col=2,
        )
    figure.add_scatter(
        x=[cells["cache_bytes"].min() / 1e6, cells["cache_bytes"].max() / 1e6],
        y=[1 + tolerance] * 2,
        name=f"dense + {100 * tolerance:g}%",
        mode="lines",
        line={"dash": "dot", "color": style.GREEN},
        hoverinfo="skip",
        row=1,
        col=2,
    )
    if winner:
        _mark_winner(figure, cells, *winner)
    figure.update_xaxes(title_text="window", type="category", showgrid=False, row=1, col=1)
    figure.update_yaxes(title_text="sinks", type="category", showgrid=False, row=1, col=1)
    figure.update_xaxes(title_text="cache (MB)", row=1, col=2)
    axis = _ratio_axis(1 + max(cells["excess_high"].max(), tolerance))
    figure.update_yaxes(title_text="perplexity ÷ dense", **axis, row=1, col=2)
    return figure.update_layout(legend={"x": 1, "xanchor": "right"})


def _ratio_axis(highest: float) -> dict[str, Any]:
    """A short axis is linear, and plotly finds its ticks. A tall one is logarithmic."""
    if highest < 5:
        return {"type": "linear"}
    return {"type": "log", "tickvals": _RATIOS}


def _mark_winner(figure: Figure, cells: pd.DataFrame, sinks: int, window: int) -> None:
    x = sorted(set(cells["window"])).index(window)
    y = sorted(set(cells["sinks"])).index(sinks)
    style.outline(figure, x, y, row=1, col=1)
    cell = cells[(cells["sinks"] == sinks) & (cells["window"] == window)]
    figure.add_scatter(
        x=cell["cache_bytes"] / 1e6,
        y=cell["excess"] + 1,
        hoverinfo="skip",  # or the ring would take the clicks of the points near it
        name="smallest that is good enough",
        mode="markers",
        marker={"symbol": "circle-open", "size": 18, "color": style.ACCENT, "line_width": 3},
        row=1,
        col=2,
    )
