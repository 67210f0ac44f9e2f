import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer.plots import style

_MOST_POINTS = 1500


def comparison_figure(
    tokens: pd.DataFrame, first_scored: int, evictions: list[int], trained_length: int | None
) -> Figure:
    last = int(tokens["token"].max())
    span = max(8, last // 25)
    titles = [
        f"Loss, mean of the last {span} tokens",
        f"Perplexity of the tokens from {first_scored:,} up to here",
        "Cache",
        "Time per token",
    ]
    figure = style.panels(
        titles, 4, 760, shared_xaxes=True, vertical_spacing=0.07, row_heights=[3, 3, 2, 2]
    )
    for label, colour in style.colours(list(tokens["policy"].unique())).items():
        own = tokens[tokens["policy"] == label]
        run = own.groupby("token")[["loss", "cache_bytes", "seconds"]].mean()  # over the texts
        sampled = len(run) < last - first_scored + 1
        curves = [
            run["loss"] if sampled else run["loss"].rolling(span, min_periods=span // 2).mean(),
            run["loss"].loc[first_scored:].expanding(min(span, len(run) // 4)).mean().map(np.exp),
            run["cache_bytes"] / 1e6,
            run["seconds"] * 1000,
        ]
        for row, curve in enumerate(curves, 1):
            if sampled and row == 2:
                continue  # over other tokens than the rest, so not to be compared by eye
            shown = curve.iloc[:: max(1, len(curve) // _MOST_POINTS)]
            figure.add_scatter(
                x=shown.index,
                y=shown,
                row=row,
                col=1,
                name=style.literal(f"{label}, {len(run)} sampled tokens" if sampled else label),
                legendgroup=label,
                showlegend=row == 1,
                mode="markers" if sampled else "lines",
                line={"color": colour, "width": 2},
                marker={"size": 4},
                hovertemplate="%{y:.3g}",
            )
    for row, (unit, kind) in enumerate([("nats", "-"), ("", "log"), ("MB", "-"), ("ms", "log")], 1):
        figure.update_yaxes(title_text=unit, type=kind, row=row, col=1)
    # Left alone, a log axis labels every digit between two powers of ten.
    figure.update_yaxes(nticks=3, minorloglabels="complete", selector={"type": "log"})
    figure.update_xaxes(title_text="stream index", row=4, col=1)
    for number, eviction in enumerate(evictions):
        style.mark(figure, eviction, "" if number else "first eviction")
    if trained_length and trained_length <= last:
        style.mark(figure, trained_length, "trained length")
    return figure.update_layout(hovermode="x unified")
