"""The tokens of a run: given ones, followed by generated ones as they come."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from explorer.core.checked_model import Model
from explorer.core.stream import Stream

CHUNK = 128  # tokens read at a time
Turns = list[tuple[int, int]]  # the stream index at which each `Speaker` begins


@dataclass(eq=False)
class RunTokens:
    ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    turns: Turns = field(default_factory=list)  # of a chat that is read from a file

    def add(self, model: Model, text: str, starts_stream: bool = False) -> "RunTokens":
        ids, texts = model.vocabulary.encode(text, starts_stream)
        self.texts += texts
        self.ids += ids
        return self

    def read_on(self, stream: Stream, end: int, checkpoint: Callable[[], None]) -> None:
        """One pass of a feed that ends before token `end`. `checkpoint` may abandon it."""
        chunks = stream.chunks(self.ids[len(stream) : end], self.texts[len(stream) : end])
        stream.engine.checkpoint = checkpoint
        try:
            next(chunks)
        finally:
            stream.engine.checkpoint = None


def tokens_spelling(ends: np.ndarray, start: int, end: int) -> slice:
    """Return the tokens of the characters from `start` to before `end`, given where each ends."""
    first = int(ends.searchsorted(start)) + (start in ends)
    return slice(first, int(ends.searchsorted(end)) + 1)
