"""The plan of a pass: who sees whom and at what position, worked out before any layer runs."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from explorer.core.attention.fused import ALIGNMENT, FusedInputs
from explorer.core.attention.weights import LayerInputs, SegmentInputs
from explorer.core.cache.cache import Cache, allowances
from explorer.core.cache.columns import Arrivals, Columns
from explorer.core.cache.table import Table
from explorer.core.eviction.stepwise import StepwiseEviction
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.rotary import Rotary, Rotation
from explorer.policies import Policy
from explorer.policies.base import STAND_IN_SINKS
from explorer.record.info import EMPTY


class Plan:
    @torch.inference_mode()
    def __init__(
        self, anatomy: Anatomy, policy: Policy, kv: Cache, arrivals: Arrivals, recorded: slice
    ) -> None:
        """`recorded` are the tokens whose attention is wanted, with a start and a stop."""
        self._anatomy, self._rule, scorer = anatomy, policy.unwrapped, policy.scoring_policy
        self.cache, self.arrivals, self.recorded = kv, arrivals, recorded
        self._evictions: dict[int, StepwiseEviction] = {}  # by row
        # A tree is only tried out under a policy that scores every step, and never accepted.
        if scorer and not policy.cuts_prompt and arrivals.is_chain:
            allowed = allowances(policy, anatomy)
            self._evictions = {
                row: StepwiseEviction(scorer, allowed[row], kv.layers[row], arrivals, recorded)
                for row in anatomy.owners
            }
        scored = (each for eviction in self._evictions.values() for each in eviction.columns)
        self.columns: dict[Table, Columns] = {each.table: each for each in scored}
        if not self.columns:
            self.columns = {table: Columns(table, arrivals) for table in kv.tables}

    @property
    def model_positions(self) -> list[int]:
        index = self.arrivals.index
        arrival = self._rule.arrival(index) - self.cache.start
        return self._anatomy.told_positions(arrival, self.position_ids(index, index)).tolist()

    def position_ids(self, index: np.ndarray, origins: np.ndarray) -> np.ndarray:
        ids = self._rule.position_ids(index, origins)
        return ids - self.cache.start if self.cache.start else ids

    @torch.inference_mode()
    def layer_inputs(self, biased: slice = slice(None)) -> list[LayerInputs]:
        """`biased` are the tokens for which logits are worked out."""
        index, sinks = self.arrivals.index, self._rule.sink_count
        arrival = self._rule.arrival(index) - self.cache.start
        own = self.position_ids(index, index) if sinks else arrival
        positions = np.stack([arrival, own] if (own != arrival).any() else [arrival])

        def rotate(rotary: Rotary, device: torch.device) -> tuple[Rotation, Rotation]:
            both = rotary.rotation(torch.from_numpy(positions[:, None, None]).to(device))
            return both._replace(cos=both.cos[0, 0, 0], sin=both.sin[0, 0, 0]), both

        # Layers mostly need the same tensors, so each is made once.
        rotations, is_sink = cache(rotate), cache(self._is_sink)
        bias = cache(partial(self._bias, biased))
        recorded = None if self.recorded == slice(0, len(index)) else self.recorded
        inputs = []
        for row, kv in enumerate(self.cache.layers):
            segments = tuple(
                SegmentInputs(
                    *each.stored(),
                    is_sink(each.table),
                    bias(each.table, each.groups if self._anatomy.slopes else ()),
                    each.picks,
                )
                for each in kv.segments
            )
            inputs.append(
                LayerInputs(
                    segments,
                    kv.key_storage,
                    kv.value_storage,
                    *rotations(kv.layer.rotary, kv.layer.device),
                    recorded,
                    self._evict(row, kv.layer.borrows_from),
                )
            )
        return inputs

    @torch.inference_mode()
    def fused_inputs(self, measures_sinks: bool) -> list[FusedInputs]:
        mask = cache(self._mask)
        return [
            FusedInputs(inputs, tuple(mask(each.table) for each in kv.segments), measures_sinks)
            for inputs, kv in zip(self.layer_inputs(self.recorded), self.cache.layers, strict=True)
        ]

    def failed_layer(self) -> int | None:
        """The first in which a score was NaN."""
        flags = [(each.number, c.failed) for each in self._evictions.values() for c in each.columns]
        if not flags:
            return None
        failed = torch.stack([flag.to(flags[0][1].device) for _, flag in flags]).tolist()
        return flags[failed.index(True)][0] if any(failed) else None

    def _evict(self, row: int, lender: int | None) -> Callable[..., list[Tensor]] | None:
        if not self._evictions:
            return None
        return self._evictions[row] if lender is None else self._evictions[lender].as_decided

    def _is_sink(self, table: Table) -> Tensor:
        columns, sinks = self.columns[table], self._rule.sink_count or STAND_IN_SINKS
        # Tokens take the first free place, so the sinks lie in the first places or are new.
        span = sinks + (columns.places if self.arrivals.index[0] < sinks else 0)
        origins = columns.origins[:, None, None, :span]
        return (origins < sinks) & (origins != EMPTY)

    def _mask(self, table: Table) -> Tensor | None:
        columns = self.columns[table]
        if not columns.places and not table.expires:
            return None
        visible, count = columns.visible(slice(None))[:, None], columns.origins.shape[1]
        # With rows that are aligned, the kernel need not copy it in every layer.
        shape = (*visible.shape[:3], count + -count % ALIGNMENT)
        mask = visible.new_full(shape, -torch.inf, dtype=self._anatomy.dtype)[..., :count]
        return mask.masked_fill_(visible, 0)

    def _bias(self, rows: slice, table: Table, groups: tuple[int, ...]) -> Tensor:
        columns = self.columns[table]
        visible = columns.visible(rows)[:, None]
        if not groups:
            return torch.where(visible, 0.0, -torch.inf).float()
        slopes = np.reshape(self._anatomy.slopes, (self._anatomy.groups, -1, 1, 1))[list(groups)]
        index, ids = columns.index[rows, None], partial(table.ask, table.rule.position_ids)
        behind = ids(index, columns.origins[:, None, None]) - ids(index, index)
        bias = torch.tensor(slopes, dtype=torch.float32, device=index.device) * behind
        return bias.where(visible, -torch.inf)
