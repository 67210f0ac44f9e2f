"""Marks an answer from 0 to 1."""

import re
import unicodedata

from explorer.studies.copies import UNSPACED
from explorer.studies.layouts import GivenText
from explorer.studies.longbench.metrics import word_f1

_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_LETTER = (
    r"The correct answer is \(([A-D])\)",
    r"The correct answer is ([A-D])",
    r"^\W*([A-D])\W*$",
)


def answer_in(reply: str, given: GivenText) -> str:
    """The part of a reply that is marked."""
    if given.marking != "words":
        return reply.strip()
    return next(reversed(_BOXED.findall(reply)), reply.lstrip().partition("\n")[0])


def mark(answer: str, given: GivenText) -> float:
    if given.marking == "found":
        return sum(each.lower() in answer.lower() for each in given.answers) / len(given.answers)
    if given.marking == "letter":
        found = (re.search(pattern, answer.replace("*", "")) for pattern in _LETTER)
        return float(next((each[1] for each in found if each), "") in given.answers)
    return max(word_f1(_spaced(answer), _spaced(each), None) for each in given.answers)


def _spaced(text: str) -> str:
    """Without the punctuation of any script, and with spaces where a script has none."""
    plain = unicodedata.normalize("NFKC", text)
    bare = "".join(x for x in plain if not unicodedata.category(x).startswith("P"))
    return re.sub(f"[{UNSPACED}]", r" \g<0> ", bare)
