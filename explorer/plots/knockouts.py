import numpy as np
from plotly.graph_objects import Figure

from explorer.plots import style

_DECADES = 3


def knockout_figure(divergence: np.ndarray, layer_numbers: list[int]) -> Figure:
    """A cell's x is its layer's number, and its y its head. Those that are NaN stay empty."""
    by_head = divergence.ndim > 1
    grid = divergence.T if by_head else divergence[None]
    height = min(720, 150 + 22 * len(grid)) if by_head else 340
    figure = style.panels(["Divergence from the untouched run, in nats"], 1, height)
    layers = list(map(str, layer_numbers))
    figure.update_xaxes(title_text="layer", type="category", showgrid=False)
    figure.update_layout(margin_t=40, showlegend=False)
    if not by_head:
        hover = "layer %{x}: %{y:.3g}<extra></extra>"
        figure.add_bar(x=layers, y=grid[0].tolist(), marker_color=style.ACCENT, hovertemplate=hover)
        return figure.update_layout(hovermode="x").update_xaxes(range=[-0.5, len(layers) - 0.5])
    top = np.log10(np.nanmax(grid, initial=1e-6))
    bottom = top - _DECADES
    powers = np.floor(top) - np.arange(_DECADES)
    figure.add_heatmap(
        x=layers,
        y=list(map(str, range(len(grid)))),
        z=np.log10(grid.clip(min=10**bottom)).tolist(),
        text=[[f"{each:.3g}" for each in row] for row in grid],
        hovertemplate="layer %{x}, head %{y}: %{text}<extra></extra>",
        hoverongaps=False,
        colorscale=style.SHADES,
        zmin=bottom,
        zmax=top,
        xgap=2,
        ygap=2,
        colorbar=style.colour_bar(
            figure, 1, 1, tickvals=powers, ticktext=[f"{10**each:g}" for each in powers]
        ),
    )
    return figure.update_yaxes(
        title_text="head", type="category", showgrid=False, autorange="reversed"
    )
