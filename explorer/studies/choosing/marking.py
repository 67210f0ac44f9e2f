"""Marks an answer from 0 to 1."""

import re
import unicodedata
from itertools import accumulate

from explorer.studies.copies import UNSPACED
from explorer.studies.layouts import GivenText
from explorer.studies.longbench.metrics import word_f1

_BOX = "\\boxed{"
_LAYOUT = re.compile(r"\s|\$|\\(left|right|text|[,;!])|(?<=\\)[dt](?=frac)|(?<=\d),(?=\d{3})")
_IN_NUMBER = re.compile(r"(?<![\w-])-(?=\d)|(?<=\d)[./](?=\d)")
_LETTER = (
    r"The correct answer is \(([A-D])\)",
    r"The correct answer is ([A-D])",
    r"^\W*([A-D])\W*$",
)


def marked(reply: str, given: GivenText) -> tuple[str, float]:
    """Return the part of a reply that is marked, and its mark."""
    if given.marking == "found":
        found = sum(each.lower() in reply.lower() for each in given.answers)
        return reply.strip(), found / len(given.answers)
    if given.marking == "letter":
        letters = (re.search(pattern, reply.strip().replace("*", "")) for pattern in _LETTER)
        return reply.strip(), float(next((x[1] for x in letters if x), "") in given.answers)
    if boxed := _boxed(reply):
        return boxed, float(_formula(boxed) in map(_formula, given.answers))
    line = reply.lstrip().partition("\n")[0]
    return line, max(_overlap(_words(line), _words(each)) for each in given.answers)


def _boxed(reply: str) -> str:
    _, box, rest = reply.rpartition(_BOX)
    depths = accumulate((each == "{") - (each == "}") for each in rest * bool(box))
    return rest[: next((at for at, depth in enumerate(depths) if depth < 0), 0)]


def _formula(text: str) -> str:
    """Without what only changes its looks."""
    return _LAYOUT.sub("", _boxed(text) or text).strip("{}.").casefold()


def _overlap(ours: list[str], theirs: list[str]) -> float:
    """LongBench's F1 drops articles, but "A" may be all of an answer."""
    return 1.0 if ours and ours == theirs else word_f1(" ".join(ours), " ".join(theirs), None)


def _words(text: str) -> list[str]:
    """Without the punctuation of any script, unless it is part of a number."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    plain = _IN_NUMBER.sub(lambda sign: f"x{ord(sign[0])}x", plain)
    bare = "".join(x for x in plain if not unicodedata.category(x).startswith("P"))
    return re.sub(f"[{UNSPACED}]", r" \g<0> ", bare).split()
