import numpy as np
from plotly.graph_objects import Figure

from explorer.plots import style
from explorer.plots.head import HeadView, labels


def positions_figure(head: HeadView) -> Figure:
    origins, positions = head.keys("origins", "positions")
    figure = style.panels([], 1, 420)
    before = np.append(-1, origins[:-1])
    if (gap := origins - before > 1).any():
        figure.add_bar(
            x=(before + origins)[gap] / 2,
            width=(origins - before - 1)[gap],
            y=np.full(gap.sum(), positions.max()),
            name="evicted",
            marker={"color": style.EVICTED, "opacity": 0.35, "line_width": 0},
            hoverinfo="skip",
        )
    for name, colour, which in head.kinds(origins):
        figure.add_scatter(
            x=origins[which],
            y=positions[which],
            hovertext=labels(head.trace, origins[which]),
            hovertemplate="“%{hovertext}”<br>stream index %{x}, position id %{y}<extra></extra>",
            name=name,
            mode="markers",
            marker={"color": colour, "size": 5 if colour == style.WINDOW else 8},
        )
    figure.update_xaxes(title_text="stream index", tickformat=",")
    figure.update_yaxes(title_text="position id", tickformat=",")
    return style.heading(figure, f"Position ids: {head.caption}")
