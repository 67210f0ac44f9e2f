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
# A name or a title has a word, and no sign of a formula.
_PHRASE = re.compile(r"(?!.*([\\^+=*<>{|]|\w\())(.*\W)?[^\W\d_]{3}.*")
_QUANTITY = re.compile(rf"{_NUMBER.pattern}( [^\W\d_]+)+")
# A date, a range or an id would be worked out as a difference or a quotient.
_CODE = re.compile(r"[A-Z\d]+([-–:][A-Z\d]+)+|\d+([./]\d+){2,}\.?")
# LaTeX, a power, or numbers in brackets, as in a point or an interval.
_FORMULA = re.compile(r"[\\^]|^[(\[][-\d., /]+[)\]]$")
_DASH_IN_NUMBER = re.compile(r"(?<=\d)(–|--)(?=\d)")
_STYLE = re.compile(r"\\(text|math)[a-z]*")
_IN_NUMBER = re.compile(r"(?<![\w-])-(?=\d)|(?<=\d)[-./:](?=\d)")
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
    return max((_unboxed(reply, each, given) for each in given.answers), key=lambda mark: mark[1])


def _unboxed(reply: str, answer: str, given: GivenText) -> tuple[str, float]:
    # A problem that comes alone is worked out over many lines. A text's question is not.
    if _is_formula(answer) and not given.text:
        worked = reply.strip()
        return worked, float(worked == answer or formulas.is_right(worked, answer))
    line = reply.lstrip().partition("\n")[0]
    overlap = _overlap(_words(line), _words(answer))
    if overlap < 1 and _is_formula(answer) and _is_number(line.strip()):
        return line, 1.0 if formulas.is_right(line, answer) else overlap
    return line, overlap


def _boxed(reply: str) -> str:
    _, box, rest = reply.replace("\\boxed {", _BOX).rpartition(_BOX)
    depths = accumulate((each == "{") - (each == "}") for each in rest * bool(box))
    return rest[: next((at for at, depth in enumerate(depths) if depth < 0), 0)]


def _is_in_box(boxed: str, answer: str) -> bool:
    """Words are compared as words, since as a product of letters "team" would equal "meat"."""
    lacks_only_unit = _QUANTITY.fullmatch(answer) and _is_number(boxed)
    if any(x.fullmatch(answer) for x in (_PLAIN_WORDS, _PHRASE, _CODE)) and not lacks_only_unit:
        return _words(_STYLE.sub("", boxed)) == _words(answer)
    return boxed == answer or formulas.is_right(f"{_BOX}{boxed}}}", answer)


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) and not _CODE.fullmatch(text)


def _is_formula(answer: str) -> bool:
    return _is_number(answer) or bool(_FORMULA.search(answer))


def _overlap(ours: list[str], theirs: list[str]) -> float:
    """LongBench's F1 drops articles, but "A" may be all of an answer."""
    return 1.0 if ours and ours == theirs else word_f1(" ".join(ours), " ".join(theirs), None)


def _words(text: str) -> list[str]:
    """Without the punctuation of any script, unless it is part of a number."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    plain = _DASH_IN_NUMBER.sub("-", plain)
    plain = _IN_NUMBER.sub(lambda sign: f"x{ord(sign[0])}x", plain)
    bare = "".join(x for x in plain if not unicodedata.category(x).startswith("P"))
    return re.sub(f"[{UNSPACED}]", r" \g<0> ", bare).split()
