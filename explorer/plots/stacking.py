"""A study's figure for a phone's width. Sizes are in pixels."""

import textwrap

from plotly.graph_objects import Figure

_PANEL, _AXIS, _LINE, _LEGEND_ROW = 190, 64, 18, 20
_TITLE_LETTERS, _NAME_LETTERS = 32, 16
_AT_THE_TOP_LEFT = {"x": 0, "xref": "container", "xanchor": "left", "y": 1, "yref": "container"}
_ONE_A_ROW = {"orientation": "h", "entrywidth": 1, "entrywidthmode": "fraction", "tracegroupgap": 0}


def stacked(figure: Figure) -> Figure:
    """A copy with the panels one above the other, readable at a width of 340."""
    narrow = Figure(figure)
    titles = list(narrow.select_annotations({"xref": "paper", "yref": "paper"}))
    lines = [textwrap.wrap(title.text, _TITLE_LETTERS) for title in titles]
    headings = [_LINE * len(each) + 8 for each in lines]
    panel = _PANEL
    if names := narrow.layout.yaxis.ticktext:  # such as policies' labels, which are long
        broken = [textwrap.wrap(name.replace("(", "( "), _NAME_LETTERS) for name in names]
        narrow.update_yaxes(
            ticktext=["<br>".join(x).replace("( ", "(") for x in broken],
            selector=lambda axis: bool(axis.ticktext),
        )
        panel = max(panel, _LINE * max(map(len, broken)) * len(names))
    top = height = sum(headings[1:]) + len(titles) * (panel + _AXIS) - _AXIS
    top += headings[0]
    # make_subplots numbers the axes in the order of the titles.
    for number, (title, text, heading) in enumerate(zip(titles, lines, headings, strict=True), 1):
        top -= heading
        title.update(text="<br>".join(text), x=0.5, y=top / height)
        narrow.layout[f"xaxis{number}"].update(domain=[0, 1], showticklabels=True)
        domain = [(top - panel) / height, top / height]
        narrow.layout[f"yaxis{number}"].update(domain=domain, showticklabels=True)
        top -= panel + _AXIS
    for line, mark in enumerate(narrow.select_annotations(lambda x: x.text and x.xref != "paper")):
        mark.yshift = -_LINE * line
    narrow.update_xaxes(tickangle=-90, selector=lambda axis: bool(axis.ticktext))
    narrow.update_xaxes(title_font_size=12).update_yaxes(title_font_size=12)
    above = _LEGEND_ROW * _legend_entries(narrow) + 16 + headings[0]
    return narrow.update_layout(
        height=above + height + _AXIS,
        margin={"l": 56, "r": 12, "t": above, "b": _AXIS},
        legend=_AT_THE_TOP_LEFT | _ONE_A_ROW,
    )


def _legend_entries(figure: Figure) -> int:
    if figure.layout.showlegend is False:
        return 0
    return sum(each.type != "heatmap" and each.showlegend is not False for each in figure.data)
