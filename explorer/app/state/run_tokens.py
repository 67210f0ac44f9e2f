"""The tokens of a run: given ones, followed by generated ones as they come."""

from collections.abc import Callable
from dataclasses import dataclass, field

from explorer.core.checked_model import Model
from explorer.core.stream import Stream

CHUNK = 128  # tokens read at a time


@dataclass(eq=False)
class RunTokens:
    ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)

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
