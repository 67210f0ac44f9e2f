"""Lays the caches of streams that step together side by side, so that they can attend as one."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch

from explorer.core import shift
from explorer.core.cache.cache import Cache
from explorer.core.cache.store import Vectors

# Every cache gets room for so many tokens. Otherwise each would grow at a step of its own, and
# each time all would be moved and their graph be lost.
_TOKENS_AHEAD = 63


class Cohort(NamedTuple):
    """Streams whose caches have the same shapes."""

    members: list[int]  # their numbers in a step
    vectors: list[Vectors]  # by layer, for more than one member: those of all, stream after stream


class _Sharing(NamedTuple):
    caches: WeakSet[Cache]
    vectors: list[Vectors]  # the very list that their `Cohort` has


_SHARING: WeakKeyDictionary[Cache, _Sharing] = WeakKeyDictionary()


def cohorts_of(caches: Sequence[Cache]) -> list[Cohort]:
    """Move the caches that have the same shapes into common tensors, of which each keeps a view."""
    by_shape: dict[object, list[int]] = {}
    for number, cache in enumerate(caches):
        if len(caches) > 1:
            cache.reserve(_TOKENS_AHEAD)
        by_shape.setdefault(_shape_of(cache), []).append(number)
    moving = {caches[at] for members in by_shape.values() if len(members) > 1 for at in members}
    for cache in caches:
        _disband(cache, moving)
    return [
        Cohort(members, _side_by_side([caches[at] for at in members]) if len(members) > 1 else [])
        for members in by_shape.values()
    ]


def _shape_of(cache: Cache) -> object:
    if any(store.pages for store in cache.stores):
        return cache  # it attends alone
    widths = tuple(cache.store_of(layer).width for layer in range(len(cache.homes)))
    return widths, cache.spec.format, shift.has_anchors(cache.spec.numbering)


def _disband(cache: Cache, moving: set[Cache]) -> None:
    """End a cache's last cohort. A view would keep all of its tensors alive, so none may be left.

    The caches that are `moving` are about to be copied anyway.
    """
    sharing = _SHARING.get(cache)
    if sharing is None:
        return
    for member in sharing.caches:
        member.layout = object()
        del _SHARING[member]
    sharing.vectors.clear()
    for member in set(sharing.caches) - moving:
        for store in member.stores:
            store.vectors = store.copy().vectors


def _side_by_side(caches: Sequence[Cache]) -> list[Vectors]:
    anatomy = caches[0].anatomy
    for cache in caches:
        cache.layout = object()
    by_owner = []
    for layer in anatomy.owners:  # one at a time, so that no cache is there twice
        stores = [cache.store_of(layer) for cache in caches]
        keys = torch.cat([store.vectors.keys for store in stores])
        values = torch.cat([store.vectors.values for store in stores])
        views = map(Vectors, keys.chunk(len(stores)), values.chunk(len(stores)))
        for store, own in zip(stores, views, strict=True):
            store.vectors = own
        by_owner.append(Vectors(keys, values))
    sharing = _Sharing(WeakSet(caches), [by_owner[owner] for owner in anatomy.owner_of])
    _SHARING.update(dict.fromkeys(caches, sharing))
    return sharing.vectors
