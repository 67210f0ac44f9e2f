"""Numbers as people type them. What could be read in two ways is refused."""

import re

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,_'’\s]\d{3})+", re.ASCII)
_SPACES = str.maketrans("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}−", "   -")


def whole(name: str, typed: str | float) -> int:
    text = str(typed).translate(_SPACES).strip()
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[^\d+-]", "", text)
    if not re.fullmatch(r"[+-]?\d{1,18}", text):
        raise ValueError(f"{name} must be a whole number, such as 16 or 1,000, not “{text}”")
    return int(text)


def real(name: str, typed: str | float) -> float:
    text = str(typed).translate(_SPACES).strip()
    if "," in text and _GROUPED.fullmatch(text):
        raise ValueError(f"{name}: “{text}” can be read in two ways; leave out the comma")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{name} must be a number, such as 0.5, not “{text}”") from None


def wholes(name: str, text: str) -> list[int]:
    # After a comma, "024" can only be the end of a number, and "128" may well be the next one.
    if unclear := re.search(r"\d+[,\s]0\d\d\b|(?<![\d,])\d,\d{3}(?![\d])(?!,\d)", text):
        raise ValueError(
            f"{name}: “{unclear[0]}” can be read in two ways. Write one number with digits alone, "
            "and put a comma and a space between two"
        )
    parts = [part for part in re.split(r"[,;\s]+", text) if part]
    if not parts or not all(re.fullmatch(r"[0-9]{1,4}", part) for part in parts):
        raise ValueError(f"{name} must be whole numbers below 10000, such as 16, 32, 64")
    return [int(part) for part in parts]


def percentages(name: str, text: str) -> list[float]:
    """Return the shares of 1 that a text such as "0, 50%, 100" lists."""
    parts = [part for part in re.split(r"[,;%\s]+", text) if part]
    if not parts or not all(re.fullmatch(r"[0-9]{1,2}|100", part) for part in parts):
        raise ValueError(f"{name} must be whole numbers from 0 to 100, such as 0, 50, 100")
    return [int(part) / 100 for part in parts]


def megabytes(name: str, text: str) -> list[float]:
    """Such as "0.5, 2 MB, 1 GB"."""
    if unclear := re.search(r"\d+,\d+|\d+\s0\d\d", text):
        raise ValueError(
            f"{name}: “{unclear[0]}” can be read in two ways. Write 1.5 or 1500 for one number, "
            "and a comma and a space between two"
        )
    size = r"(\d*\.?\d+)\s*([kmg]b|)(?:[,;\s]+|$)"
    if not re.fullmatch(f"(?>{size})+", text := text.translate(_SPACES).strip().lower()):
        raise ValueError(f"{name} must be numbers, such as 8, or 4, 8, 16")
    scales = {"kb": 1e-3, "mb": 1, "": 1, "gb": 1e3}
    sizes = [float(number) * scales[unit] for number, unit in re.findall(size, text)]
    if min(sizes) < 1e-6:
        raise ValueError(f"{name} must be above 0, not “{text}”")
    return sizes


def indices(name: str, text: str) -> list[int]:
    """Such as "0-3, 17"."""
    span = r"\b([0-9]{1,4})\s*[-–]\s*([0-9]{1,4})\b"
    ends = [sorted(map(int, pair)) for pair in re.findall(span, text)]
    firsts = wholes(name, re.sub(span, r"\1", text))
    return sorted({*firsts, *(at for low, high in ends for at in range(low, high + 1))})
