import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer.plots import style

_MOST_POINTS = 1500


def comparison_figure(
    tokens: pd.DataFrame, evictions: list[int], trained_length: int | None
) -> Figure:
    """Each curve of perplexity ends at the table's figure. Of a chat, only the replies count."""
    first_scored = int(tokens["token"][tokens["scored"]].min())
    last = int(tokens["token"].max())
    span = max(8, last // 25)
    counted = "reply tokens" if tokens["in_prompt"].any() else "tokens"
    titles = [
        f"Loss, mean of the last {span} {counted}",
        f"Perplexity of the {counted} from {first_scored:,} up to here",
        "Cache",
        "Time per token",
    ]
    figure = style.panels(
        titles, 4, 760, shared_xaxes=True, vertical_spacing=0.07, row_heights=[3, 3, 2, 2]
    )
    for label, colour in style.colours(list(tokens["policy"].unique())).items():
        own = tokens[tokens["policy"] == label]
        run = own.groupby("token")[["cache_bytes", "seconds"]].mean()  # over the texts
        loss = own[~own["in_prompt"]].groupby("token")["loss"].mean()
        sampled = len(run) < last - first_scored + 1
        curves = [
            loss if sampled else loss.rolling(span, min_periods=span // 2).mean(),
            _perplexity_so_far(own[own["scored"]], span),
            run["cache_bytes"] / 1e6,
            run["seconds"] * 1000,
        ]
        for row, curve in enumerate(curves, 1):
            if sampled and row == 2:
                continue  # over other tokens than the rest, so not to be compared by eye
            every = max(1, len(curve) // _MOST_POINTS)
            shown = curve.iloc[(len(curve) - 1) % every :: every]  # the last point among them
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
    figure.update_yaxes(nticks=3, tickformat=",~r", selector={"type": "log"})
    figure.update_xaxes(title_text="stream index", row=4, col=1)
    for number, eviction in enumerate(evictions):
        style.mark(figure, eviction, "" if number else "first eviction")
    if trained_length and trained_length <= last:
        style.mark(figure, trained_length, "trained length")
    return figure.update_layout(hovermode="x unified")


def _perplexity_so_far(scored: pd.DataFrame, span: int) -> pd.Series:
    """By stream index, over all texts. The first few points would swing too widely to be shown."""
    totals = scored["loss"].astype(float).groupby(scored["token"]).agg(["sum", "count"]).cumsum()
    perplexity = np.exp(totals["sum"] / totals["count"])
    return perplexity.iloc[min(span, len(perplexity) // 4) :]
