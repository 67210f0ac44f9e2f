import numpy as np
from plotly.graph_objects import Figure

from explorer.plots import style


def budgets_figure(capacities: np.ndarray, layer_numbers: list[int], tokens: int) -> Figure:
    """`capacities` is [layers, groups]. A cell's x is its layer's number, and its y its group."""
    groups = capacities.shape[1]
    title = f"Tokens that each key-value head keeps, at a mean of {tokens:,}"
    figure = style.panels([title], 1, min(720, 170 + 22 * groups))
    figure.add_heatmap(
        x=list(map(str, layer_numbers)),
        y=list(map(str, range(groups))),
        z=capacities.T.tolist(),
        hovertemplate="layer %{x}, head %{y}: %{z:,} tokens<extra></extra>",
        colorscale=style.SHADES,
        zmin=0,
        zmax=int(capacities.max()),
        xgap=2,
        ygap=2,
        colorbar=style.colour_bar(figure, 1, 1),
    )
    figure.update_layout(margin_t=40, showlegend=False)
    figure.update_xaxes(title_text="layer", type="category", showgrid=False)
    return figure.update_yaxes(
        title_text="key-value head", type="category", showgrid=False, autorange="reversed"
    )
