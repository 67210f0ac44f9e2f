"""How far a run's predictions lie from the text, and from another run's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from explorer.core.model.guards import on_device

_IMPOSSIBLE = -1e4  # stands for the log probability of a token that a model rules out


def scored(logits: Tensor, targets: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return each target's loss under `logits` [steps, vocabulary], and if it was likeliest."""
    with on_device():
        own = logits.gather(1, torch.tensor(targets, dtype=torch.long).to(logits.device)[:, None])
        totals = torch.cat([part.logsumexp(-1, keepdim=True) for part in _in_parts(logits)])
        is_likeliest = own == logits.amax(-1, keepdim=True)
        return (totals - own)[:, 0].numpy(force=True), is_likeliest[:, 0].numpy(force=True)


class Predictions:
    """The next token's distribution after each of some steps."""

    def __init__(self, logits: Tensor) -> None:
        """`logits` are [steps, vocabulary]."""
        self._chances = logits.softmax(-1)
        self._entropy = self._cross_entropy(logits, 0)

    def divergence(self, logits: Tensor, start: int = 0) -> Tensor:
        """Return [steps]: KL(these ‖ those of `logits`) in nats, for the steps from `start`."""
        entropy = self._entropy[start : start + len(logits)]
        return (self._cross_entropy(logits, start) - entropy).clamp(min=0)

    def _cross_entropy(self, logits: Tensor, start: int) -> Tensor:
        chances = _in_parts(self._chances[start : start + len(logits)])
        logs = (part.log_softmax(-1).clamp_(min=_IMPOSSIBLE) for part in _in_parts(logits))
        return -torch.cat([log.mul_(p).sum(-1) for p, log in zip(chances, logs, strict=True)])


def _in_parts(by_step: Tensor) -> Sequence[Tensor]:
    """Return a few steps at a time, so that the working copies stay in the processor's cache."""
    return by_step.split(4 if by_step.is_cpu else 1024)
