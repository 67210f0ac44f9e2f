import numpy as np
from plotly.graph_objects import Figure

from explorer.plots import style
from explorer.plots.head import HeadView, policy_label

_RAMP = ["#FAF7F0", "#FBE3AD", "#F2B63C", "#D98700", "#9A5400"]
_MOST_POINTS = 1500


def sink_mass_figure(head: HeadView) -> Figure:
    records = head.trace.records
    mass = records.numbers["sink_mass"][: head.index + 1]  # [steps, layers, heads]
    span = -(-len(mass) // _MOST_POINTS)
    titles = [
        "Over time" if span == 1 else f"Over time, means of {span:,} steps",
        f"By layer and head, at step {head.index:,}",
    ]
    figure = style.panels(titles, 2, 620, vertical_spacing=0.2)
    starts = np.arange(0, len(mass), span)
    sizes = np.diff(starts, append=len(mass))
    for name, values, width, opacity in (
        (head.name, mass[:, head.row, head.number], 1, 0.5),
        ("mean of all heads", mass.mean((1, 2)), 2.5, 1),
    ):
        figure.add_scatter(
            x=starts + sizes - 1,
            y=np.add.reduceat(values, starts, dtype=np.float64) / sizes,
            name=name,
            mode="lines" if len(starts) > 1 else "markers",
            line={"color": style.SINK, "width": width},
            opacity=opacity,
            hovertemplate="step %{x}: %{y:.1%}",
        )
    if records.first_eviction and records.first_eviction <= head.index:
        style.mark(figure, records.first_eviction, "first eviction", row=1, col=1)
    figure.add_heatmap(
        x=[str(number) for number in records.info.layer_numbers],
        z=mass[-1].T,
        colorscale=_RAMP,
        zmin=0,
        zmax=1,
        xgap=1,
        ygap=1,
        colorbar=style.colour_bar(figure, 2, 1, tickformat=".0%"),
        hovertemplate="layer %{x}, head %{y}: %{z:.1%}<extra></extra>",
        row=2,
        col=1,
    )
    style.outline(figure, head.row, head.number, row=2, col=1)
    figure.update_xaxes(title_text="stream index", row=1, col=1)
    figure.update_yaxes(title_text="sink mass", tickformat=".0%", range=[0, 1.12], row=1, col=1)
    figure.update_xaxes(
        title_text="layer", type="category", showgrid=False, tickangle=0, row=2, col=1
    )
    every = -(-records.info.heads // 10)
    figure.update_yaxes(
        title_text="head", dtick=every, autorange="reversed", showgrid=False, row=2, col=1
    )
    return style.heading(figure, f"Sink mass: {policy_label(head.trace)}")
