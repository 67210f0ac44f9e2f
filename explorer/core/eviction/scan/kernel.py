"""The scan as a Triton kernel. `scan` in op.py states its rules.

One program follows one team through all tokens. It holds the team's keys in tiles of
[ROWS, COLUMNS], whose padding is treated as free places.
"""

import triton
import triton.language as tl

_INFINITY = tl.constexpr(float("inf"))
_NEVER = tl.constexpr(2**31 - 1)

# Triton would compile again for sizes that are 1 or multiples of 16, and for aligned addresses.
_SIZES = ["heads", "tokens", "width", "columns", "steps", "team"]
_STRIDES = ["row_stride", "head_stride", "token_stride"]
_INPUTS = ["logits", "arrives", "expiry", "opens", "is_pinned", "before", "capacity", "floor"]


@triton.jit(
    do_not_specialize=_SIZES + _STRIDES,
    do_not_specialize_on_alignment=[f"{name}_at" for name in _INPUTS],
)
def scan_team(
    logits_at: tl.tensor,
    arrives_at: tl.tensor,
    expiry_at: tl.tensor,
    opens_at: tl.tensor,
    is_pinned_at: tl.tensor,
    before_at: tl.tensor,
    capacity_at: tl.tensor,
    floor_at: tl.tensor,
    until_at: tl.tensor,
    history_at: tl.tensor,
    heads: tl.int32,
    tokens: tl.int32,
    width: tl.int32,
    row_stride: tl.int64,
    head_stride: tl.int64,
    token_stride: tl.int64,
    columns: tl.int32,
    steps: tl.int32,
    team: tl.int32,
    decay: tl.float32,
    tie: tl.float32,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Arguments that end in `_at` are addresses. `steps` is `tokens`, or 1 without a history."""
    member = tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    row = tl.program_id(0).to(tl.int64) * team + member
    is_row = member < team
    is_place = is_row & (column < columns)
    place = row * columns + column

    arrives = _load_int32(arrives_at + place, is_place)
    until = _load_int32(expiry_at + place, is_place)
    opens = _load_int32(opens_at + place, is_place)
    is_unpinned = tl.load(is_pinned_at + place, is_place, 0) == 0
    scores = tl.load(before_at + place, is_place, 0.0)
    budget = tl.sum(_load_int32(capacity_at + row, is_row).to(tl.int64))
    floor = _load_int32(floor_at + row, is_row)

    token_at = logits_at + row * row_stride
    for token in range(tokens):
        is_seen = is_place & (arrives <= token) & (token < until)
        shares = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first_head in range(0, heads, HEADS):
            head = first_head + tl.arange(0, HEADS)[None, :, None]
            head_at = token_at[:, :, None] + head.to(tl.int64) * head_stride
            is_head = is_row[:, :, None] & (head < heads)
            shares += _summed_softmax(head_at, is_head, is_seen, column, columns, width)
        token_at += token_stride

        is_scored = is_seen & is_unpinned
        scores = tl.where(is_scored, decay * scores + shares / heads, scores)
        step = token - (tokens - steps)
        if step >= 0:
            tl.store(history_at + (row * steps + step) * columns + column, scores, is_place)

        counts = is_scored & (until > token + 1)
        count = tl.sum(counts.to(tl.int32), 1, keep_dims=True)
        excess = tl.sum(count) - budget
        while excess > 0:
            is_candidate = is_scored & (until > token + 1) & (opens <= token) & (count > floor)
            is_victim, loser = _victim(scores, arrives, is_candidate, member, tie)
            until = tl.where(is_victim, token + 1, until)
            count = tl.where(member == loser, count - 1, count)
            excess = tl.where(loser >= 0, excess - 1, 0)

    tl.store(until_at + place, until, is_place)


@triton.jit
def _load_int32(at: tl.tensor, is_there: tl.tensor) -> tl.tensor:
    """Narrow numbers take half the registers."""
    wide = tl.load(at, is_there, 0)
    return tl.minimum(tl.maximum(wide, -_NEVER), _NEVER).to(tl.int32)


@triton.jit
def _summed_softmax(
    head_at: tl.tensor,
    is_head: tl.tensor,
    is_seen: tl.tensor,
    column: tl.tensor,
    columns: tl.int32,
    width: tl.int32,
) -> tl.tensor:
    """[ROWS, COLUMNS]: the shares of the heads whose logits start at `head_at` [ROWS, HEADS, 1]."""
    logits = tl.load(head_at + column[:, None, :], is_head & is_seen[:, None, :], -_INFINITY)
    sink_column = tl.full([1, 1, 1], columns, tl.int32)
    sink = tl.load(head_at + sink_column, is_head & (sink_column < width), -_INFINITY)
    top = tl.maximum(tl.max(logits, 2, keep_dims=True), sink)
    weights = tl.exp(logits - top)
    total = tl.sum(weights, 2, keep_dims=True) + tl.exp(sink - top)
    return tl.sum(tl.where(is_head, weights / total, 0.0), 1)


@triton.jit
def _victim(
    scores: tl.tensor,
    arrives: tl.tensor,
    is_candidate: tl.tensor,
    member: tl.tensor,
    tie: tl.float32,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a mask of the key to evict, and its row in the team, which is -1 if there is none."""
    least = tl.min(tl.where(is_candidate, scores, _INFINITY))
    ties = is_candidate & (scores <= least * tie)
    is_oldest = ties & (arrives == tl.min(tl.where(ties, arrives, _NEVER)))
    loser = tl.max(tl.where(is_oldest, member, -1))
    return is_oldest & (member == loser), loser
