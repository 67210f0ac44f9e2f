"""One attention layer's cache."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.storage import Storage
from explorer.core.cache.table import Table
from explorer.core.model.anatomy import Layer
from explorer.record.info import EMPTY


@dataclass(eq=False)
class Segment:
    """Key-value heads of a layer that hold equally many keys, stored as one rectangle."""

    groups: tuple[int, ...]
    table: Table
    keys: Tensor  # [groups, places, width], rotated, as stored
    values: Tensor  # [groups, places, width], as stored
    picks: Tensor | None = None  # `groups` on the device; None if they are all of the layer's

    @property
    def token_bytes(self) -> int:
        """What one token takes in all of these heads."""
        return len(self.groups) * (self.keys.shape[2] + self.values.shape[2]) * self.keys.itemsize

    def own(self, by_group: Tensor) -> Tensor:
        """These heads' part of a tensor whose first axis is the layer's groups."""
        return by_group if self.picks is None else by_group[self.picks]

    def stored(self) -> tuple[Tensor, Tensor]:
        places = self.table.places
        if self.keys.shape[1] == places:
            return self.keys, self.values
        return self.keys[:, :places], self.values[:, :places]  # memory ran out while they grew

    def grow(self, places: int) -> None:
        if (more := places - self.keys.shape[1]) > 0:
            self.keys, self.values = (pad(t, (0, 0, 0, more)) for t in (self.keys, self.values))


@dataclass(eq=False)
class LayerCache:
    """Heads that hold different numbers of keys lie in different segments, so none is padded."""

    layer: Layer
    key_storage: Storage
    value_storage: Storage
    segments: list[Segment]

    @property
    def kind(self) -> object:
        """Layers of one kind may share a table, and have their logits stacked."""
        own = self.layer
        return own.device, own.native_window, own.chunked, own.groups, own.learned_sink

    def add_segment(self, groups: tuple[int, ...], table: Table) -> None:
        """An empty one."""
        storages = self.key_storage, self.value_storage
        keys, values = (each.empty(len(groups), self.layer.device) for each in storages)
        self.segments.append(Segment(groups, table, keys, values, self._picks(groups)))

    def cut(self, kept: Tensor) -> "LayerCache":
        """A cache with only the tokens marked in `kept` [groups, stream indices]."""
        [whole] = self.segments
        origins = whole.table.origins.expand(len(kept), -1)
        stays = kept.gather(1, origins.clamp(min=0)) & (origins != EMPTY)
        counts = set(stays.sum(1).tolist())
        if counts == {whole.table.held}:
            return self
        # Keys that expire would do so in different heads at different times.
        together = len(counts) == 1 and not whole.table.expires
        segments = []
        for groups in [whole.groups] if together else [(group,) for group in whole.groups]:
            part = replace(whole, groups=groups, picks=self._picks(groups))
            table, places = compacted(
                replace(whole.table, origins=part.own(origins)), part.own(stays)
            )
            keys, values = (part.own(t).take_along_dim(places, 1) for t in whole.stored())
            segments.append(replace(part, table=table, keys=keys, values=values))
        return replace(self, segments=segments)

    def _picks(self, groups: tuple[int, ...]) -> Tensor | None:
        whole = len(groups) == self.layer.groups
        return None if whole else torch.tensor(groups, device=self.layer.device)


def compacted(table: Table, stays: Tensor) -> tuple[Table, Tensor]:
    """A table of the places that stay, and [rows, its places, 1] from where each comes."""
    held = int(stays[0].sum())
    places = (~stays).byte().argsort(stable=True)[:, : table.places_for(held)]
    origins = table.origins.where(stays, EMPTY).gather(1, places)
    scores = None if table.scores is None else table.scores.gather(1, places)
    return replace(table, origins=origins, scores=scores, held=held), places[..., None]
