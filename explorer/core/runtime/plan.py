"""Works out who sees whom in a pass, and at what position, before any layer runs."""

from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from explorer.core.cache.cache import Cache
from explorer.core.cache.sieve import Sieve
from explorer.core.decoders.base import lineage
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.rotary import Rotary, Rotation
from explorer.core.policies import Policy, ScoringPolicy
from explorer.core.policies.base import STAND_IN_SINKS
from explorer.core.runtime.attention import Job
from explorer.record.parts import EMPTY


class Layout:
    """The tokens of a pass form a chain after the stream, or a tree if `parents` is given."""

    def __init__(
        self,
        anatomy: Anatomy,
        policy: Policy,
        kv: Cache,
        first_index: int,
        tokens: int,
        parents: list[int] | None,
        first_recorded: int,
    ) -> None:
        self.anatomy, self._policy, self._cache = anatomy, policy, kv
        self.first_recorded = first_recorded
        follows = np.tri(tokens, dtype=bool) if parents is None else lineage(parents)
        self.index = first_index + follows.sum(1) - 1  # [tokens]

        self.origins = kv.origins_with(self.index)  # [layers, groups, columns]
        origins = self.origins[:, :, None]
        # [layers, groups, tokens, columns]
        self.visible = (origins != EMPTY) & policy.sees(self.index[:, None], origins)
        self.visible[..., kv.slots :] &= follows

        self.sieve = None
        if isinstance(policy, ScoringPolicy) and parents is None:
            shape = (len(anatomy.layers), anatomy.groups, self.origins.shape[-1])
            self.origins = np.broadcast_to(self.origins, shape)
            self.sieve = Sieve(policy, self.index, self.origins, kv.scores, first_recorded)

    @property
    def model_positions(self) -> list[int]:
        """Position 0 makes the model hand over unrotated keys; a learned table needs real ones."""
        if self.anatomy.learned_positions:
            return (self._policy.arrival(self.index) - self._cache.start).tolist()
        return [0] * len(self.index)

    def position_ids(self, index: np.ndarray, origins: np.ndarray) -> np.ndarray:
        return self._policy.position_ids(index, origins) - self._cache.start

    @torch.inference_mode()
    def jobs(self) -> list[Job]:
        arrival = self._policy.arrival(self.index) - self._cache.start
        sinks = self._policy.sink_count
        own = self.position_ids(self.index, self.index) if sinks else arrival
        span = 0
        if (own != arrival).any():
            origins = self.origins[0, 0]
            span = 1 + int(np.flatnonzero((origins != EMPTY) & (origins < sinks))[-1])

        def _turns(rotary: Rotary, device: torch.device) -> tuple[Rotation, Rotation]:
            return rotary.turn(arrival, device), rotary.turn(own, device)

        # Layers mostly need the same tensors, so each is made once.
        turns, bias, is_sink = cache(_turns), cache(self._bias), cache(self._is_sink)
        slots, jobs = self._cache.slots, []
        for number, layer in enumerate(self.anatomy.layers):
            row = number % len(self.visible)
            keys, values = self._cache.keys[number], self._cache.values[number]
            job = Job(
                keys if keys.shape[1] == slots else keys[:, :slots],
                values if values.shape[1] == slots else values[:, :slots],
                *turns(layer.rotary, layer.device),
                is_sink(row, layer.device),
                bias(row, layer.native_window, layer.device),
                span,
                self.first_recorded,
                partial(self.sieve.sift, number) if self.sieve else None,
            )
            jobs.append(job)
        return jobs

    def _is_sink(self, layer: int, device: torch.device) -> Tensor:
        origins = self.origins[layer, :, None, None]
        sinks = (origins != EMPTY) & (origins < (self._policy.sink_count or STAND_IN_SINKS))
        return torch.from_numpy(sinks).to(device)

    def _bias(self, layer: int, native_window: int | None, device: torch.device) -> Tensor:
        index, origins = self.index[:, None], self.origins[layer, :, None, None]
        visible = self.visible[layer, :, None]
        if native_window:
            visible = visible & (self._policy.distances(index, origins) < native_window)
        bias = np.zeros((), np.float32)
        if self.anatomy.slopes:
            slopes = np.reshape(self.anatomy.slopes, (self.anatomy.groups, -1, 1, 1))
            behind = self.position_ids(index, origins) - self.position_ids(index, index)
            bias = slopes.astype(np.float32) * behind.astype(np.float32)
        return torch.from_numpy(np.where(visible, bias, np.float32("-inf"))).to(device)
