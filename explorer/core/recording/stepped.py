"""A step's report, once it has reached the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from explorer.core.attention.forward import Entering
from explorer.core.cache.bundle import Bundle
from explorer.core.cache.cache import Cache
from explorer.core.recording.details import padded_like, spread
from explorer.core.speed.step import StepOutput
from explorer.record.detail import Detail
from explorer.record.info import EMPTY, RunInfo


class Stepped:
    """A lone token that has been tried. Accept it before any other is, or not at all."""

    parents, fused = None, False

    def __init__(self, outcome: StepOutput, bundles: list[Bundle], index: int) -> None:
        self.after, self.bundles, self.index = outcome.after, bundles, np.array([index])
        self.logits, self.states = outcome.logits.clone(), outcome.states
        self._state = outcome.state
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
        return held, partial(cache.take_step, self.after, held, self._state)

    def failed_layer(self) -> int | None:
        """The first in which a score was NaN."""
        layers = [
            np.repeat(bundle.numbers, bundle.sizes)[: len(flags)][flags > 0]
            for number, bundle in enumerate(self.bundles)
            if (flags := self.report.get((number, "failed"))) is not None
        ]
        return min((int(each.min()) for each in layers if each.size), default=None)

    def by_head(self, name: str, info: RunInfo, keys: int = 0, blank: Any = 0) -> np.ndarray:
        """[layers, heads] or, cut to `keys` or padded in front with `blank`, […, keys]."""
        parts = [self.report[number, name] for number in range(len(self.bundles))]
        parts = [each.reshape(-1, each.shape[-1] if keys else 1) for each in parts]
        whole = self._gathered(parts, info.layers, info.heads, keys or 1, blank)
        return whole if keys else whole[..., 0]

    def by_group(self, name: str, info: RunInfo, keys: int, blank: Any = 0) -> np.ndarray:
        """[layers, groups, keys]"""
        parts = [
            self.report[number, name][np.repeat(bundle.rows, info.groups // bundle.groups)]
            for number, bundle in enumerate(self.bundles)
        ]
        return self._gathered(parts, info.layers, info.groups, keys, blank)

    def detail(self, info: RunInfo, position_ids: Callable[..., np.ndarray]) -> Detail:
        """Call it before the token is stored."""
        keys = 1 + max(table.held for bundle in self.bundles for table in bundle.tables)
        if len(self.bundles) == len(self.report[0, "origins"]) == 1:  # the same in every head
            origins = self.report[0, "origins"][None, :, -keys:].copy()
        else:
            origins = self.by_group("origins", info, keys, EMPTY)
        top_logit, top_share = (self.by_head(name, info) for name in ("top_logit", "top_share"))
        scored = (0, "scores") in self.report
        return Detail(
            logits=self.by_head("logits", info, keys, -np.inf),
            normalizer=top_logit - np.log(top_share, dtype=np.float64),
            origins=origins,
            positions=padded_like(origins, position_ids(self.index[0], origins)),
            scores=self.by_group("scores", info, keys) if scored else None,
            stays=self.by_group("stays", info, keys) > 0 if scored else None,
        )

    def _gathered(
        self, parts: list[np.ndarray], layers: int, width: int, keys: int, blank: Any
    ) -> np.ndarray:
        whole = np.full((layers * width, keys), blank, parts[0].dtype)
        for bundle, part in zip(self.bundles, parts, strict=True):
            places = spread(bundle.heads, width // bundle.groups)
            whole[places, -min(keys, part.shape[1]) :] = part[:, -keys:]
        return whole.reshape(layers, width, keys)
