"""Scores and evicts after every token of a pass, in one compiled call.

It serves the policies whose score is `decay * previous + mean attention`, such as H2O and TOVA.
"""

from explorer.core.eviction.scan.check import can_scan
from explorer.core.eviction.scan.keys import Keys
from explorer.core.eviction.scan.op import scan

__all__ = ["Keys", "can_scan", "scan"]
