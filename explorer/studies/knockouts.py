"""Which layers, or which heads, need some tokens."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.core.checked_model import Model
from explorer.core.rereading import Rereader
from explorer.plots.knockouts import knockout_figure
from explorer.policies import Dense, Knockout, Policy
from explorer.policies.tokens import indices_text
from explorer.studies import base, texts, trials
from explorer.studies.given import Text

BY = ("layer", "head")
_MOST_TASKS = 8  # on an executor; each reads the untouched run for itself
Cell = tuple[int, ...]  # a layer's row, and by head also a head


@dataclass(repr=False, eq=False)
class KnockoutMap(base.Result):
    divergence: np.ndarray  # [layers] or [layers, heads], in nats
    _knockout: Knockout  # in no layer
    _layer_numbers: list[int]
    _method: str

    @property
    def summary(self) -> str:  # type: ignore[override]
        frame = self.to_frame().dropna()
        top, where = frame.nlargest(3, "divergence").to_dict("records"), BY[: self.divergence.ndim]
        named = [
            ", ".join(f"{name} {x[name]}" for name in where) + f" ({x['divergence']:.2g})"
            for x in top
        ]
        verb = "Hiding" if self._knockout.part == "key" else "Removing the value of"
        tokens = self._knockout.tokens
        what = f"{verb} token{'s' * (len(tokens) > 1)} {indices_text(tokens)}"
        so_far = " so far" * (len(frame) < self.divergence.size)
        return f"{what} matters most{so_far} in {'; '.join(named)}. {self._method}"

    def to_frame(self) -> pd.DataFrame:
        """One row per layer, or per head."""
        rows, *heads = np.indices(self.divergence.shape).reshape(self.divergence.ndim, -1)
        where = dict(zip(BY, (np.take(self._layer_numbers, rows), *heads), strict=False))
        return pd.DataFrame({**where, "divergence": self.divergence.ravel()})

    def figure(self) -> Figure:
        return knockout_figure(self.divergence, self._layer_numbers)

    def policy(self, layer: int, head: int | None = None) -> Knockout:
        """The knock-out behind one cell."""
        return replace(self._knockout, layers=layer, heads=head)


@checks.known_keywords
def knockout_map(
    model: Model,
    text: Text,
    tokens: Any = 0,
    policy: Policy = Dense(),
    by: str = "layer",
    part: str = "key",
    *,
    max_tokens: int | None = None,
    executor: Executor | None = None,
    progress: trials.Progress = None,
    on_result: Callable[[KnockoutMap], object] | None = None,
) -> KnockoutMap:
    """The divergence from the untouched run when each layer, or each head, loses `tokens`.

    on_result: called with the map so far, in which NaN stands for what is still to come.
    """
    checks.one_of("by", by, BY)
    checks.callback("on_result", on_result)
    untouched = Knockout(policy, tokens, layers=(), part=part)
    untouched = replace(untouched, policy=base.as_run(model, policy))
    ids, cut = texts.tokens_for_dense(model, text, max_tokens)
    if not untouched.tokens or untouched.tokens[-1] + 1 >= len(ids):
        raise ValueError(
            f"tokens must lie before the last of the text's {len(ids):,} tokens, or no query would "
            f"miss them, but they are {indices_text(untouched.tokens)}"
        )
    first, anatomy = untouched.tokens[0] + 1, model.anatomy
    method = base.paragraph(
        f"Each figure is the mean KL divergence, in nats, of the next token's distribution from "
        f"that of {untouched.policy.label} untouched, over steps {first:,} to {len(ids) - 1:,}.",
        "The prompt is the first half of the text." * policy.rules.needs_prompt,
        cut,
        base.stale_note(model, [untouched]),
    )
    shape = (len(anatomy.layers), anatomy.heads)[: 1 + BY.index(by)]
    numbers = [layer.number for layer in anatomy.layers]
    result = KnockoutMap(np.full(shape, np.nan), untouched, numbers, method)

    cells, each = list(np.ndindex(shape)), len(ids) - first
    meter = trials.TokenMeter(progress, len(cells) * each + len(ids) * (executor is None))
    measure = partial(_measured, model, result, ids)
    if executor is None:
        found = measure(cells, meter.add)
    else:
        tasks = [partial(_listed, measure, cells[at::_MOST_TASKS]) for at in range(_MOST_TASKS)]
        done = trials.as_they_finish(executor, tasks[: len(cells)])
        found = (pair for _, pairs in done for pair in pairs)
    for cell, divergence in found:
        result.divergence[cell] = divergence
        meter.add(0 if executor is None else each)
        if on_result:
            on_result(replace(result, divergence=result.divergence.copy()))
    return result


def _measured(
    model: Model, blank: KnockoutMap, ids: list[int], cells: list[Cell], note: Callable[[int], None]
) -> Iterator[tuple[Cell, float]]:
    numbers = [layer.number for layer in model.anatomy.layers]
    untouched = replace(blank.policy(0), layers=())
    reader = Rereader(model, untouched, ids, len(ids) // 2 if untouched.rules.needs_prompt else 0)
    reader.read(note)
    size = reader.pack_size()
    for start in range(0, len(cells), size):
        pack = cells[start : start + size]
        changed = [blank.policy(numbers[layer], *head) for layer, *head in pack]
        yield from zip(pack, reader.divergences(changed, pack[0][0], note), strict=True)


def _listed(measure: Callable[..., Iterator[Any]], cells: list[Cell]) -> list[Any]:
    return list(measure(cells, lambda _: None))
