from dataclasses import dataclass, replace

from explorer.policies.base import Rules
from explorer.policies.wrapper import Wrapper
from explorer.settings import knob

BITS = (8, 4)


@dataclass(frozen=True)
class Quantized(Wrapper):
    """Any policy, with its keys and values stored in 8 or 4 bits a channel.

    A token's rotated key and its value are rounded on arrival, before their own attention. See
    core/cache/storage.py for the format.
    """

    summary = "Keys and values are stored rounded."

    bits: int = knob(8, "Bits that a channel is stored in", choices=BITS)

    @property
    def rules(self) -> Rules:
        return replace(self.policy.rules, bits=self.bits)
