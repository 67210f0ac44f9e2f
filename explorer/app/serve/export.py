"""One HTML file that replays a run with no Python and no network, drawn by the page's own code."""

import base64
import json
import os
from collections.abc import Sequence
from string import Template
from typing import Any

import numpy as np

from explorer import checks
from explorer.app import assets
from explorer.app.frames import keys, overview, wire
from explorer.app.frames.scored import scored_tokens
from explorer.app.state.head_step import Head
from explorer.app.state.playback import Playback
from explorer.policies.base import STAND_IN_SINKS
from explorer.record.files import replacing
from explorer.record.trace import Trace

_MOST_BYTES = 14_500_000
_MOST_STEPS = 512


@checks.known_keywords
def export_html(
    trace: Trace, path: str | os.PathLike[str], *, layer: int | None = None, head: int = 0
) -> None:
    """Write the newest 512 steps as a page of at most 15 MB, which opens on `layer` and `head`.

    It holds the attention of as many heads as fit, and says what it leaves out.
    """
    if not isinstance(trace, Trace) or not len(trace):
        raise ValueError(f"trace must be a Trace with at least one step, not {trace!r}")
    info = trace.info
    row = info.showcase_layer if layer is None else info.row_of(layer)
    checks.whole("head", head, 0, info.heads - 1)
    shown = Playback(trace)
    with replacing(path) as file:
        file.write(page(shown, [shown], len(trace) - 1, Head(row, head)))


def page(shown: Playback, lanes: Sequence[Playback], last: int, chosen: Head) -> bytes:
    """Return the page of one of the `lanes`, whose perplexity covers the tokens that all share."""
    trace = shown.trace
    layer, head = chosen
    template = Template((assets.STATIC / "export.html").read_text(encoding="utf-8"))
    code = {
        "style": assets.stylesheet(),
        "script": assets.script("offline.js"),
        "plotly": assets.plotly_js().decode(),
    }
    room = _MOST_BYTES - len(template.substitute(code, blocks="").encode())

    count = min(_MOST_STEPS, last + 1)
    while True:
        steps = range(last + 1 - count, last + 1)
        text = _tokens_in(shown, steps, chosen)
        common = {
            "run": overview.run_record(shown) | {"model": trace.info.shared_name},
            "head": [layer, head],
            "steps": [
                overview.step_record(shown, index, scored_tokens(lanes, index)) for index in steps
            ],
            "tokens": keys.tokens_record(shown, text),
        }
        blocks = [_block("common", common), _head_block(shown, steps, text, layer, head)]
        if sum(map(len, blocks)) <= room or count == 1:
            break
        count //= 2

    room -= sum(map(len, blocks))
    for other in _heads_by_interest(trace, last, layer):
        if other != (layer, head):
            block = _head_block(shown, steps, text, *other)
            room -= len(block)
            if room < 0:
                break
            blocks.append(block)
    return template.substitute(code, blocks="".join(blocks)).encode()


def _tokens_in(shown: Playback, steps: range, head: Head) -> np.ndarray:
    """The steps' own tokens, the sinks, and the newest of those that the cache still holds."""
    detail = next(filter(None, map(shown.detail, steps)), None)
    row = next(filter(None, (shown.row(index, head) for index in steps)), None)
    held = np.concatenate([steps, *(each.origins.ravel() for each in (detail, row) if each)])
    sinks = np.arange(min(shown.facts.sinks or STAND_IN_SINKS, 16, steps[-1] + 1))
    return np.union1d(sinks, held[held >= max(0, steps[0] - overview.TEXT_TOKENS)])


def _heads_by_interest(trace: Trace, last: int, layer: int) -> list[tuple[int, int]]:
    """The chosen layer, then every layer's strongest sink head, then its weakest, and so on."""
    ranked = np.argsort(-trace[last].sink_mass)
    turns = [place // 2 if place % 2 == 0 else -1 - place // 2 for place in range(ranked.shape[1])]
    heads = [(at, int(ranked[at, turn])) for turn in turns for at in range(len(ranked))]
    return sorted(heads, key=lambda pair: pair[0] != layer)


def _head_block(shown: Playback, steps: range, text: np.ndarray, layer: int, head: int) -> str:
    rows = (keys.row_record(shown, index, Head(layer, head)) for index in steps)
    frame = {
        "restart": [layer, head],
        "rows": {"add": [row for row in rows if row], "drop": []},
        "norms": keys.norms_record(shown.records, text, layer, head),
        "series": overview.series_record(shown, steps, layer, head),
        "selection": keys.selection_record(shown.records, layer, head),
    }
    return _block(f"head-{layer}-{head}", frame)


def _block(name: str, value: Any) -> str:
    buffer = bytearray()
    content = wire.pack(value, buffer)
    data = {"content": content, "buffer": base64.b64encode(buffer).decode()}
    # With "<" escaped, no text of a user's can end the script element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{text}</script>\n'
