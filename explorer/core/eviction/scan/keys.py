"""What the scan is told about the keys."""

from typing import NamedTuple

from torch import Tensor

# Scores that exceed the lowest by no more than rounding tie with it. Otherwise the way in which a
# text is cut into passes would choose between keys that are worth the same.
TIE = 1 + 2**-19


class Keys(NamedTuple):
    """Each field is [rows, columns]. A row is one key-value head, and its columns are in no order.

    Tokens are counted from the first of the pass.
    """

    arrives: Tensor
    """int64: the token that first sees the key. It is negative for keys of earlier passes, smaller
    for older keys, and unique among a row's keys."""
    expiry: Tensor
    """int64: only tokens before this one may see the key. It is 0 in a free place, and tokens + 1
    if the key may outlast the pass."""
    opens: Tensor
    """int64: the first token after which the key may be evicted by its score."""
    is_pinned: Tensor
    """bool: the key takes its share of the softmax, but is never scored, counted or evicted."""
    scores: Tensor
    """float32: the scores before the pass, which are not negative. A new key's is 0."""
