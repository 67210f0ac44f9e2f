"""The key-value cache. A new token takes the slot of an evicted one; nothing else moves."""

import numpy as np
import torch
from torch import Tensor

from explorer.core.model.anatomy import Anatomy
from explorer.record.parts import EMPTY

_BLOCK = 64  # slots are allocated this many at a time, up to the budget


class Cache:
    """Each layer's keys and values live on that layer's device; the bookkeeping is on the host.

    `origins` [layers, groups, slots] has axes of length 1 while all heads hold the same tokens.
    """

    def __init__(self, anatomy: Anatomy, budget: int | None, start: int = 0) -> None:
        def empty(channels: int) -> list[Tensor]:
            shape = (anatomy.groups, 0, channels)
            return [
                torch.zeros(shape, dtype=anatomy.dtype, device=x.device) for x in anatomy.layers
            ]

        self.keys, self.values = empty(anatomy.key_channels), empty(anatomy.value_channels)
        self.origins = np.full((1, 1, 0), EMPTY)
        self.scores = np.zeros((1, 1, 0))  # like `origins`, for policies that score keys
        self.hidden: dict[int, np.ndarray] = {}  # by stream index, for contrastive search
        self.start = start  # the stream index that has position 0
        self._budget = budget
        self._groups = anatomy.groups

    @property
    def slots(self) -> int:
        return self.origins.shape[-1]

    @property
    def held(self) -> int:
        return int((self.origins != EMPTY).sum(-1).max())

    def origins_with(self, index: np.ndarray) -> np.ndarray:
        """The stream indices of the slots, followed by those of new tokens."""
        new = np.broadcast_to(index, (*self.origins.shape[:2], len(index)))
        return np.concatenate([self.origins, new], -1)

    @torch.inference_mode()
    def reserve(self, more: int) -> None:
        """Make room for `more` tokens. Running out of memory half way does no harm."""
        wanted = -(-(self.held + more) // _BLOCK) * _BLOCK
        wanted = min(wanted, self._budget or wanted)
        if wanted <= self.slots:
            return
        for tensors in (self.keys, self.values):
            for layer, tensor in enumerate(tensors):
                tensors[layer] = torch.nn.functional.pad(
                    tensor, (0, 0, 0, wanted - tensor.shape[1])
                )
        padding = ((0, 0), (0, 0), (0, wanted - self.slots))
        self.origins, self.scores = (
            np.pad(self.origins, padding, constant_values=EMPTY),
            np.pad(self.scores, padding),
        )

    @torch.inference_mode()
    def store(
        self,
        index: np.ndarray,
        keys: list[Tensor],
        values: list[Tensor],
        hidden: np.ndarray,
        keep: np.ndarray,
        scores: np.ndarray | None = None,
    ) -> None:
        """Add new tokens, and evict. `keep` and `scores` cover the slots, then the new tokens."""
        stays, enters = keep[..., : self.slots], keep[..., self.slots :]
        taken = ~stays & ((~stays).cumsum(-1) <= enters.sum(-1, keepdims=True))
        moves: dict[object, Tensor] = {}
        writes = []  # gathered first, so that running out of memory changes nothing
        for layer, device in enumerate(tensor.device for tensor in self.keys):
            own = layer % len(keep)
            if (own, device) not in moves:
                moves[own, device] = self._moves(taken[own], enters[own]).to(device)
            group, slot, token = moves[own, device]
            for held, new in ((self.keys, keys), (self.values, values)):
                writes.append((held[layer], (group, slot), new[layer][group, token]))
        for tensor, places, vectors in writes:
            tensor[places] = vectors

        origins = np.where(stays, self.origins, EMPTY)
        origins[taken] = np.broadcast_to(index, enters.shape)[enters]
        if scores is not None:
            self.scores = np.where(stays, scores[..., : self.slots], 0)
            self.scores[taken] = scores[..., self.slots :][enters]
        gone = np.append(np.broadcast_to(self.origins, stays.shape)[~stays], index)
        self.origins = origins
        self.hidden.update(zip(index.tolist(), map(np.copy, hidden), strict=True))
        self._forget(gone)

    @torch.inference_mode()
    def shrink(self, keep: np.ndarray) -> None:
        """Keep only the stream indices marked in [layers, groups, tokens], and free the rest."""
        layers, groups, _ = np.ogrid[: len(keep), : self._groups, :1]
        stays = keep[layers, groups, self.origins] & (self.origins != EMPTY)
        order = np.argsort(~stays, kind="stable")[..., : stays.sum(-1).max()]

        def gathered(tensors: list[Tensor]) -> list[Tensor]:
            picks = torch.from_numpy(order)[..., None]
            return [
                t.take_along_dim(p.to(t.device), 1) for t, p in zip(tensors, picks, strict=True)
            ]

        self.keys, self.values = gathered(self.keys), gathered(self.values)
        before = self.origins
        self.origins = np.take_along_axis(np.where(stays, before, EMPTY), order, -1)
        self.scores = np.zeros((1, 1, self.slots))
        self._forget(before)

    def _moves(self, taken: np.ndarray, enters: np.ndarray) -> Tensor:
        """[3, moves]: the group, the slot, and the new token that goes there."""
        group, slot = np.nonzero(np.broadcast_to(taken, (self._groups, taken.shape[1])))
        _, token = np.nonzero(np.broadcast_to(enters, (self._groups, enters.shape[1])))
        return torch.from_numpy(np.stack([group, slot, token]))

    def _forget(self, doubtful: np.ndarray) -> None:
        for index in np.unique(doubtful[~np.isin(doubtful, self.origins)]).tolist():
            self.hidden.pop(index, None)
