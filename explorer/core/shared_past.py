"""Lets streams of one text fork where their policies part, although their caches differ in kind.

Until a policy first evicts, the model computes under it just what it would under any other with
the same format. So one engine reads those tokens, and the rest are handed its queries, keys and
values: they fill and score their own caches, and the model's weights are not touched.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from explorer.core.cache.memory import free_memory
from explorer.core.engine import Engine
from explorer.core.forward import Run
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.network import LayerAttention

_SHARE = 0.25  # of the free memory


def unchanged_tokens(engine: Engine, prompt: int, length: int) -> int:
    """How many tokens an empty engine is sure to read as if it kept everything."""
    rules = engine.rules
    is_foreseen = not (rules.has_users_sees or (rules.moves_keys and not rules.renumbers))
    if not is_foreseen or rules.knocks or rules.rereads:
        return 0
    if rules.needs_prompt:
        return 0 if rules.cuts_prompt and rules.evicts_by_position else prompt
    return min([length, *(x.limit + 1 for x in engine.cache.tables if x.limit is not None)])


class _Noting:
    """One layer's attention, whose operands are kept."""

    def __init__(self, layer: LayerAttention) -> None:
        self._layer = layer

    def attend(self, *operands: Any) -> tuple[Tensor, Any]:
        self.vectors, self.settings = [each.clone() for each in operands[:3]], operands[3:]
        return self._layer.attend(*operands)


class SharedPast:
    """Of one text, in one format. The engine that reads furthest should come first."""

    def __init__(self) -> None:
        self._anatomy: Anatomy | None = None
        self._known = 0  # tokens
        self._layers: list[tuple[list[Any], tuple[Any, ...]]] = []
        self._last: tuple[Tensor, Tensor]  # the logits and the state after the known tokens

    @contextmanager
    def lent_to(self, engine: Engine, tokens: int) -> Iterator[None]:
        """Within this, `engine` may read up to `unchanged_tokens`.

        Its logits are then right only if no other has read further.
        """
        anatomy = self._anatomy = self._anatomy or engine.anatomy
        # A hybrid's state needs the model, and frequencies may depend on the policy.
        if (
            anatomy == engine.anatomy
            and not anatomy.state_bytes
            and self._has_room(anatomy, tokens)
        ):
            engine.instead_of_model = partial(self._run, engine)
        try:
            yield
        finally:
            engine.instead_of_model = None

    def _has_room(self, anatomy: Anatomy, tokens: int) -> bool:
        width = sum((anatomy.heads + 2 * x.groups) * x.key_channels for x in anatomy.layers)
        free = min(map(free_memory, {layer.device for layer in anatomy.layers}))
        return (tokens - self._known) * width * anatomy.dtype.itemsize <= _SHARE * free

    def _run(
        self,
        engine: Engine,
        model: Run,
        ids: Tensor,
        layers: Sequence[LayerAttention],
        *options: Any,
    ) -> tuple[Tensor, Tensor, list[Any]]:
        start, end = len(engine), len(engine) + ids.shape[1]
        if end <= self._known:
            results = [
                layer.attend(*(each[:, start:end] for each in vectors), *settings)[1]
                for layer, (vectors, settings) in zip(layers, self._layers, strict=True)
            ]
            return *self._last, results
        if start != self._known:
            return model(ids, layers, *options)
        noting = [_Noting(layer) for layer in layers]
        logits, states, results = model(ids, noting, *options)
        for row, each in enumerate(noting if start else ()):
            pairs = zip(self._layers[row][0], each.vectors, strict=True)
            each.vectors, self._layers[row] = [torch.cat(pair, 1) for pair in pairs], ([], ())
        self._layers = [(each.vectors, each.settings) for each in noting]
        self._known, self._last = end, (logits[-1:].clone(), states[-1:].clone())
        return logits, states, results
