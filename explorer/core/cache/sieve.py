"""Lets a scoring policy evict after every token, although a whole chunk is read at once."""

import numpy as np
import torch
from torch import Tensor

from explorer.core.decoders.base import softmax
from explorer.core.policies import ScoringPolicy
from explorer.record.parts import EMPTY


class Sieve:
    """Within a layer a token's scores do not depend on evictions; only its softmax does.

    So the matrix products are done for the chunk, and only the choice goes token by token.
    """

    def __init__(
        self,
        policy: ScoringPolicy,
        index: np.ndarray,
        origins: np.ndarray,
        scores: np.ndarray,
        first_recorded: int,
    ) -> None:
        """`origins` is [layers, groups, columns]; `scores` covers the cache's slots only."""
        self._policy, self._index, self._origins = policy, index, origins
        self._first = first_recorded
        self._slots = scores.shape[-1]
        self.scores = np.zeros(origins.shape)
        self.scores[..., : self._slots] = scores
        self.alive = origins != EMPTY
        self.alive[..., self._slots :] = False
        recorded = (*origins.shape[:2], len(index) - first_recorded, origins.shape[-1])
        self.visible = np.empty(recorded, bool)
        self.history = np.empty(recorded, np.float32)

    def sift(self, layer: int, logits: Tensor) -> Tensor:
        """Logits [groups, heads of a group, tokens, columns] → true where a key is evicted."""
        policy, origins, alive = self._policy, self._origins[layer], self.alive[layer]
        groups, columns = origins.shape
        values, scores = logits.cpu().numpy(), self.scores[layer]
        # A model's learned sink is one more column, which is never evicted.
        hidden = np.zeros((groups, 1, *values.shape[2:]), bool)
        for row, index in enumerate(self._index.tolist()):
            alive[:, self._slots + row] = True
            hidden[:, 0, row, :columns] = ~alive
            attention = softmax(np.where(hidden[:, :, row], -np.inf, values[:, :, row]))
            scores = policy.score(scores, attention[..., :columns])
            if row >= self._first:
                self.visible[layer, :, row - self._first] = alive
                self.history[layer, :, row - self._first] = scores
            if policy.budget is not None and index >= policy.budget:
                worth = np.where(alive & (origins <= index - policy.protected), scores, np.inf)
                lowest = worth == worth.min(-1, keepdims=True)
                alive[np.arange(groups), np.where(lowest, origins, index + 1).argmin(-1)] = False
        self.scores[layer] = scores
        return torch.from_numpy(hidden).to(logits.device)
