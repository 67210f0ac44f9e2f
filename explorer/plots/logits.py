import math

import numpy as np
from plotly.graph_objects import Figure

from explorer.plots import style
from explorer.plots.head import kept_step, numbered, policy_label
from explorer.plots.maps import HOVER, add_evicted
from explorer.record.info import EMPTY
from explorer.record.trace import Trace

_RAMP = ["#2F4BB5", "#9DB8F5", "#F4F1EE", "#F0A283", "#B40426"]
_COLUMNS = 3


def usual_rows(layers: int) -> list[int]:
    """The first three layers, where sinks begin to form, and three spread over the rest."""
    if layers <= 6:
        return [*range(layers)]
    return [0, 1, *np.linspace(2, layers - 1, 4).round().astype(int).tolist()]


def logits_figure(trace: Trace, rows: list[int], last: int) -> Figure:
    """After Figure 2 of StreamingLLM (Xiao et al.), but for one text and the mean of all heads."""
    logits = _mean_logits(trace, rows, last)
    cols, lines = min(_COLUMNS, len(rows)), math.ceil(len(rows) / _COLUMNS)
    titles = [f"Layer {trace.info.layer_numbers[row]}" for row in rows]
    figure = style.panels(
        titles,
        lines,
        180 + 250 * lines,
        cols=cols,
        horizontal_spacing=0.1,
        vertical_spacing=0.2 / lines,
    )
    tokens = numbered(trace, np.arange(last + 1))
    for panel, cells in enumerate(logits):
        row, col = panel // cols + 1, panel % cols + 1
        place = {"x": tokens, "y": tokens, "row": row, "col": col}
        figure.add_heatmap(
            z=cells,
            name=titles[panel],
            colorscale=_RAMP,
            colorbar=style.colour_bar(figure, row, col, nticks=5),
            hoverongaps=False,
            hovertemplate=HOVER + "logit %{z:.2f}<extra></extra>",
            **place,
        )
        add_evicted(figure, np.tril(np.isnan(cells)), **place)
        lowest = panel + cols >= len(rows)
        figure.update_xaxes(
            showticklabels=lowest, title_text="key" if lowest else "", row=row, col=col
        )
    figure.update_xaxes(type="category", showgrid=False, tickangle=-90, tickfont_size=10)
    figure.update_yaxes(type="category", showgrid=False, autorange="reversed", showticklabels=False)
    figure.update_yaxes(title_text="query", showticklabels=True, tickfont_size=10, col=1)
    return style.heading(figure, f"Attention logits, mean of the heads: {policy_label(trace)}")


def _mean_logits(trace: Trace, rows: list[int], last: int) -> np.ndarray:
    """[rows, queries, keys]: the mean over the heads that hold the key, and NaN if none does."""
    means = np.full((len(rows), last + 1, last + 1), np.nan)
    for query in range(last + 1):
        step = kept_step(trace, query)
        layers = zip(means, step.origins[rows], step.attention_logits[rows], strict=True)
        for cells, origins, logits in layers:
            real = origins != EMPTY
            counts = np.bincount(origins[real], minlength=last + 1)
            sums = np.bincount(origins[real], logits[real], last + 1)
            np.divide(sums, counts, out=cells[query], where=counts > 0)
    return means
