"""Lets streams of one text fork where their policies part, although their caches differ in kind.

Until a policy first evicts, the model computes under it just what it would under any other with
the same format. So one engine reads those tokens, and the rest are handed its queries, keys and
values: they fill and score their own caches, and the model's weights are not touched.
"""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from explorer.core.cache.memory import least_free
from explorer.core.cache.spec import Timing
from explorer.core.engine import Engine
from explorer.core.forward import Run
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.network import LayerAttention

_SHARE = 0.25  # of the free memory


def unchanged_tokens(engine: Engine, prompt: int, length: int) -> int:
    """Return how many tokens an empty engine is sure to read as if it kept everything."""
    spec = engine.spec
    has_own_ids = spec.numbering.moves_keys and not spec.numbering.is_bounded
    if spec.has_users_sees or has_own_ids or spec.knocks or spec.rereads:
        return 0
    if spec.timing is Timing.PROMPT:
        return prompt
    pinned = spec.pins.between(0, prompt)
    whole = min(table.retention.whole_tokens for table in engine.cache.tables)
    return min(length, max(whole, prompt if pinned == prompt else 0))


class _Noted:
    """One layer's operands: its queries, keys and values by token, and then its settings."""

    def __init__(self, layer: LayerAttention, earlier: "_Noted | None") -> None:
        self._layer: Any = layer
        self._vectors: list[Tensor] = earlier._vectors if earlier else []  # noqa: SLF001

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, *settings: Any
    ) -> tuple[Tensor, Any]:
        new = query, key, value
        if self._vectors:
            self._vectors = [torch.cat(pair, 1) for pair in zip(self._vectors, new, strict=True)]
        else:
            self._vectors = [each.clone() for each in new]
        self._settings = settings
        layer = self._layer
        self._layer = None  # it would keep the pass alive
        return layer.attend(*new, *settings)

    def repeat(self, layer: LayerAttention, tokens: slice) -> Any:
        """Return the result of another attention, given the operands of some tokens."""
        query, key, value = (each[:, tokens] for each in self._vectors)
        return layer.attend(query, key, value, *self._settings)[1]


class SharedPast:
    """That of one text, in one format. The engine that reads furthest should come first."""

    def __init__(self) -> None:
        self._anatomy: Anatomy | None = None
        self._known = 0  # tokens
        self._layers: list[_Noted] = []
        self._last: tuple[Tensor, Tensor]  # the logits and the state after the known tokens

    def network_for(self, engine: Engine, tokens: int) -> Run | None:
        """Return what can read up to `unchanged_tokens` for an engine, in place of the model.

        The engine's logits are then right only if no other has read further.
        """
        anatomy = self._anatomy = self._anatomy or engine.anatomy
        # A hybrid's state needs the model, and frequencies may depend on the policy.
        if anatomy != engine.anatomy or anatomy.state_bytes:
            return None
        width = sum((anatomy.heads + 2 * x.groups) * x.key_channels for x in anatomy.layers)
        needed = 2 * (tokens - self._known) * width * anatomy.dtype.itemsize
        return partial(self._run, engine) if needed <= _SHARE * least_free(engine.cache) else None

    def _run(
        self, engine: Engine, ids: Tensor, layers: Sequence[LayerAttention], *options: Any
    ) -> tuple[Tensor, Tensor, list[Any]]:
        model = engine.model.runner.network.run
        tokens = slice(len(engine), len(engine) + ids.shape[1])
        if tokens.stop <= self._known:
            pairs = zip(self._layers, layers, strict=True)
            return *self._last, [noted.repeat(layer, tokens) for noted, layer in pairs]
        if tokens.start != self._known:
            return model(ids, layers, *options)

        noted = [_Noted(*pair) for pair in zip_longest(layers, self._layers)]
        logits, states, results = model(ids, noted, *options)
        self._layers = noted
        self._known = tokens.stop
        self._last = logits[-1:].clone(), states[-1:].clone()
        return logits, states, results
