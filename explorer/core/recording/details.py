"""Gathers the full attention of a pass's recorded tokens, with each head's keys oldest first."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from explorer.core.attention.forward import Pass
from explorer.core.attention.weights import LayerResult
from explorer.core.cache.columns import Listing
from explorer.core.cache.layer import LayerCache, Segment
from explorer.core.recording.transfer import Layout
from explorer.record.detail import Detail
from explorer.record.info import EMPTY, RunInfo


class Details:
    """Arrays are staged as [heads or groups of all segments, queries, keys], padded in front."""

    def __init__(self, info: RunInfo, tried: Pass, rows: slice) -> None:
        self._info, self._tried, plan = info, tried, tried.plan
        self._rows = slice(max(rows.start, plan.recorded.start), min(rows.stop, plan.recorded.stop))
        self._listings = {table: each.listing(self._rows) for table, each in plan.columns.items()}
        self._counts = np.max([each.counts for each in self._listings.values()], 0).tolist()

        self._expanded = cache(lambda columns, shape: columns[:, None].expand(*shape, -1))
        self._first = first = next(iter(self._listings.values()))
        self._alike = len(self._listings) == len(first.origins) == 1  # in every head
        self._per_group = [] if self._alike else ["origins"]
        if first.scores is not None:
            self._per_group += ["scores", "stays"]
        if plan.cache.start:  # a rebuilt cache's keys are not those recorded on arrival
            self._per_group += ["key_norms", "value_norms"]
        groups = sum(kv.layer.groups for kv in plan.cache.layers)
        keys = len(self._counts), max(self._counts)
        shapes = {
            "logits": (info.layers * info.heads, *keys),
            "origins": (1, *keys),
            **dict.fromkeys(self._per_group, (groups, *keys)),
        }
        self.layout: Layout = {
            name: (shape, torch.int32 if name == "origins" else torch.float32)
            for name, shape in shapes.items()
        }

    def stage(self, out: dict[str, Tensor]) -> None:
        kv, results = self._tried.plan.cache, self._tried.results
        if self._alike:
            out["origins"].copy_(self._first.origins)
        shapes = [logits.shape for result in results for logits in result.logits]
        by_head = out["logits"].split([shape[0] * shape[1] for shape in shapes])
        by_group = (out[name].split([shape[0] for shape in shapes]) for name in self._per_group)
        targets = zip(by_head, *by_group, strict=True)
        for layer, result in zip(kv.layers, results, strict=True):
            for segment, logits in zip(layer.segments, result.logits, strict=True):
                listing, (target, *others) = self._listings[segment.table], next(targets)
                self._stage_logits(target.unflatten(0, logits.shape[:2]), logits, listing)
                parts = listing._asdict()
                if kv.start:
                    parts |= _current_norms(layer, segment, result, listing)
                for name, other in zip(self._per_group, others, strict=True):
                    _unpadded(other, listing, EMPTY if name == "origins" else 0).copy_(parts[name])

    def read(self, host: dict[str, np.ndarray]) -> dict[int, Detail]:
        """By stream index. Each step has its own arrays, so that it can be freed alone."""
        layers, plan = self._info.layers, self._tried.plan
        by_head, by_group = _orders(plan.cache.layers, self._info)
        orders = {"logits": by_head, **dict.fromkeys(self._per_group, by_group)}
        normalizer = host["top_logit"] - np.log(host["top_share"], dtype=np.float64)

        details = {}
        for query, keys in enumerate(self._counts):
            row = self._rows.start + query
            index = self._tried.index[row]
            own = {
                name: host[name][..., query, -keys:][order].reshape(layers, -1, keys)
                for name, order in orders.items()
            }
            origins = (
                host["origins"][None, :, query, -keys:].copy() if self._alike else own["origins"]
            )
            details[int(index)] = Detail(
                logits=own["logits"],
                normalizer=normalizer[..., row - plan.recorded.start].reshape(layers, -1).copy(),
                origins=origins,
                positions=padded_like(origins, plan.position_ids(index, origins)),
                scores=own.get("scores"),
                stays=own["stays"] > 0 if "stays" in own else None,
                norms=np.stack([own["key_norms"], own["value_norms"]])
                if plan.cache.start
                else None,
                guesses=self._tried.guesses if row == 0 else None,
            )
        return details

    def _stage_logits(self, target: Tensor, logits: Tensor, listing: Listing) -> None:
        recorded = self._tried.plan.recorded
        if self._rows != recorded:
            logits = logits.narrow(2, self._rows.start - recorded.start, len(self._counts))
        columns = self._expanded(listing.columns, logits.shape[:3])
        target = _unpadded(target, listing, -torch.inf)
        if target.device == logits.device:
            torch.gather(logits, 3, columns, out=target)
        else:
            target.copy_(logits.gather(3, columns))
        if min(listing.counts) < columns.shape[-1]:
            padding = listing.origins[:, None] == EMPTY
            target.masked_fill_(padding.to(target.device), -torch.inf)


def spread(places: Sequence[int], each: int) -> np.ndarray:
    """Where `places` lie once every place has been made into `each` neighbours."""
    return (np.array(places)[:, None] * each + np.arange(each)).ravel()


def _orders(layers: list[LayerCache], info: RunInfo) -> tuple[np.ndarray, np.ndarray]:
    """Where each of a record's heads, and each of its groups, has been staged."""
    heads, groups, done = [], [], 0
    for row, kv in enumerate(layers):
        staged = np.argsort([group for segment in kv.segments for group in segment.groups])
        heads.append(row * info.heads + spread(staged.tolist(), info.heads // len(staged)))
        groups.append(done + staged.repeat(info.groups // len(staged)))
        done += len(staged)
    return np.concatenate(heads), np.concatenate(groups)


def padded_like(origins: np.ndarray, positions: np.ndarray) -> np.ndarray:
    if positions is origins:
        return origins
    return np.where(origins == EMPTY, EMPTY, positions).astype(np.int32)


def _unpadded(target: Tensor, listing: Listing, blank: float) -> Tensor:
    """The part of `target` that a listing fills, after the rest has been made padding."""
    if padding := target.shape[-1] - listing.columns.shape[-1]:
        target[..., :padding] = blank
        return target[..., padding:]
    return target


def _current_norms(
    layer: LayerCache, segment: Segment, result: LayerResult, listing: Listing
) -> dict[str, Tensor]:
    keys, values = segment.stored()
    norms = {
        "key_norms": layer.key_storage.norms(torch.cat([keys, result.keys], 1)),
        "value_norms": layer.value_storage.norms(torch.cat([values, result.values], 1)),
    }
    return {name: each[:, None].take_along_dim(listing.columns, 2) for name, each in norms.items()}
