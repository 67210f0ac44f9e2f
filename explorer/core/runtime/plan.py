"""The plan of a pass: who sees whom and at what position, worked out before any layer runs."""

from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from explorer.core.cache.cache import Cache
from explorer.core.cache.columns import Arrivals, Columns
from explorer.core.cache.stepwise import StepwiseEviction
from explorer.core.cache.table import Table
from explorer.core.cache.view import not_a_number
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.rotary import Rotary, Rotation
from explorer.core.policies import Policy
from explorer.core.policies.base import STAND_IN_SINKS
from explorer.core.runtime.attention import LayerInputs, LayerResult, SegmentInputs
from explorer.record.info import EMPTY


class Plan:
    @torch.inference_mode()
    def __init__(
        self, anatomy: Anatomy, policy: Policy, kv: Cache, arrivals: Arrivals, recorded: slice
    ) -> None:
        """`recorded` are the tokens whose attention is wanted, with a start and a stop."""
        self._anatomy, self._rule, self._scorer = anatomy, policy.unwrapped, policy.scoring_policy
        self.cache, self.arrivals, self.recorded = kv, arrivals, recorded
        self._evictions: list[StepwiseEviction] = []
        # A tree is only tried out under a policy that scores every step, and never accepted.
        if self._scorer and not policy.cuts_prompt and arrivals.is_chain:
            layers = zip(policy.allowances(len(kv.layers), None), kv.layers, strict=True)
            self._evictions = [
                StepwiseEviction(self._scorer, allowance, number, layer, arrivals, recorded)
                for number, (allowance, layer) in enumerate(layers)
            ]
        scored = (each for eviction in self._evictions for each in eviction.columns)
        self.columns: dict[Table, Columns] = {each.table: each for each in scored}
        if not self.columns:
            self.columns = {table: Columns(table, arrivals) for table in kv.tables}

    @property
    def model_positions(self) -> list[int]:
        """Position 0 makes the model hand over unrotated keys; a learned table needs real ones."""
        index = self.arrivals.index
        if self._anatomy.learned_positions:
            return (self._rule.arrival(index) - self.cache.start).tolist()
        return [0] * len(index)

    def position_ids(self, index: np.ndarray, origins: np.ndarray) -> np.ndarray:
        return self._rule.position_ids(index, origins) - self.cache.start

    @torch.inference_mode()
    def layer_inputs(self) -> list[LayerInputs]:
        index, sinks = self.arrivals.index, self._rule.sink_count
        arrival = self._rule.arrival(index) - self.cache.start
        own = self.position_ids(index, index) if sinks else arrival
        positions = np.stack([arrival, own] if (own != arrival).any() else [arrival])

        def rotate(rotary: Rotary, device: torch.device) -> tuple[Rotation, Rotation]:
            both = rotary.rotation(torch.from_numpy(positions[:, None, None]).to(device))
            return both._replace(cos=both.cos[0, 0, 0], sin=both.sin[0, 0, 0]), both

        # Layers mostly need the same tensors, so each is made once.
        rotations, bias, is_sink = cache(rotate), cache(self._bias), cache(self._is_sink)
        recorded = None if self.recorded == slice(0, len(index)) else self.recorded
        inputs = []
        for number, kv in enumerate(self.cache.layers):
            segments = tuple(
                SegmentInputs(
                    *each.stored(),
                    is_sink(each.table),
                    bias(each.table, each.groups if self._anatomy.slopes else ()),
                    each.picks,
                )
                for each in kv.segments
            )
            evicts = self._evictions and len(index) > 1
            inputs.append(
                LayerInputs(
                    segments,
                    kv.key_storage,
                    kv.value_storage,
                    *rotations(kv.layer.rotary, kv.layer.device),
                    recorded,
                    self._evictions[number] if evicts else None,
                )
            )
        return inputs

    @torch.inference_mode()
    def finish(self, results: list[LayerResult]) -> None:
        """What a lone token evicts matters to no layer, so it is scored after them all."""
        if self._evictions and len(self.arrivals) == 1:
            for evict, result in zip(self._evictions, results, strict=True):
                evict(result.queries, result.keys, result.values, list(result.logits))

    @torch.inference_mode()
    def check_scores(self) -> None:
        flags = [(at, c.failed) for at, each in enumerate(self._evictions) for c in each.columns]
        if self._scorer and flags:
            device = flags[0][1].device
            failed = torch.stack([flag.to(device) for _, flag in flags]).tolist()
            if any(failed):
                raise not_a_number(self._scorer, flags[failed.index(True)][0])

    def _is_sink(self, table: Table) -> Tensor:
        columns, sinks = self.columns[table], self._rule.sink_count or STAND_IN_SINKS
        # Tokens take the first free place, so the sinks lie in the first places or are new.
        span = sinks + (columns.places if self.arrivals.index[0] < sinks else 0)
        origins = columns.origins[:, None, None, :span]
        return (origins < sinks) & (origins != EMPTY)

    def _bias(self, table: Table, groups: tuple[int, ...]) -> Tensor:
        columns = self.columns[table]
        visible = columns.visible[:, None]
        if not groups:
            return torch.where(visible, 0.0, -torch.inf).float()
        slopes = np.reshape(self._anatomy.slopes, (self._anatomy.groups, -1, 1, 1))[list(groups)]
        index, ids = columns.index[:, None], partial(table.ask, table.rule.position_ids)
        behind = ids(index, columns.origins[:, None, None]) - ids(index, index)
        bias = torch.tensor(slopes, dtype=torch.float32, device=index.device) * behind
        return bias.where(visible, -torch.inf)
