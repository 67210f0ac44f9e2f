"""The formats in which a cache can be stored. core/cache/rounding.py does the rounding."""

from typing import Any, NamedTuple

from explorer import checks


class Code(NamedTuple):
    """How one key or one value is rounded."""

    method: str  # a name in `METHODS` of core/cache/rounding.py
    bits: int
    hadamard: int = 0  # the largest size of a Hadamard rotation that comes first; 0 is none
    rounds_queries: bool = False  # the engine rounds the queries as it does these keys

    def hadamard_size(self, channels: int) -> int:
        """Return how many channels are rotated together, or 0 if none are."""
        if channels % 64:  # llama.cpp rotates only heads whose size is a multiple of 64
            return 0
        largest_power_of_two = channels & -channels  # that divides them
        return min(self.hadamard, largest_power_of_two)

    def misfit(self, channels: int) -> str:
        """Return what a head's size would have to be, or "" if this one will do."""
        if self.method == "lloyd" and channels.bit_count() > 1:
            return "a power of two"
        block = {"ggml": 32, "mlx": 64}.get(self.method, 1)
        return f"a multiple of {block}" if channels % block else ""


class Format(NamedTuple):
    name: str
    keys: Code
    values: Code
    engines: tuple[str, ...]  # the serving engines that have it
    summary: str
    spares_ends: bool = False  # the first and last two layers stay in half precision


USUAL = ("q8_0", "q8_0/q5_0", "q5_0", "q4_0")  # the formats that are tried if no engine is named
_ANY_SIZE = 2**30
_GGML_BITS = {"q8_0": 8, "q5_0": 5, "q4_0": 4}
_FP8 = Code("fp8", 8)


def _plain(bits: int) -> Format:
    return Format(
        name=f"{bits} bits",
        keys=Code("plain", bits),
        values=Code("plain", bits),
        engines=(),
        summary=f"{bits}-bit integers, with a scale for every 32",
    )


def _ggml(key_type: str, value_type: str) -> Format:
    key_bits = _GGML_BITS[key_type]
    value_bits = _GGML_BITS[value_type]
    both = f"{key_bits}-bit keys and {value_bits}-bit values"
    return Format(
        name=key_type if key_type == value_type else f"{key_type}/{value_type}",
        keys=Code("ggml", key_bits, hadamard=_ANY_SIZE),
        values=Code("ggml", value_bits, hadamard=64),
        engines=("llama.cpp",),
        summary=f"Rotated, then {both}, with a scale for every 32",
    )


def _turboquant(name: str, key_bits: int, value_bits: int) -> Format:
    how = "float" if key_bits == 8 else "rotated"
    both = f"{key_bits}-bit {how} keys and {value_bits}-bit values"
    return Format(
        name=f"turboquant_{name}",
        keys=_FP8 if key_bits == 8 else Code("lloyd", key_bits),
        values=Code("even", value_bits),
        engines=("vLLM",),
        summary=f"{both}, but for the outer layers",
        spares_ends=True,
    )


def _mlx(bits: int) -> Format:
    return Format(
        name=f"mlx_{bits}bit",
        keys=Code("mlx", bits),
        values=Code("mlx", bits),
        engines=("MLX-LM",),
        summary=f"{bits}-bit integers, with a scale and an offset for every 64",
    )


FORMATS = {
    each.name: each
    for each in (
        *(_ggml(key_type, value_type) for key_type in _GGML_BITS for value_type in _GGML_BITS),
        Format(
            name="fp8_e4m3",
            keys=_FP8._replace(rounds_queries=True),
            values=_FP8,
            engines=("vLLM", "SGLang"),
            summary="8-bit floats with no scale, and so are the queries",
        ),
        _turboquant("k8v4", key_bits=8, value_bits=4),
        _turboquant("4bit_nc", key_bits=4, value_bits=4),
        _turboquant("k3v4_nc", key_bits=3, value_bits=4),
        _turboquant("3bit_nc", key_bits=3, value_bits=3),
        _mlx(8),
        _mlx(4),
        _plain(8),
        _plain(4),
    )
}


def format_named(given: Any, what: str = "format") -> Format:
    """Return the format of a name. 8 and 4 are the plain ones, and "q8_0/q8_0" is "q8_0"."""
    name = "/".join(dict.fromkeys(str(given).strip().lower().split("/")))
    name = f"{name} bits" if name.isdecimal() else name
    return FORMATS[checks.one_of(what, name if name in FORMATS else given, FORMATS)]
