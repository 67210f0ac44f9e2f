"""The sample texts as a study of several texts reads them."""

import re

from explorer.app.state.setup import Document
from explorer.bundle import SAMPLES

_PASSAGES = 3  # of each sample
_CHARACTERS = 950  # some 230 tokens: quick to read, and long enough for facts to be planted in


def as_studied(documents: list[Document]) -> list[Document]:
    """Cut each sample into passages, since three texts are too few to tell policies apart."""
    studied = []
    for document in documents:
        studied += _passages(document) if document.name in SAMPLES.values() else [document]
    return studied


def _passages(sample: Document) -> list[Document]:
    """Each begins and ends with a whole word."""
    parts = re.findall(rf"\S.{{{_CHARACTERS}}}\S*", sample.text, re.DOTALL)[:_PASSAGES]
    return [Document(f"{sample.name}, passage {at}", part) for at, part in enumerate(parts, 1)]
