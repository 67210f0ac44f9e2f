"""Cache policies. Listing one in POLICIES puts it in the page, the command line and the tests."""

import inspect

from explorer.policies.adakv import AdaKV, Adaptive
from explorer.policies.base import DEFINED, Policy
from explorer.policies.dense import Dense
from explorer.policies.duo import DuoAttention
from explorer.policies.expected import ExpectedAttention
from explorer.policies.h2o import H2O
from explorer.policies.keydiff import KeyDiff
from explorer.policies.knockout import Knockout
from explorer.policies.knorm import Knorm
from explorer.policies.kvzip import KVzip
from explorer.policies.per_head import PerHead
from explorer.policies.pinned import Pinned
from explorer.policies.pyramid import Pyramid, PyramidKV
from explorer.policies.quantized import Quantized
from explorer.policies.recompute import Recompute
from explorer.policies.rkv import RKV
from explorer.policies.scorer import Scorer
from explorer.policies.shifted import Shifted
from explorer.policies.sink import Sink
from explorer.policies.snapkv import SnapKV
from explorer.policies.tova import TOVA
from explorer.policies.triattention import TriAttention
from explorer.policies.window import Window

POLICIES: dict[str, type[Policy]] = {
    policy.__name__: policy
    for policy in (
        *(Sink, Window, Dense, Recompute),
        *(H2O, TOVA),
        *(RKV, TriAttention),
        *(SnapKV, PyramidKV, AdaKV, Knorm, KeyDiff, ExpectedAttention, KVzip),
        DuoAttention,
    )
}
WRAPPERS: dict[str, type[Policy]] = {
    kind.__name__: kind for kind in (Quantized, Pyramid, Adaptive, Shifted, Pinned, Knockout)
}

__all__ = ["POLICIES", "PerHead", "Policy", "Scorer"]


def name_of(kind: type[Policy]) -> str:
    """Return a class's name in the page. A user's does not hide a built-in one of that name."""
    name = kind.__name__
    return f"{name} (yours)" if name in POLICIES and not kind.is_built_in() else name


def is_slow(kind: type[Policy]) -> bool:
    """Whether it is too slow to read whole texts, unless that is asked for."""
    return issubclass(kind, Recompute)


def available() -> dict[str, type[Policy]]:
    """Return by name the built-in policies, then the newest definition of each of the user's."""
    own = (kind for kind in list(DEFINED.values()) if not inspect.isabstract(kind))
    return POLICIES | {name_of(kind): kind for kind in own}
