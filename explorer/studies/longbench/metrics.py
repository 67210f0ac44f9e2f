"""Each metric scores a prediction against one reference, from 0 to 1, as LongBench's own does."""

import re
import string
from collections import Counter
from difflib import SequenceMatcher

from rouge import Rouge

Classes = list[str] | None
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def word_f1(prediction: str, reference: str, _: Classes) -> float:
    ours, theirs = _words(prediction), _words(reference)
    shared = (ours & theirs).total()
    return 2 * shared / (ours.total() + theirs.total()) if shared else 0.0


def rouge_l(prediction: str, reference: str, _: Classes) -> float:
    try:
        return float(Rouge(["rouge-l"]).get_scores(prediction, reference)[0]["rouge-l"]["f"])
    except (ValueError, RecursionError):  # an empty text, or a sentence of a thousand words
        return 0.0


def classification(prediction: str, reference: str, classes: Classes) -> float:
    """A class whose name is part of the right one's does not count as a second guess.

    LongBench's script overlooks the class that follows each such one, and so does this.
    """
    guesses, excused = [], False
    for name in (name for name in classes or [] if name in prediction):
        excused = not excused and name != reference and name in reference
        if not excused:
            guesses.append(name)
    return 1 / len(guesses) if reference in guesses else 0.0


def same_number(prediction: str, reference: str, _: Classes) -> float:
    numbers, wanted = re.findall(r"\d+", prediction), re.findall(r"\d+", reference)
    return numbers.count(wanted[0]) / len(numbers) if numbers and wanted else 0.0


def code_similarity(prediction: str, reference: str, _: Classes) -> float:
    lines = prediction.lstrip("\n").split("\n")
    code = (line for line in lines if not any(mark in line for mark in ("`", "#", "//")))
    return round(100 * SequenceMatcher(None, next(code, ""), reference).ratio()) / 100


def _words(text: str) -> Counter[str]:
    bare = text.lower().translate(_NO_PUNCTUATION)
    return Counter(re.sub(r"\b(?:the|an?)\b", " ", bare).split())
