"""A step's report, once it has reached the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from explorer.core.cache.bundle import Bundle
from explorer.core.cache.cache import Cache
from explorer.core.runtime.details import padded_like
from explorer.core.runtime.forward import Entering
from explorer.core.runtime.step import Outcome
from explorer.record.detail import Detail
from explorer.record.info import EMPTY


class Stepped:
    """A lone token that has been tried. Accept it before any other is, or not at all."""

    parents, fused = None, False

    def __init__(self, outcome: Outcome, bundles: list[Bundle], index: int) -> None:
        self.after, self.bundles, self.index = outcome.after, bundles, np.array([index])
        self.logits, self.states = outcome.logits.clone(), outcome.states
        self.report = outcome.report.fetch()
        self.tokens: list[int] = self.report["token"].tolist()

    def logits_at(self, row: int) -> Tensor:
        return self.logits[row]

    def is_broken(self, row: int) -> bool:
        return bool(self.report["broken"][row])

    def entering(self, cache: Cache, rows: slice) -> Entering:
        held = {
            table: self.report[number, "held"][row, None].tolist()
            for number, bundle in enumerate(self.bundles)
            for table, row in bundle.first_rows.items()
        }
        return held, partial(cache.take_step, self.after, held)

    def failed_layer(self) -> int | None:
        """The first in which a score was NaN."""
        layers = [
            np.repeat([member.number for member in bundle.members], bundle.sizes)[flags > 0]
            for number, bundle in enumerate(self.bundles)
            if (flags := self.report.get((number, "failed"))) is not None
        ]
        return min((int(each.min()) for each in layers if each.size), default=None)

    def by_head(self, name: str, layers: int, keys: int = 0, blank: Any = 0) -> np.ndarray:
        """[layers, groups, …]. Arrays by key are cut to `keys`, or padded in front with `blank`."""
        first, heads = self.report[0, name], sum(len(bundle.heads) for bundle in self.bundles)
        shape = (*first.shape[1:-1], keys or first.shape[-1])
        whole = np.full((heads, *shape), blank, first.dtype)
        for number, bundle in enumerate(self.bundles):
            part = self.report[number, name][..., -keys:]
            part = part[bundle.rows] if len(part) < len(bundle.heads) else part
            whole[bundle.heads, ..., -part.shape[-1] :] = part
        return whole.reshape(layers, -1, *shape)

    def detail(self, layers: int, position_ids: Callable[..., np.ndarray]) -> Detail:
        """Call it before the token is stored."""
        keys = 1 + max(table.held for bundle in self.bundles for table in bundle.tables)
        if len(self.bundles) == len(self.report[0, "origins"]) == 1:  # the same in every head
            origins = self.report[0, "origins"][None, :, -keys:].copy()
        else:
            origins = self.by_head("origins", layers, keys, EMPTY)
        top_logit, top_share = (self.by_head(name, layers) for name in ("top_logit", "top_share"))
        scored = (0, "scores") in self.report
        return Detail(
            logits=self.by_head("logits", layers, keys, -np.inf).reshape(layers, -1, keys),
            normalizer=(top_logit - np.log(top_share, dtype=np.float64)).reshape(layers, -1),
            origins=origins,
            positions=padded_like(origins, position_ids(self.index[0], origins)),
            scores=self.by_head("scores", layers, keys) if scored else None,
            stays=self.by_head("stays", layers, keys) > 0 if scored else None,
        )
