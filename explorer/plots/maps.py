"""What the two query-by-key views share."""

from typing import Any

import numpy as np
from plotly.graph_objects import Figure

from explorer.plots import style

MOST_QUERIES = 128
HOVER = "query %{y}<br>key %{x}<br>"


def add_evicted(figure: Figure, evicted: np.ndarray, **place: Any) -> None:
    """Grey cells where `evicted` [queries, keys] is true."""
    if evicted.any():
        figure.add_heatmap(
            z=np.where(evicted, np.float32(1), np.float32("nan")),
            name="evicted",
            legendgroup="evicted",
            showlegend=not any(each.name == "evicted" for each in figure.data),
            colorscale=[style.EVICTED] * 2,
            showscale=False,
            hoverongaps=False,
            hovertemplate=HOVER + "evicted<extra></extra>",
            **place,
        )
