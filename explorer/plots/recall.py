"""The figures of `recall`: heat maps by depth and length, or bars by distance."""

import math

import pandas as pd
from plotly.graph_objects import Figure

from explorer.plots import style

# Opaque, so that a failed cell differs from one that has not been run, on a light or a dark page.
# It grows lighter throughout, so it can be read without telling red from green.
_SCALE = [[0, "#A8325A"], [0.5, "#E69F00"], [1, "#7FDDB8"]]
_PANEL, _BETWEEN_ROWS, _ABOVE, _BELOW = 190, 100, 40, 56  # in pixels
_ROW_LETTERS = 84  # of the titles of the maps that stand side by side
_MOST_ACROSS = 3
_MOST_NUMBERED = 8  # lengths or depths, beyond which a cell is too small for its number


def depth_figure(table: pd.DataFrame) -> Figure:
    """One heat map for each policy, all on one scale. Cells that have not been run stay empty."""
    labels = list(table["policy"].unique())
    figure, across = _panel_for_each(labels)
    for number, label in enumerate(labels):
        cells = table[table["policy"] == label].set_index(["depth", "length"])
        success, distance, trials = (
            cells[name].unstack() for name in ("success", "distance", "trials")
        )
        hovers = [
            [f"{count} trials, {tokens:,} tokens back" for count, tokens in zip(*row, strict=True)]
            for row in zip(trials.to_numpy(), distance.to_numpy(), strict=True)
        ]
        numbers = success.map(lambda share: "" if math.isnan(share) else f"{share:.0%}")
        row, column = divmod(number, across)
        figure.add_heatmap(
            name=style.literal(label),
            x=[f"{length:,}" for length in success.columns],
            y=_percentages(list(success.index)),
            z=success.to_numpy().tolist(),
            text=numbers.to_numpy().tolist(),
            texttemplate="%{text}" if max(success.shape) <= _MOST_NUMBERED else "",
            customdata=hovers,
            hovertemplate=(
                "length %{x}, depth %{y}: %{text} recalled<br>%{customdata}<extra></extra>"
            ),
            hoverongaps=False,
            coloraxis="coloraxis",
            xgap=2,
            ygap=2,
            row=row + 1,
            col=column + 1,
        )
    figure.update_xaxes(title_text="length in tokens", type="category", showgrid=False)
    figure.update_yaxes(
        title_text="depth of the fact", type="category", showgrid=False, autorange="reversed"
    )
    bar = {"lenmode": "pixels", "len": _PANEL, "y": 1, "yanchor": "top", "ypad": 0, "x": 1}
    bar_look = {"thickness": 10, "outlinewidth": 0, "tickformat": ".0%", "dtick": 0.25}
    return figure.update_layout(
        coloraxis={"colorscale": _SCALE, "cmin": 0, "cmax": 1, "colorbar": bar | bar_look},
        margin={"t": _ABOVE, "b": _BELOW},
        showlegend=False,
    )


def _panel_for_each(labels: list[str]) -> tuple[Figure, int]:
    """Return empty panels in rows that are about equally full, and the number in a row."""
    fitting = max(1, _ROW_LETTERS // max(map(len, labels)))
    rows = math.ceil(len(labels) / min(fitting, _MOST_ACROSS))
    across = math.ceil(len(labels) / rows)
    height = rows * _PANEL + (rows - 1) * _BETWEEN_ROWS
    specs: list[list[dict[str, str] | None]] = [
        [{} if row * across + column < len(labels) else None for column in range(across)]
        for row in range(rows)
    ]
    figure = style.panels(
        list(map(style.literal, labels)),
        rows,
        _ABOVE + height + _BELOW,
        cols=across,
        specs=specs,
        vertical_spacing=_BETWEEN_ROWS / height,
        horizontal_spacing=0.14,
    )
    return figure, across


def _percentages(shares: list[float]) -> list[str]:
    """Return the shares with as few digits as tell them apart."""
    for digits in range(3, 18):
        texts = [f"{100 * share:.{digits}g}%" for share in shares]
        if len(set(texts)) == len(texts):
            break
    return texts


def distance_figure(table: pd.DataFrame) -> Figure:
    """Bars, since policies often score the same and their lines would hide each other."""
    titles = ["Memory: does it repeat the password?", "Fluency: loss just before the question"]
    figure = style.panels(titles, 1, 400, cols=2)
    for label, colour in style.colours(list(table["policy"].unique())).items():
        rows = table[table["policy"] == label]
        for col, column in enumerate(("success", "filler_loss"), 1):
            figure.add_bar(
                x=rows["distance"].astype(str),
                y=rows[column],
                name=style.literal(label),
                legendgroup=label,
                showlegend=col == 1,
                marker={"color": colour, "line": {"color": colour, "width": 2}},  # so that 0 shows
                row=1,
                col=col,
            )
    figure.update_xaxes(title_text="tokens between the fact and the question", type="category")
    figure.update_yaxes(tickformat=".0%", range=[-0.03, 1.03], row=1, col=1)
    figure.update_yaxes(title_text="nats", hoverformat=".2f", row=1, col=2)
    return figure.update_layout(
        barmode="group", bargap=0.25, bargroupgap=0.2, hovermode="x unified"
    )
