"""Lets a policy fold what it has evicted into the keys that stay."""

from collections.abc import Sequence

from torch import Tensor

from explorer.core.cache.store import Store, Vectors
from explorer.core.cache.user_code import call_policy
from explorer.core.eviction.view import Candidates, KeyView, where


def merged(candidates: Candidates, views: Sequence[KeyView], until: Tensor) -> Vectors | None:
    """Return the layer's vectors by column after the policy's `merge`, if that has changed any."""
    if not candidates.plan.spec.merges:
        return None
    result = None
    for view in views:
        kept = view.of_living(until) > candidates.plan.arrivals.span
        losers = (~kept).any(1).nonzero()[:, 0]  # the other heads stay as they are
        if not len(losers):
            continue
        result = result or Vectors(*(each.clone() for each in candidates.stored))
        given = _ask(view, kept, candidates.layer.store)
        for stored, new in zip(result, given, strict=True):
            stored[view.heads][losers[:, None], view.living[losers]] = new[losers]
    return result


def _ask(view: KeyView, kept: Tensor, store: Store) -> Vectors:
    """Return the keys and values that the policy makes of a view, as stored."""
    policy = view.rule.policy
    name = where(policy, view.layer, "merge")
    given = call_policy(lambda: name, policy.merge, view, kept.clone())
    shapes = [(*kept.shape, each.channels) for each in (store.key_storage, store.value_storage)]
    is_pair = isinstance(given, tuple | list) and all(isinstance(x, Tensor) for x in given)
    if not is_pair or [each.shape for each in given] != shapes:
        raise ValueError(f"{name} must return keys and values of the view's shapes, {shapes}")
    given = [each.to(kept.device, store.key_storage.dtype) for each in given]
    given = [each.where(kept[..., None], 0) for each in given]
    if not all(each.isfinite().all() for each in given):
        raise ValueError(f"{name} returned NaN or inf for a key that stays")
    return store.pack(*given)
