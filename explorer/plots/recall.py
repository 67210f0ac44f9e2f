import pandas as pd
from plotly.graph_objects import Figure

from explorer.plots import style


def recall_figure(table: pd.DataFrame) -> Figure:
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
