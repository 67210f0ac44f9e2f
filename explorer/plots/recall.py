from itertools import cycle

import pandas as pd
from plotly.graph_objects import Figure

from explorer.plots import style


def recall_figure(table: pd.DataFrame) -> Figure:
    titles = ["Memory: does it repeat the password?", "Fluency: loss just before the question"]
    figure = style.panels(titles, 1, 400, cols=2)
    colours = style.colours(list(table["policy"].unique()))
    # Policies often score the same, so each needs a dash that lets the others show through.
    for (label, colour), dash in zip(colours.items(), cycle(["solid", "dash", "dot", "8px,16px"])):
        rows = table[table["policy"] == label]
        for col, column in enumerate(("success", "filler_loss"), 1):
            figure.add_scatter(
                x=rows["distance"],
                y=rows[column],
                name=label,
                legendgroup=label,
                showlegend=col == 1,
                mode="lines+markers",
                line={"color": colour, "dash": dash, "width": 3},
                row=1,
                col=col,
            )
    figure.update_xaxes(title="tokens between the fact and the question")
    figure.update_yaxes(tickformat=".0%", range=[-0.05, 1.05], row=1, col=1)
    figure.update_yaxes(title="nats", rangemode="tozero", hoverformat=".2f", row=1, col=2)
    return figure.update_layout(hovermode="x unified")
