"""`sink-explorer bench`: speed and memory on this machine. docs/performance.md gives the method."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from explorer import checks, reader
from explorer.bench.measure import Row, machine


def report(
    groups: list[str], model: str, device: str, book: Path | None, novels: list[Path] | None = None
) -> None:
    """Print a Markdown table, a row at a time.

    novels: a text to fit budgets on, and another to judge them on.
    """
    import torch
    import transformers

    from explorer.bench import batches, budgets, endurance, questions, reading, steps, studies
    from explorer.loading.parts import pick_device

    text = reader.read_text(book) if book else None
    measures: dict[str, Callable[[], Iterator[Row]]] = {
        "reading": partial(reading.texts, model, device),
        "batches": partial(batches.batches, model, device),
        "knockouts": partial(studies.knockouts, model, device),
        "choose": partial(studies.choosing, model, device),
        "questions": partial(questions.twenty, model, device),
        "cuts": partial(questions.cuts, model, device, text),
        "budgets": partial(budgets.fitting, model, device),
        "formats": partial(reading.formats, model, device),
        "step": partial(steps.plain, model, device),
        "compiled": partial(steps.compiled, model, device),
        "lookahead": partial(steps.lookahead, model, device),
        "book": partial(endurance.book, device, text),
        "endless": partial(endurance.endless, device),
        "page": partial(_page, model, device),
    }
    if novels:
        measures["fitted"] = partial(budgets.fitted, model, device, *map(reader.read_text, novels))
    chosen = [checks.one_of("a group", name, measures) for name in groups or measures]
    print(machine(pick_device(device)), model, sep="; ", end="; ")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Work | Measured | Target | Met |\n|---|---|---|---|", flush=True)
    for name in chosen:
        # A process each, or memory left over from one group would hide growth in the next.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(_print_rows, measures[name]).result()


def _page(model: str, device: str) -> Iterator[Row]:
    from explorer.bench import page  # which alone needs the widgets and a browser

    return page.dashboard(model, device)


def _print_rows(measure: Callable[[], Iterator[Row]]) -> None:
    for row in measure():
        print(row, flush=True)
