"""The formats in which a cache can be stored. core/cache/storage.py does the rounding."""

from typing import Any, NamedTuple

from explorer import checks


class Code(NamedTuple):
    """How one key or one value is rounded."""

    method: str  # a name in storage.py's `_METHODS`
    bits: int
    turn: int = 0  # the size of a Hadamard rotation that comes first: see `turn_of`
    rounds_queries: bool = False  # the engine rounds the queries as it does these keys

    def turn_of(self, channels: int) -> int:
        """llama.cpp rotates only heads whose size is a multiple of 64."""
        return 0 if channels % 64 else min(self.turn, channels & -channels)

    def misfit(self, channels: int) -> str:
        """What a head's size would have to be, or "" if this one will do."""
        if self.method == "lloyd":
            return "a power of two" * (channels.bit_count() > 1)
        run = {"ggml": 32, "mlx": 64}.get(self.method, 1)
        return f"a multiple of {run}" * bool(channels % run)


class Format(NamedTuple):
    name: str
    keys: Code
    values: Code
    engines: tuple[str, ...]
    summary: str
    spares_ends: bool = False  # the first and last two layers stay in half precision


USUAL = ("q8_0", "q8_0/q5_0", "q5_0", "q4_0")  # that are tried where no engine is named
_LARGEST = 2**30
_GGML = {"q8_0": 8, "q5_0": 5, "q4_0": 4}
_FP8 = Code("fp8", 8)


def _plain(bits: int) -> Format:
    code = Code("plain", bits)
    return Format(f"{bits} bits", code, code, (), f"{bits}-bit integers, with a scale for every 32")


def _ggml(keys: str, values: str) -> Format:
    name = keys if keys == values else f"{keys}/{values}"
    bits = (_GGML[keys], _GGML[values])
    summary = "Rotated, then {}-bit keys and {}-bit values, with a scale for every 32".format(*bits)
    codes = Code("ggml", bits[0], _LARGEST), Code("ggml", bits[1], 64)
    return Format(name, *codes, ("llama.cpp",), summary)


def _turboquant(name: str, keys: int, values: int) -> Format:
    code, how = (_FP8, "float") if keys == 8 else (Code("lloyd", keys), "rotated")
    summary = f"{keys}-bit {how} keys and {values}-bit values, but for the outer layers"
    return Format(f"turboquant_{name}", code, Code("even", values), ("vLLM",), summary, True)


def _mlx(bits: int) -> Format:
    code = Code("mlx", bits)
    summary = f"{bits}-bit integers, with a scale and an offset for every 64"
    return Format(f"mlx_{bits}bit", code, code, ("MLX-LM",), summary)


FORMATS = {
    each.name: each
    for each in (
        *(_ggml(keys, values) for keys in _GGML for values in _GGML),
        Format(
            "fp8_e4m3",
            _FP8._replace(rounds_queries=True),
            _FP8,
            ("vLLM", "SGLang"),
            "8-bit floats with no scale, and so are the queries",
        ),
        *(_turboquant("k8v4", 8, 4), _turboquant("4bit_nc", 4, 4)),
        *(_turboquant("k3v4_nc", 3, 4), _turboquant("3bit_nc", 3, 3)),
        *(_mlx(8), _mlx(4), _plain(8), _plain(4)),
    )
}


def format_named(given: Any, what: str = "format") -> Format:
    """8 and 4 stand for the plain formats, and "q8_0/q8_0" for "q8_0"."""
    name = "/".join(dict.fromkeys(str(given).strip().lower().split("/")))
    name = f"{name} bits" if name.isdecimal() else name
    return FORMATS[checks.one_of(what, name if name in FORMATS else given, FORMATS)]
