"""`plot`: a trace as a plain figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from plotly.graph_objects import Figure

from explorer import checks
from explorer.plots.attention import attention_figure
from explorer.plots.cache import cache_figure
from explorer.plots.head import HeadView
from explorer.plots.logits import logits_figure, usual_rows
from explorer.plots.maps import MOST_QUERIES
from explorer.plots.positions import positions_figure
from explorer.plots.sink_mass import sink_mass_figure
from explorer.record.trace import Trace

_OF_ONE_HEAD = {
    "attention": attention_figure,
    "sink_mass": sink_mass_figure,
    "cache": cache_figure,
    "positions": positions_figure,
}
_LOGITS_TOKENS = 16


@checks.known_keywords
def plot(
    trace: Trace,
    view: str,
    *,
    layer: int | Sequence[int] | None = None,
    head: int | None = None,
    step: int | None = None,
) -> Figure:
    """Draw "attention", "sink_mass", "cache", "positions" or "logits" as a plotly figure.

    layer: the model's number for it; by default two thirds of the way up. "logits" takes a list.
    head: by default 0. "logits" averages all heads, and takes none.
    step: the last query, by default the newest; for "logits" the 16th.
    """
    if not isinstance(trace, Trace) or not len(trace):
        raise ValueError(f"trace must be a Trace with at least one step, not {trace!r}")
    checks.one_of("view", view, [*_OF_ONE_HEAD, "logits"])
    info, steps = trace.info, len(trace)
    if step is not None:
        step = checks.whole("step", step, -steps, steps - 1) % steps
    if view == "logits":
        if head is not None:
            raise ValueError("the view 'logits' averages all heads, so it takes no head")
        return _logits(trace, layer, min(steps, _LOGITS_TOKENS) - 1 if step is None else step)
    row = info.showcase_layer if layer is None else info.row_of(checks.whole("layer", layer, 0))
    number = 0 if head is None else checks.whole("head", head, 0, info.heads - 1)
    return _OF_ONE_HEAD[view](HeadView(trace, row, number, steps - 1 if step is None else step))


def _logits(trace: Trace, layer: Any, last: int) -> Figure:
    if last >= MOST_QUERIES:
        raise ValueError(
            f"the view 'logits' shows the first tokens: step must be below {MOST_QUERIES}, "
            f"not {last}"
        )
    if layer is None:
        return logits_figure(trace, usual_rows(trace.info.layers), last)
    rows = [trace.info.row_of(each) for each in (layer if np.ndim(layer) else [layer])]
    if not rows:
        raise ValueError("layer must name at least one layer")
    return logits_figure(trace, rows, last)
