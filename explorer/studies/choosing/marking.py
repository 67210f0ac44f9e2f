"""Marks an answer from 0 to 1."""

import re
import unicodedata
from itertools import accumulate
from statistics import fmean

from explorer.studies.choosing import formulas
from explorer.studies.copies import UNSPACED
from explorer.studies.layouts import GivenText
from explorer.studies.longbench.metrics import word_f1

_BOX = "\\boxed{"
_NUMBER = re.compile(r"[-+$]{0,2}\.?\d[\d,./]*")
_PLAIN_WORDS = re.compile(r"[^\W\d_]{2}[\w .,'’-]*")
_STYLE = re.compile(r"\\(text|math)[a-z]*")
_IN_NUMBER = re.compile(r"(?<![\w-])-(?=\d)|(?<=\d)[./](?=\d)")
_LETTER = (
    r"The correct answer is \(([A-D])\)",
    r"The correct answer is ([A-D])",
    r"^\W*([A-D])\W*$",
)


def marked(reply: str, given: GivenText) -> tuple[str, float]:
    """Return the part of a reply that is marked, and its mark."""
    if given.marking in ("all", "any"):
        found = [each.lower() in reply.lower() for each in given.answers]
        return reply.strip(), float(any(found)) if given.marking == "any" else fmean(found)
    if given.marking == "letter":
        letters = (re.search(pattern, reply.strip().replace("*", "")) for pattern in _LETTER)
        return reply.strip(), float(next((x[1] for x in letters if x), "") in given.answers)
    if boxed := _boxed(reply):
        return boxed, float(any(_is_in_box(boxed, each) for each in given.answers))
    line = reply.lstrip().partition("\n")[0]
    overlap = max(_overlap(_words(line), _words(each)) for each in given.answers)
    # A problem that comes alone is worked out over many lines. A text's question is not.
    if overlap < 1 and (not given.text or _NUMBER.fullmatch(line.strip())):
        worked = line if given.text else reply.strip()
        if any(formulas.is_right(worked, each) for each in given.answers if _is_formula(each)):
            return worked, 1.0
    return line, overlap


def _boxed(reply: str) -> str:
    _, box, rest = reply.rpartition(_BOX)
    depths = accumulate((each == "{") - (each == "}") for each in rest * bool(box))
    return rest[: next((at for at, depth in enumerate(depths) if depth < 0), 0)]


def _is_in_box(boxed: str, answer: str) -> bool:
    """Words are compared as words, since as a product of letters "team" would equal "meat"."""
    if _PLAIN_WORDS.fullmatch(answer):
        return _words(_STYLE.sub("", boxed)) == _words(answer)
    return boxed == answer or formulas.is_right(f"{_BOX}{boxed}}}", answer)


def _is_formula(answer: str) -> bool:
    return bool(_NUMBER.fullmatch(answer)) or "\\" in answer


def _overlap(ours: list[str], theirs: list[str]) -> float:
    """LongBench's F1 drops articles, but "A" may be all of an answer."""
    return 1.0 if ours and ours == theirs else word_f1(" ".join(ours), " ".join(theirs), None)


def _words(text: str) -> list[str]:
    """Without the punctuation of any script, unless it is part of a number."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    plain = _IN_NUMBER.sub(lambda sign: f"x{ord(sign[0])}x", plain)
    bare = "".join(x for x in plain if not unicodedata.category(x).startswith("P"))
    return re.sub(f"[{UNSPACED}]", r" \g<0> ", bare).split()
