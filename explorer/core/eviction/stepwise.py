"""Lets a policy evict by score after every token, although a whole chunk is read at once.

Within a layer a token's logits do not depend on evictions; only its softmax does. So the matrix
products are done for the chunk, and only the scoring goes token by token. For H2O and TOVA that is
one call of the compiled scan. Any other scorer is asked in a loop, which does the same.

Logits are [groups, heads of a group, tokens, columns] here, followed by any learned sink's.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explorer.core.cache.columns import Columns
from explorer.core.cache.retention import Retention
from explorer.core.eviction import scan
from explorer.core.eviction.merging import merged
from explorer.core.eviction.ranking import lowest, winners
from explorer.core.eviction.view import (
    Candidates,
    KeyView,
    each_head,
    level_heads,
    scores_of,
    updated,
)
from explorer.core.plan import Plan
from explorer.core.results import Verdict


def is_scanned(retention: Retention, columns: int) -> bool:
    """Whether the compiled scan scores a table in a pass with so many columns."""
    scorer = retention.spec.scorer
    if scorer is None or scorer.scan_decay is None or scorer.merges:
        return False
    return scan.can_scan(retention.layer.device, _team(retention), columns)


def layer_verdict(candidates: Candidates, logits: Tensor) -> Verdict:
    """Score and evict in one layer, after each token of the pass."""
    layer = candidates.layer
    if is_scanned(layer.columns.retention, layer.columns.origins.shape[1]):
        return scanned(candidates.plan, layer.columns, logits, layer.place)
    return _looped(candidates, logits)


def scanned(plan: Plan, columns: Columns, logits: Tensor, place: int | None = None) -> Verdict:
    """Run the compiled scan on the `logits` of the store at `place`, or else of the whole table."""
    retention = columns.retention
    scorer = plan.spec.scorer
    assert scorer and scorer.scan_decay is not None and columns.previous is not None
    # Heads that share their scores hold the same keys, so one row stands for its whole layer.
    is_shared = scorer.scores_whole_layer and not retention.competes
    sharing = retention.layer.groups if is_shared else 1

    def rows(by_row: Tensor) -> Tensor:
        wanted = by_row if place is None else columns.of_layer(by_row, place)
        return wanted[::sharing] if is_shared else wanted

    keys = scan.Keys(
        arrives=rows(columns.arrives),
        expiry=rows(columns.expiry),
        opens=rows(columns.opens),
        is_pinned=rows(columns.is_pinned),
        scores=rows(columns.previous),
    )
    shows_earlier_scores = plan.needs.recorded and plan.needs.attended.start < logits.shape[2] - 1
    until, scores = scan.scan(
        logits.view(len(logits) // sharing, -1, *logits.shape[2:]),
        keys,
        capacity=rows(retention.capacities),
        floor=rows(retention.floors),
        decay=scorer.scan_decay,
        team=_team(retention),
        history=shows_earlier_scores,
    )
    if is_shared:
        return Verdict(until.repeat_interleave(sharing, 0), scores.repeat_interleave(sharing, 0))
    return Verdict(until, scores)


def _team(retention: Retention) -> int:
    """Return how many neighbouring rows share a budget."""
    return retention.layer.groups if retention.competes else 1


def _looped(candidates: Candidates, logits: Tensor) -> Verdict:
    """Call the policy's `score` after each token, and evict what it ranks lowest."""
    layer = candidates.layer
    columns = layer.columns
    retention = columns.retention
    pins = retention.spec.pins
    assert columns.previous is not None
    arrives = layer.own(columns.arrives)
    until = layer.own(columns.expiry).clone()
    is_unpinned = ~layer.own(columns.is_pinned) if pins else None
    history = [layer.own(columns.previous)]

    # The host follows how many keys each head scores, unless that depends on the scores.
    length = len(candidates.plan.past.tokens)
    counts = columns.table.held[retention.head_rows[layer.place]] - retention.pinned(length)
    capacities = [rule.capacity for rule in layer.rules]
    depends_on_scores = retention.competes or retention.window is not None

    views: list[KeyView] = []
    for token, own_logits in enumerate(logits.unbind(2)):
        is_seen = (arrives <= token) & (until > token)
        is_living = is_seen if is_unpinned is None else is_seen & is_unpinned
        if token and depends_on_scores:
            counts = is_living.sum(1).numpy(force=True)
        else:
            if token:  # the token before has evicted down to the capacities
                counts = np.minimum(counts, capacities)
            if not (pins and pins.has(length + token)):
                counts = counts + 1
        split = each_head if retention.competes else partial(level_heads, layer.rules)
        shares = cache(partial(_shares, own_logits, is_seen))
        attention = partial(_attention, shares)
        views = candidates.views(is_living, split(counts.tolist()), token, history[-1], attention)
        scores = [scores_of(view) for view in views]
        history.append(updated(history[-1], views, scores))

        if retention.competes:
            _let_compete(candidates, views, scores, until, token)
        else:
            for view, own_scores in zip(views, scores, strict=True):
                _evict_lowest(view, own_scores, until, token, retention.window is not None)
    return Verdict(until, torch.stack(history[1:], 1), merged(candidates, views, until))


def _shares(logits: Tensor, is_seen: Tensor) -> Tensor:
    """Return one token's attention, [groups, heads of a group, columns]."""
    if logits.shape[-1] > is_seen.shape[-1]:  # a learned sink always takes its share
        is_seen = pad(is_seen, (0, 1), value=True)
    return logits.where(is_seen[:, None], -torch.inf).softmax(-1)


def _attention(shares: Callable[[], Tensor], view: KeyView) -> Tensor:
    by_column = shares()[view.heads]
    return by_column.gather(2, view.living[:, None].expand(-1, by_column.shape[1], -1))


def _evict_lowest(
    view: KeyView, scores: Tensor, until: Tensor, token: int, has_window: bool
) -> None:
    """End one key in `until`, in each head of a view that holds one too many."""
    if view.living.shape[1] <= view.rule.capacity:
        return
    victim = lowest(scores, view.rule.protected)
    if has_window:  # a key that leaves the model's own window makes the room by itself
        oldest_expires = view.of_living(until)[:, :1] <= token + 1
        victim = torch.where(oldest_expires, 0, victim)
    until[view.heads].scatter_(1, view.living.gather(1, victim), token + 1)


def _let_compete(
    candidates: Candidates,
    views: Sequence[KeyView],
    scores: Sequence[Tensor],
    until: Tensor,
    token: int,
) -> None:
    """End in `until` the keys that lose. Each view is of one head."""
    lasts = [view.of_living(until)[0] > token + 1 for view in views]
    columns = [view.living[0, lasting] for view, lasting in zip(views, lasts, strict=True)]
    if not any(map(len, columns)):
        return
    lasting_scores = [each[0, lasting] for each, lasting in zip(scores, lasts, strict=True)]
    heads = [view.heads.start for view in views]
    origins = [candidates.origins[head, held] for head, held in zip(heads, columns, strict=True)]
    fates = winners(lasting_scores, origins, views[0].rule, len(until), older_wins=False)
    for head, held, stays in zip(heads, columns, fates, strict=True):
        until[head, held[~stays]] = token + 1
