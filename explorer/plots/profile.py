import pandas as pd
from plotly.graph_objects import Figure

from explorer.plots import style

_TOKENS = {
    "first": ("first token", style.RED),
    "sinks": ("all sinks", style.SINK),
    "others": ("other tokens", style.WINDOW),
}


def profile_figure(layers: pd.DataFrame, line_breaks: pd.DataFrame, policy: str) -> Figure:
    titles = ["Sink mass and sink rate", "Perplexity when the first tokens are…"]
    figure = style.panels([*titles, "Key norm", "Value norm"], 2, 620, cols=2, vertical_spacing=0.2)

    def line(column: str, name: str, colour: str, row: int, col: int) -> None:
        figure.add_scatter(
            x=layers["layer"],
            y=layers[column],
            name=name,
            legendgroup=name,
            showlegend=col == 1,
            mode="lines+markers",
            marker={"color": colour, "size": 5},
            row=row,
            col=col,
        )
        figure.update_xaxes(title_text="layer", row=row, col=col)

    line("sink_mass", "sink mass", style.PINK, 1, 1)
    line("sink_rate", "sink rate", style.GREEN, 1, 1)
    for col, norm in enumerate(("key_norm", "value_norm"), 1):
        for tokens, (name, colour) in _TOKENS.items():
            line(f"{norm}_{tokens}", name, colour, 2, col)
    figure.add_bar(
        x=line_breaks["first_tokens"].str.replace(" by ", " by<br>"),
        y=line_breaks["perplexity"],
        texttemplate="%{y:.1f}",
        textposition="outside",
        cliponaxis=False,
        marker_color=[style.WINDOW, style.SINK, style.GREY],
        showlegend=False,
        name="perplexity",
        row=1,
        col=2,
    )
    figure.update_xaxes(title_text=style.literal(policy), tickangle=0, row=1, col=2)
    figure.update_yaxes(rangemode="tozero")
    return figure.update_yaxes(tickformat=".0%", row=1, col=1)
