import numpy as np
from plotly.graph_objects import Figure

from explorer.plots import style
from explorer.plots.head import FIRST, HeadView, numbered
from explorer.plots.maps import HOVER, MOST_QUERIES, add_evicted
from explorer.record.detail import of_group
from explorer.record.info import EMPTY

_RAMP = ["#F3F0FD", "#D3C9F6", "#9C86E6", "#5B3FC4", "#21104F"]
_POWERS = {-4: "≤ 0.0001", -3: "0.001", -2: "0.01", -1: "0.1", 0: "1"}


def attention_figure(head: HeadView) -> Figure:
    """The first tokens have a panel of their own, or a long stream would leave them no pixel."""
    (held,) = head.keys("origins")
    queries, keys, logs = _map(head)
    parts = [keys < FIRST, keys >= FIRST] if len(keys) > 8 * FIRST else [keys >= 0]
    figure = style.panels(
        [],
        2,
        600,
        cols=len(parts),
        column_widths=[1, 10][: len(parts)],
        row_heights=[60, 1],
        shared_xaxes=True,
        shared_yaxes=True,
        horizontal_spacing=0.01,
        vertical_spacing=0.008,
    )
    y = numbered(head.trace, queries)
    for col, part in enumerate(parts, 1):
        place = {"x": numbered(head.trace, keys[part]), "y": y, "row": 1, "col": col}
        figure.add_heatmap(
            z=logs[:, part] / np.float32(np.log(10)),
            customdata=np.exp(logs[:, part]),
            name="attention",
            coloraxis="coloraxis",
            hoverongaps=False,
            hovertemplate=HOVER + "attention %{customdata:.3g}<extra></extra>",
            **place,
        )
        add_evicted(figure, np.isnan(logs[:, part]) & (keys[part] < queries[:, None]), **place)
        _add_strip(figure, head, held, keys[part], col)
    figure.update_xaxes(type="category", showgrid=False, tickangle=-90, tickfont_size=11)
    figure.update_xaxes(title_text="key", nticks=24, row=2, col=len(parts))
    figure.update_yaxes(type="category", showgrid=False, autorange="reversed", nticks=20, row=1)
    figure.update_yaxes(title_text="query", row=1, col=1)
    figure.update_yaxes(visible=False, range=[0, 1], row=2)
    bar = style.colour_bar(figure, 1, len(parts), tickvals=[*_POWERS], ticktext=[*_POWERS.values()])
    style.heading(figure, f"Attention: {head.caption}")
    return figure.update_layout(
        coloraxis={"colorscale": _RAMP, "cmin": min(_POWERS), "cmax": 0, "colorbar": bar},
        barmode="overlay",
        bargap=0,
    )


def _map(head: HeadView) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The stream indices of queries and keys, and log attention [queries, keys], NaN if unseen.

    Apart from the first tokens, a key that none of the queries sees has no column.
    """
    records, rows = head.trace.records, {}
    for index in range(max(0, head.index - MOST_QUERIES + 1), head.index + 1):
        if detail := records.details.get(index):
            origins = of_group(detail.origins, head.row, records.info.group_of(head.number))
            real = origins != EMPTY
            rows[index] = origins[real], detail.log_attention(head.row, head.number)[real]
    first = np.arange(min(FIRST, head.index + 1))
    keys = np.unique(np.concatenate([first, *(origins for origins, _ in rows.values())]))
    logs = np.full((len(rows), len(keys)), np.nan, np.float32)
    for line, (origins, values) in zip(logs, rows.values(), strict=True):
        line[keys.searchsorted(origins)] = values
    return np.array([*rows]), keys, logs


def _add_strip(
    figure: Figure, head: HeadView, held: np.ndarray, keys: np.ndarray, col: int
) -> None:
    """Under the map: what each key is to the last query."""
    for name, colour, which in head.kinds(held):
        if len(own := np.intersect1d(held[which], keys)):
            figure.add_bar(
                x=numbered(head.trace, own),
                y=np.ones(len(own)),
                name=name,
                legendgroup=name,
                showlegend=not any(each.name == name for each in figure.data),
                marker={"color": colour, "line_width": 0},
                hoverinfo="x+name",
                row=2,
                col=col,
            )
    order = numbered(head.trace, keys)
    figure.update_xaxes(categoryarray=order, range=[-0.5, len(keys) - 0.5], col=col)
