from dataclasses import dataclass, replace

from explorer import checks
from explorer.policies.base import Policy, Rules
from explorer.policies.formats import format_named
from explorer.policies.wrapper import Wrapper, wrapped, wrappers
from explorer.settings import knob


@dataclass(frozen=True)
class Quantized(Wrapper):
    """Any policy, with its keys and values rounded and packed as a serving engine does.

    format: a name in formats.py, such as "q8_0", "fp8_e4m3" or "mlx_4bit".
    bits: 8 or 4 in its place, for a plain rounding. With neither, 8.

    A token's rotated key and its value are rounded on arrival, before their own attention.
    """

    summary = "Keys and values are stored rounded."

    bits: int | None = knob(None, "Bits of a plain rounding")
    format: str | None = None

    def __post_init__(self) -> None:
        if self.format is not None and self.bits is not None:
            raise ValueError("give bits or format: not both")
        if isinstance(self.bits, str):  # as in a label
            stored = format_named(self.bits)
        elif self.format is None:
            bits = checks.one_of("bits", 8 if self.bits is None else self.bits, (8, 4))
            stored = format_named(int(bits))
        else:
            stored = format_named(self.format)
        is_plain = stored.name == f"{stored.keys.bits} bits"
        object.__setattr__(self, "bits", stored.keys.bits if is_plain else None)
        object.__setattr__(self, "format", None if is_plain else stored.name)
        super().__post_init__()

    @property
    def label(self) -> str:
        return f"Quantized({self.policy.label}, {self.format or self.bits})"

    @property
    def rules(self) -> Rules:
        return replace(self.policy.rules, format=format_named(self.format or self.bits))


def stored_in(policy: Policy, format: str | None) -> Policy:
    """Return `policy` in a format, or unrounded, whatever it was stored in."""
    bare = wrapped(policy.unwrapped, [x for x in wrappers(policy) if type(x) is not Quantized])
    return Quantized(bare, format=format) if format else bare
