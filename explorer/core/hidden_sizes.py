"""The size of each token's hidden state by layer, which is huge in a token that acts as a sink."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.core.forward import Checkpoint
from explorer.core.model.guards import TENSOR_LOCK
from explorer.core.own_twin import OwnTwin
from explorer.core.preparation import Runnable
from explorer.policies import Policy


class HiddenSizes:
    """Reads tokens on a twin of its own, since hooks would keep a run's step uncompiled."""

    def __init__(self, model: Model, policy: Policy, expected: int = 0) -> None:
        """`expected` is the length for which the run chose its rotary frequencies."""
        self._entering: dict[int, Tensor] = {}  # by layer number: the norms of a chunk's tokens
        with TENSOR_LOCK:
            twin = OwnTwin(model)
            self._engine = Engine(cast(Runnable, twin), policy)
            self._engine.expect(expected)
            keeps_first = self._engine.spec.repeats_prompt  # the repetitions come after the chunk
            for stack in twin.stacks:
                for number, block in enumerate(stack):
                    note = partial(_note, self._entering, keeps_first, number)
                    block.register_forward_pre_hook(note, with_kwargs=True)
        self._numbers = [layer.number for layer in model.anatomy.layers]
        # [tokens, layers]: the norm of what enters each attention layer's block
        self.norms = np.empty((0, len(self._numbers)), np.float32)

    def read(self, tokens: Sequence[int], checkpoint: Checkpoint = None) -> None:
        self._engine.checkpoint = checkpoint
        self._entering.clear()
        for tried in self._engine.read(tokens):
            unseen = torch.full([len(tried.tokens)], torch.nan)
            by_layer = (self._entering.get(number, unseen) for number in self._numbers)
            found = [norms[: len(unseen)].numpy(force=True) for norms in by_layer]
            self.norms = np.concatenate([self.norms, np.stack(found, 1)])
            self._entering.clear()

    def predicts(self, recorded: np.void) -> bool:
        """Return whether the last token read has the likeliest successors that a run recorded."""
        with TENSOR_LOCK:
            chances = self._engine.logits.float().softmax(-1).numpy(force=True)
        ours = chances[recorded["likeliest_ids"]]
        theirs = recorded["likeliest_probabilities"]
        rounding = max(1e-3, 32 * torch.finfo(self._engine.anatomy.dtype).eps)
        return np.allclose(ours, theirs, rtol=rounding, atol=0)


def _note(
    found: dict[int, Tensor],
    keeps_first: bool,
    number: int,
    _: nn.Module,
    args: Any,
    options: dict[str, Any],
) -> None:
    if keeps_first and number in found:
        return
    states = args[0] if args else options["hidden_states"]
    found[number] = states.float().norm(dim=-1).flatten()
