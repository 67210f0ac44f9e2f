import numpy as np
from plotly.graph_objects import Figure

from explorer.plots import style
from explorer.plots.head import FIRST, HeadView, labels

_BARS = {"attention": "attention", "key_norms": "key norm", "value_norms": "value norm"}
_HOVER = (
    "“%{hovertext}”<br>slot %{customdata[0]}, stream index %{customdata[1]}, "
    "position id %{customdata[2]}<br>%{meta} %{y:.3g}<extra></extra>"
)


def cache_figure(head: HeadView) -> Figure:
    origins, positions, *heights = head.keys("origins", "positions", *_BARS)
    slots, tokens = np.arange(len(origins)), np.array(labels(head.trace, origins))
    facts = np.column_stack([slots, origins, positions])
    widths = np.where(slots < FIRST, max(1, len(slots) / 20), 1)
    x = widths.cumsum() - widths / 2
    figure = style.panels([], len(_BARS), 540, shared_xaxes=True, vertical_spacing=0.05)
    for row, (title, values) in enumerate(zip(_BARS.values(), heights, strict=True), 1):
        for name, colour, which in head.kinds(origins):
            figure.add_bar(
                x=x[which],
                y=values[which],
                width=widths[which] * (0.85 if len(slots) < 150 else 1),
                customdata=facts[which],
                hovertext=tokens[which],
                meta=title,
                hovertemplate=_HOVER,
                name=name,
                legendgroup=name,
                showlegend=row == 1,
                marker={"color": colour, "line_width": 0},
                row=row,
                col=1,
            )
        figure.update_yaxes(title_text=title, row=row, col=1)
    figure.update_yaxes(type="log", range=[-4, 0], dtick=1, tickformat="~g", row=1, col=1)

    named, counted = _spread(len(slots), 28), _spread(len(slots), 8)
    figure.update_xaxes(showgrid=False, range=[0, widths.sum()])
    words = {"tickvals": x[named], "ticktext": tokens[named], "tickangle": -90}
    figure.update_xaxes(side="top", showticklabels=True, **words, row=1, col=1)
    numbers = ["<br>".join(map(str, each)) for each in facts[counted]]
    figure.update_xaxes(tickvals=x[counted], ticktext=numbers, tickangle=0, row=len(_BARS), col=1)
    figure.update_xaxes(ticklabelstandoff=6)
    figure.add_annotation(
        text="slot<br>stream index<br>position id",
        showarrow=False,
        align="right",
        yshift=-6,
        **{"x": 0, "xref": "paper", "xanchor": "right", "y": 0, "yref": "paper", "yanchor": "top"},
    )
    style.heading(figure, f"Cache: {head.caption}")
    return figure.update_layout(barmode="overlay", margin={"l": 92, "t": 140, "b": 64})


def _spread(count: int, most: int) -> list[int]:
    """The first slots, and at most `most` of the others, evenly back from the last."""
    every = max(1, -(-(count - FIRST) // most))
    return [*range(min(FIRST, count)), *range(count - 1, FIRST + every // 2 - 1, -every)[::-1]]
