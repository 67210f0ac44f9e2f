"""What each head would lose if it alone ran a policy, and the rest of the model stayed dense.

An engine runs the policy on the queries, keys and values of a dense reading. The model's weights
are not touched, so no head feels another's evictions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explorer.core.cache.spec import Timing
from explorer.core.engine import Engine
from explorer.core.model.guards import on_device
from explorer.core.model.network import LayerAttention
from explorer.core.preparation import Runnable
from explorer.core.probes.gradients import Sensitivity
from explorer.policies import Policy


def head_harm(
    model: Runnable,
    policy: Policy,
    ids: list[int],
    prompt: int,
    layers: list[Sensitivity],
    note: Callable[[int], None],
) -> np.ndarray:
    """Return [layers, groups]: Σ (gradient · change of the output)² ÷ 2, over the queries.

    A layer with fewer groups than the widest repeats each.

    prompt: how many of `ids` are the prompt, if the policy cuts one.
    note: is told of the tokens as they are replayed.
    """
    engine = Engine(model, policy)
    engine.expect(len(ids))
    first_feed = prompt if engine.spec.timing is Timing.PROMPT else 0
    replay = _Replay(engine, layers)
    for part in filter(None, (ids[:first_feed], ids[first_feed:])):
        for tried in engine.read(part, network=replay):
            note(len(tried.tokens))

    with on_device():
        width = engine.anatomy.groups
        by_layer = [torch.cat(effects).numpy(force=True) for effects in replay.effects]
    totals = [np.square(effects, dtype=float).sum(0) / 2 for effects in by_layer]
    return np.stack([total.repeat(width // len(total)) for total in totals])


class _Replay:
    """Stands in for `Network.run`."""

    def __init__(self, engine: Engine, layers: list[Sensitivity]) -> None:
        self._engine = engine
        self._layers = layers
        self.effects: list[list[Tensor]] = [[] for _ in layers]  # by layer, chunk: [tokens, groups]

    def __call__(
        self, ids: Tensor, attentions: Sequence[LayerAttention], *_: Any
    ) -> tuple[Tensor, Tensor, list[Any]]:
        tokens = slice(len(self._engine), len(self._engine) + ids.shape[1])
        results = []
        for attention, layer, effects in zip(attentions, self._layers, self.effects, strict=True):
            dense = layer.attended
            query, key, value = (x[:, tokens] for x in (dense.query, dense.key, dense.value))
            output, result = attention.attend(query, key, value, *dense.settings)
            results.append(result)
            change = output.float() - dense.output[tokens]
            products = change.mul_(layer.gradient[tokens])
            effects.append(products.reshape(len(products), len(dense.key), -1).sum(-1))
        no_logits = output.new_zeros(1, 1, dtype=torch.float32)
        return no_logits, no_logits, results
