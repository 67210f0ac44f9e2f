"""The dashboard, served by Voilà and measured in a real browser."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from explorer.bench import driver
from explorer.bench.measure import Row, milliseconds, seconds
from explorer.bundle import SAMPLES, sample_text
from explorer.core.stream import Stream
from explorer.loading.load import load
from explorer.policies import Sink

_MINUTES = 5
_PROBE = Path(__file__).with_name("probe.js")
_SERVE_EMPTY = (
    "import sys; from explorer.app.serve.server import serve; "
    "serve(sys.argv[1], '127.0.0.1', 0, None, False)"
)
_EMPTY = {
    "nbformat": 4,
    "nbformat_minor": 4,
    "metadata": {"kernelspec": {"name": "python3", "display_name": "", "language": "python"}},
    "cells": [],
}


def dashboard(model: str, device: str) -> Iterator[Row]:
    text = "\n".join(map(sample_text, SAMPLES)) * 4
    with tempfile.TemporaryDirectory() as folder:
        book, empty = Path(folder, "long.txt"), Path(folder, "empty.ipynb")
        book.write_text(text, encoding="utf-8")
        empty.write_text(json.dumps(_EMPTY), encoding="utf-8")
        command = [*driver.DASHBOARD, "--model", model, "--device", device, "--text", str(book)]
        with driver.serving(command) as (url, _), driver.chromium() as browser:
            with driver.serving([sys.executable, "-c", _SERVE_EMPTY, str(empty)]) as (blank, _):
                yield _first_paint(browser, url, blank)
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.add_init_script(path=_PROBE)
            page.goto(url)
            yield from _recomputation(page, model, device, text)
            yield from _playing(page)
            yield from _side_by_side(page)


def _first_paint(browser: Any, url: str, blank: str) -> Row:
    def paint(address: str, ready: str) -> float:
        with browser.new_context() as context:
            page = context.new_page()
            began = time.perf_counter()
            page.goto(address, wait_until="commit")
            page.wait_for_function(ready)
            taken = time.perf_counter() - began
            page.goto("about:blank")
            page.wait_for_timeout(4000)  # for its kernel to be gone before the next is timed
        return taken

    ours = "document.querySelector('.sx-waiting p')?.textContent.startsWith('Loading')"
    theirs = "document.querySelector('#rendered_cells')?.checkVisibility()"
    pairs = [(paint(url, ours), paint(blank, theirs)) for _ in range(7)]
    first, empty = (median(column) for column in zip(*pairs, strict=True))
    figures = f"{first / empty:.2f}× an empty notebook's: {milliseconds(first, empty)}"
    return Row("First paint", figures, "at most 1.5×", first / empty <= 1.5)


def _latency(page: Any, action: str, condition: str) -> float:
    """Seconds from doing `action` to the first painted frame in which `condition` holds."""
    return float(page.evaluate(f"bench.latency((s) => {action}, (s) => {condition})")) / 1000


def _at_rest(page: Any) -> None:
    driver.settled(page, "s.step.baselines.window && s.step.baselines.dense")
    page.wait_for_timeout(3000)  # the worker reads ahead


def _recomputation(page: Any, name: str, device: str, text: str) -> Iterator[Row]:
    _at_rest(page)
    model = load(name, device, compile=False)
    ids = model.vocabulary.ids(text)[: page.evaluate(f"{driver.STORE}.step.index") + 1]
    pairs, revisits = [], []

    def move(by: int, window: int) -> float:
        done = f"!s.status.stale && s.run.budget === {4 + window}"
        return _latency(page, f"bench.nudge('Window', {by})", done)

    for window in range(61, 66):
        ours = move(1, window)
        _at_rest(page)
        pairs.append((ours, seconds(partial(Stream(model, Sink(4, window)).feed, ids))))
        revisits += [move(-1, window - 1), move(1, window)]
    ours, reading = (median(column) for column in zip(*pairs, strict=True))
    figures = f"{ours / reading:.2f}× reading those tokens: {milliseconds(ours, reading)}"
    yield Row("A slider's recomputation", figures, "at most 1.5×", ours / reading <= 1.5)
    yield _prompt("Returning to a setting just visited", revisits)


def _playing(page: Any) -> Iterator[Row]:
    driver.set_slider(page, "Window", 512)
    page.get_by_label("Timeline").fill("600")
    driver.settled(page, "s.step.index === 600 && s.run.budget === 516")
    _at_rest(page)
    driver.press(page, "Play")
    tools, minutes = page.context.new_cdp_session(page), []
    for _ in range(_MINUTES):
        page.evaluate("bench.reset()")
        page.wait_for_timeout(60_000)
        minute = page.evaluate("bench.read()")
        tools.send("HeapProfiler.collectGarbage")
        heap = tools.send("Runtime.getHeapUsage")
        used = (heap["usedSize"] + heap.get("backingStorageSize", 0)) / 1e6
        minutes.append({**minute, "heap": used})
    work = f"Playing {_MINUTES} minutes, window 512"
    rates = [minute["frames"] / minute["seconds"] for minute in minutes]
    figures = f"{median(rates):.1f} painted frames/s; {min(rates):.1f} in the worst minute"
    yield Row(work, figures, "at least 15", min(rates) >= 15)
    size = sum(each["bytes"] for each in minutes) / sum(each["frames"] for each in minutes) / 1000
    yield Row(work, f"{size:.1f} kB a frame", "under 20 kB", size < 20)
    first, last = minutes[0], minutes[-1]
    figures = f"lag {milliseconds(last['lag'] / 1000, first['lag'] / 1000)}, last minute to first"
    yield Row(work, figures, "grows under 50 ms", last["lag"] - first["lag"] < 50)
    figures = f"browser heap {last['heap']:.1f} against {first['heap']:.1f} MB"
    yield Row(work, figures, "within 10%", last["heap"] <= 1.1 * first["heap"])

    pauses, heads, strips = [], [], []
    for turn in range(1, 10):
        page.wait_for_timeout(1300)
        heads.append(_latency(page, f"bench.pick('Layer', {turn % 2})", f"s.layer === {turn % 2}"))
        page.wait_for_timeout(1300)
        pauses.append(_latency(page, "bench.press('Pause')", "!s.status.playing"))
        driver.press(page, "Play")
    page.get_by_label("Timeline").fill("600")
    for turn in range(1, 6):
        driver.settled(page, "s.status.playing")
        page.wait_for_timeout(1300)
        drawn = f"(s.plan ?? s.rows.get(s.step.index))?.origins.length === {517 + turn}"
        strips.append(_latency(page, "bench.nudge('Window', 1)", drawn))
    yield _prompt("Pause, during play", pauses)
    yield _prompt("Picking another head, during play", heads)
    yield _prompt("A slider's effect on the cache strip, during play", strips)


def _side_by_side(page: Any) -> Iterator[Row]:
    work = "Two policies side by side"
    driver.press(page, "Pause")
    driver.set_slider(page, "Window", 512)
    driver.choose(page, "Compare with", "Window")
    page.get_by_label("Timeline").fill("600")
    driver.settled(page, "s.step.index === 600 && s.beside.run?.budget === 516")
    _at_rest(page)
    driver.press(page, "Play")
    page.evaluate("bench.reset()")
    page.wait_for_timeout(60_000)
    minute = page.evaluate("bench.read()")
    rate, size = minute["frames"] / minute["seconds"], minute["bytes"] / minute["frames"] / 1000
    figures = f"{rate:.1f} painted frames/s; {size:.1f} kB a frame"
    yield Row(f"{work}, playing a minute, window 512", figures, "at least 10", rate >= 10)
    pauses = []
    for _ in range(9):
        pauses.append(_latency(page, "bench.press('Pause')", "!s.status.playing"))
        driver.press(page, "Play")
        page.wait_for_timeout(1300)
    yield _prompt(f"{work}: pause, during play", pauses)


def _prompt(work: str, times: list[float]) -> Row:
    figures = f"{milliseconds(median(times))}; slowest {milliseconds(max(times))}"
    return Row(work, figures, "within 200 ms", median(times) <= 0.2)
