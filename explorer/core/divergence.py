"""How far one run's predictions lie from another's."""

import torch
from torch import Tensor

_IMPOSSIBLE = -1e4  # stands for the log probability of a token that a model rules out


class Predictions:
    """The next token's distribution after each of some steps."""

    def __init__(self, logits: Tensor) -> None:
        """`logits` are [steps, vocabulary]."""
        self._chances = logits.softmax(-1)
        self._entropy = self._cross_entropy(logits, 0)

    def divergence(self, logits: Tensor, start: int = 0) -> Tensor:
        """[steps]: KL(these ‖ those of `logits`) in nats, for the steps from `start`."""
        entropy = self._entropy[start : start + len(logits)]
        return (self._cross_entropy(logits, start) - entropy).clamp(min=0)

    def _cross_entropy(self, logits: Tensor, start: int) -> Tensor:
        # A few rows at a time, so that the working copies stay in the processor's cache.
        rows = 4 if logits.is_cpu else 1024
        chances = self._chances[start : start + len(logits)].split(rows)
        logs = (each.log_softmax(-1).clamp_(min=_IMPOSSIBLE) for each in logits.split(rows))
        return -torch.cat([log.mul_(p).sum(-1) for p, log in zip(chances, logs, strict=True)])
