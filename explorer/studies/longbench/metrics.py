"""Each metric scores a prediction against one reference, from 0 to 1."""

import re
import string
from collections import Counter

try:
    from rapidfuzz import fuzz
    from rouge_score.rouge_scorer import RougeScorer
except ImportError as error:
    raise ValueError(
        "LongBench's scores need the longbench extra: pip install rapidfuzz rouge-score"
    ) from error

Classes = list[str] | None
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def word_f1(prediction: str, reference: str, _: Classes) -> float:
    ours, theirs = _words(prediction), _words(reference)
    shared = (ours & theirs).total()
    return 2 * shared / (ours.total() + theirs.total()) if shared else 0.0


def rouge_l(prediction: str, reference: str, _: Classes) -> float:
    return float(RougeScorer(["rougeL"]).score(reference, prediction)["rougeL"].fmeasure)


def classification(prediction: str, reference: str, classes: Classes) -> float:
    # A class whose name is part of the right one's does not count as a second guess.
    named = [c for c in classes or [] if c in prediction and (c == reference or c not in reference)]
    return 1 / len(named) if reference in named else 0.0


def same_number(prediction: str, reference: str, _: Classes) -> float:
    numbers, wanted = re.findall(r"\d+", prediction), re.findall(r"\d+", reference)
    return numbers.count(wanted[0]) / len(numbers) if numbers and wanted else 0.0


def code_similarity(prediction: str, reference: str, _: Classes) -> float:
    lines = prediction.lstrip("\n").split("\n")
    code = (line for line in lines if not any(mark in line for mark in ("`", "#", "//")))
    return fuzz.ratio(next(code, ""), reference) / 100


def _words(text: str) -> Counter[str]:
    words = text.lower().translate(_NO_PUNCTUATION).split()
    return Counter(word for word in words if word not in ("a", "an", "the"))
