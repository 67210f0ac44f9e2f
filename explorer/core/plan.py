"""The plan of a pass: who sees whom and at what position, worked out before any layer runs."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.core.cache.asking import check_sees
from explorer.core.cache.cache import Cache
from explorer.core.cache.columns import Arrivals, Columns
from explorer.core.cache.schedule import Schedule
from explorer.core.cache.table import Segment
from explorer.core.model.rotary import Rotary, Rotation
from explorer.policies.base import Knock


class Needs(NamedTuple):
    """What is wanted of a pass."""

    attended: slice  # the tokens whose attention is kept, with a start and a stop
    logits: int  # how many of the last tokens'
    fused: bool = False  # the attention weights of the others are never worked out
    recorded: bool = False  # the report holds what a trace keeps; that needs all logits


class LayerResult(NamedTuple):
    """What a layer's attention leaves behind. A single token's has no axis for the tokens."""

    queries: Tensor  # [groups, heads of a group, tokens, channels], unrotated
    keys: Tensor  # [groups, tokens, width], rotated, as stored
    values: Tensor  # [groups, tokens, width], as stored
    unrounded: tuple[Tensor, ...]  # the same two before they were stored, if that is recorded
    # The rest is by segment. A model's learned sink comes after the columns.
    logits: tuple[Tensor, ...] = ()  # [groups, heads of a group, attended tokens, columns]
    voters: tuple[Tensor, ...] = ()  # like `logits`, of the tokens that may vote in a cut
    summaries: tuple[tuple[Tensor, Tensor, Tensor], ...] = ()  # see `summary`

    def of_token(self, row: int) -> "LayerResult":
        one = slice(row, row + 1)
        queries, keys, values = (each[..., one, :] for each in self[:3])
        summaries = tuple((a[..., one], b[..., one], c[..., one]) for a, b, c in self.summaries)
        logits = tuple(each[:, :, one] for each in self.logits)
        unrounded = tuple(each[:, one] for each in self.unrounded)
        return LayerResult(queries, keys, values, unrounded, logits, (), summaries)


class Past(NamedTuple):
    """What a pass is told of the stream."""

    cache: Cache
    schedule: Schedule
    tokens: Sequence[int]
    recording: bool


class Plan:
    def __init__(self, past: Past, arrivals: Arrivals, needs: Needs) -> None:
        self.past, self.arrivals, self.needs = past, arrivals, needs
        self.cache, self.schedule = past.cache, past.schedule
        self.layers = self.cache.layers  # as they are now, since a tree outlasts some edits
        self.anatomy, self.rules = self.cache.anatomy, self.cache.rules
        device, first = self.anatomy.layers[0].device, arrivals.first
        if self.rules.has_users_sees:
            check_sees(self.rules, int(first), int(first) + arrivals.span, device)
        self.columns = [Columns(table, arrivals) for table in self.cache.tables]
        # A tree is only tried out, and no single token is one after which a layer is cut.
        is_chain = arrivals.tree is None and not arrivals.single
        self.room = self.schedule.room(self.cache, first) if is_chain else {}
        self.scores_in_layers = is_chain and self.rules.scores_each_token

        index = arrivals.index_on(device)
        stored = own = self.rules.stored_at(index) - self.cache.start
        if self.rules.moves_keys:
            fullest = max(self.columns, key=lambda each: each.table.held.max())
            own = fullest.moved_ids[0, fullest.places :].to(device)
        elif self.rules.positions == "shifted":
            own = self.rules.position_ids(index, index)
        self.told_positions = self.anatomy.told_positions(stored, own)
        # Shifting moves the window towards the sinks. Turning the query back by as much has the
        # same effect on the sinks' logits, so that no cached key is ever rotated again.
        shifts = (self.rules.sinks or self.rules.pins) and self.rules.positions == "shifted"
        begun = arrivals.single or first + arrivals.span > 1 + (self.rules.inner.budget or 0)
        positions = torch.stack([stored, own] if shifts and begun else [stored])
        self.rotations = cache(partial(_rotations, positions))  # layers mostly need the same

    def parts(self, row: int) -> list[tuple[Columns, Segment]]:
        """What a layer attends to."""
        return [(self.columns[number], segment) for number, segment in self.layers[row]]

    def knocks(self, row: int) -> list[Knock]:
        """Those that may change a layer in this pass."""
        first, number = self.arrivals.first, self.anatomy.layers[row].number
        knocks = self.rules.knocks_in(first, first + self.arrivals.span)
        return [each for each in knocks if each.layers is None or number in each.layers]

    def fuses(self, row: int) -> bool:
        return self.needs.fused and not (self.rules.shifts_pins or self.knocks(row))

    def voters(self, row: int) -> int:
        """How many of the last tokens' attention the layer's next cut may need."""
        return self.schedule.voters(row, self.room.get(row), len(self.arrivals))

    def tokens_at(self, origins: Tensor) -> Tensor:
        """The token ids of some stream indices, up to the end of the pass."""
        past, index = self.past.tokens, origins.numpy(force=True).clip(min=0)
        earlier = np.asarray(past)[index.clip(max=len(past) - 1)] if past else index
        new = self.arrivals.tokens.numpy(force=True)[(index - len(past)).clip(min=0)]
        return origins.new_tensor(np.where(index < len(past), earlier, new))


def _rotations(positions: Tensor, rotary: Rotary, device: torch.device) -> Rotation:
    """[1 or 2, 1, 1, tokens, channels]: the tokens' own, then any from which they see the sinks."""
    return rotary.rotation(positions[:, None, None].to(device))


def summary(
    logits: Tensor, shares: Tensor, is_sink: Tensor, attended: slice = slice(None)
) -> tuple[Tensor, Tensor, Tensor]:
    """The attended queries' top logit and its share of the attention, and all the sink mass."""
    sink_mass = (shares[..., : is_sink.shape[-1]] * is_sink).sum(-1)
    return logits[:, :, attended].amax(-1), shares[:, :, attended].amax(-1), sink_mass
