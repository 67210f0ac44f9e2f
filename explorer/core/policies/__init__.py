"""Cache policies. Listing one in POLICIES puts it in the page, the command line and the tests."""

from explorer.core.policies.base import Policy, PromptPolicy, ScoringPolicy
from explorer.core.policies.dense import Dense
from explorer.core.policies.h2o import H2O
from explorer.core.policies.recompute import Recompute
from explorer.core.policies.sink import Sink
from explorer.core.policies.snapkv import SnapKV
from explorer.core.policies.tova import TOVA
from explorer.core.policies.window import Window

POLICIES: dict[str, type[Policy]] = {
    policy.__name__: policy for policy in (Sink, Window, Dense, Recompute, SnapKV, H2O, TOVA)
}

__all__ = ["POLICIES", "Policy", "PromptPolicy", "ScoringPolicy"]
