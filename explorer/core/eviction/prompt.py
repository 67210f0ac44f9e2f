"""Evicts by score once, after a prompt that was read in chunks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.core.cache.cache import Cache
from explorer.core.cache.layer import LayerCache
from explorer.core.eviction.ranking import survivors
from explorer.core.eviction.view import Candidates, KeyView, not_a_number, scores_of
from explorer.core.model.anatomy import Anatomy
from explorer.policies.base import Allowance, ScoreBasedPolicy
from explorer.record.detail import Selection


class Totals(NamedTuple):
    """What one layer has gathered of the prompt so far."""

    votes: Tensor | None = None  # [groups, heads of a group, prompt]: the last queries' attention
    queries: Tensor | None = None  # the sum of the policy's `query_total`
    newest: Tensor | None = None  # [groups, heads of a group, 1, channels], unrotated


@dataclass(frozen=True)
class Prompt:
    policy: ScoreBasedPolicy
    length: int
    allowances: list[Allowance]
    totals: list[Totals]

    @property
    def needs_cut(self) -> bool:
        return any(each.capacity < self.length for each in self.allowances)

    @property
    def first_voter(self) -> int:
        """The first token whose attention is needed."""
        voters = (max(1, each.protected) for each in self.allowances if each.capacity < self.length)
        return self.length - max(voters, default=0)

    @torch.inference_mode()
    def with_chunk(
        self, first: int, layers: Iterable[tuple[Tensor, Tensor, Tensor | None]]
    ) -> "Prompt":
        """After a chunk that begins at stream index `first`, and may yet fail to be accepted.

        Each layer gives its unrotated queries [groups, heads of a group, tokens, channels], its
        columns' origins, and their attention if the chunk reaches `first_voter`.
        """
        totals = []
        for (queries, origins, attention), old, allowance in zip(
            layers, self.totals, self.allowances, strict=True
        ):
            votes, queries = old.votes, queries.float()
            if attention is not None and allowance.capacity < self.length:
                voters = attention[
                    :, :, max(0, self.length - max(1, allowance.protected) - first) :
                ]
                cast = voters.sum(2)
                votes = cast.new_zeros(*cast.shape[:2], self.length) if votes is None else votes
                votes = votes.scatter_add(2, origins.clamp(min=0).expand_as(cast), cast)
            total = self.policy.query_total(queries, origins[0, -queries.shape[2] :])
            if total is not None and old.queries is not None:
                total = total + old.queries
            totals.append(Totals(votes, total, queries[:, :, -1:].clone()))
        return replace(self, totals=totals)

    @torch.inference_mode()
    def select(self, cache: Cache, anatomy: Anatomy) -> Selection:
        """A layer that borrows keys has no say, and shows its lender's figures."""
        layers, width = [], anatomy.groups
        for at, (row, kv) in enumerate(zip(anatomy.owners, cache.owners, strict=True)):
            groups, window = kv.layer.groups, self.allowances[row].protected
            cast = np.zeros((anatomy.heads, self.length), np.float32)
            if (votes := self.totals[row].votes) is not None:
                older = slice(max(0, self.length - window))
                cast[:, older] = votes.flatten(0, 1)[:, older].cpu().numpy()
            scores = np.full((groups, self.length), np.nan, np.float32)
            kept = np.zeros(scores.shape, bool)
            origins, worth, stays = self._rank(at, row, kv)
            scores[:, origins], kept[:, origins] = worth, stays
            layers.append((cast, *(x.repeat(width // groups, 0) for x in (scores, kept)), window))
        return Selection(*map(np.array, zip(*(layers[at] for at in anatomy.owner_of), strict=True)))

    def _rank(
        self, owner: int, row: int, cache: LayerCache
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The stream indices that a layer holds, and their scores and fates [groups, keys]."""
        [segment], allowance, newest = cache.segments, self.allowances[row], self.length - 1
        table, (votes, total, query) = segment.table, self.totals[row]
        columns = table.origins[0].argsort()[table.places - table.held :]
        origins = table.origins[0, columns]
        scores = origins.new_zeros(len(segment.groups), table.held, dtype=torch.float32)
        stays = scores == 0
        if table.held > allowance.capacity and votes is not None and query is not None:
            everywhere = table.origins.expand(len(scores), -1)
            candidates = Candidates(cache, segment, everywhere, query, origins.new_tensor([newest]))
            living, attention = columns.expand_as(scores), partial(votes.index_select, 2, origins)
            view = KeyView(candidates, living, newest, 0, scores, attention)
            view.owner = owner
            if total is not None:
                view.query_totals = total
            scores = scores_of(self.policy, view)
            if scores.isnan().any():
                raise not_a_number(self.policy, cache.layer.number)
            by_head = list(scores), [origins] * len(scores)
            stays = torch.stack(survivors(*by_head, newest, allowance, self.policy.by_votes))
        return origins.cpu().numpy(), scores.cpu().numpy(), stays.cpu().numpy()
