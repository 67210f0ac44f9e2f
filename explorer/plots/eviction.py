import pandas as pd
from plotly.graph_objects import Figure

from explorer.plots import style

_HEADS_SHOWN = 12


def eviction_figure(tokens: pd.DataFrame, heads: pd.DataFrame, first: int, policy: str) -> Figure:
    divergence = f"KL divergence of {style.literal(policy)} from dense"
    figure = style.panels(
        ["Dense attention on evicted tokens", "Heads that lose most", divergence],
        2,
        440,
        cols=2,
        specs=[[{}, {"rowspan": 2}], [{}, None]],
        column_widths=[3, 1],
        horizontal_spacing=0.12,
        vertical_spacing=0.2,
    )
    curves = (("lost_attention", style.WINDOW, ".1%"), ("kl", style.RED, ".3f"))
    for row, (column, colour, form) in enumerate(curves, 1):
        figure.add_scatter(
            x=tokens["token"],
            y=tokens[column],
            text=tokens["text"].map(style.literal),
            line={"color": colour, "width": 1},
            hovertemplate=f"%{{x}} “%{{text}}”: %{{y:{form}}}<extra></extra>",
            row=row,
            col=1,
        )
    worst = heads.head(_HEADS_SHOWN).iloc[::-1]
    figure.add_bar(
        x=worst["lost_attention"],
        y=[f"layer {row.layer}, head {row.head}" for row in worst.itertuples()],
        orientation="h",
        marker_color=style.WINDOW,
        hovertemplate="%{y}: %{x:.1%}<extra></extra>",
        row=1,
        col=2,
    )
    figure.update_yaxes(tickformat=".0%", row=1, col=1)
    figure.update_xaxes(tickformat=".0%", row=1, col=2)
    figure.update_yaxes(title_text="nats", row=2, col=1)
    figure.update_xaxes(title_text="stream index of the predicted token", matches="x", row=2, col=1)
    if first:
        style.mark(figure, first + 1, "first eviction", col=1)
    return figure.update_layout(showlegend=False, margin_t=40)
