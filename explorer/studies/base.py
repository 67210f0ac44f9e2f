"""What studies share: their input, their progress, and the form of their results."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.core.policies import Policy
from explorer.core.runtime.model import Model, require_model
from explorer.core.runtime.stream import Stream
from explorer.record.table import write_csv

Text = str | Iterable[int]
# Called with the share of the work that is done. To cancel the study, raise from it.
Progress = Callable[[float], None] | None


class Result(ABC):
    """In a notebook, a result shows as its figure."""

    summary: str  # the finding, and how it was measured

    @abstractmethod
    def to_frame(self) -> pd.DataFrame: ...

    @abstractmethod
    def figure(self) -> Figure: ...

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        write_csv(self.to_frame(), path)

    def __repr__(self) -> str:
        table = self.to_frame().to_string(index=False, max_rows=40, float_format="{:.4g}".format)
        return f"{self.summary}\n{table}"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**self.figure()._repr_mimebundle_(**options), "text/plain": repr(self)}


class Meter:
    """Turns tokens read into calls of `progress`."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0

    def add(self, tokens: int) -> None:
        self._done += tokens
        if self._progress:
            self._progress(min(1.0, self._done / self._total))

    def feed(self, stream: Stream, ids: list[int]) -> Stream:
        for tried in stream.chunks(ids):
            self.add(len(tried.tokens))
        return stream

    def read(self, model: Model, policy: Policy, ids: list[int]) -> Stream:
        """Read a text, keeping the per-token figures only."""
        stream, prompt = Stream(model, policy, memory_mb=0), prompt_length(policy, ids)
        return self.feed(self.feed(stream, ids[:prompt]), ids[prompt:])


def tokens_of(model: Model, text: Text, max_tokens: int | None, least: int = 2) -> list[int]:
    if max_tokens is not None:
        checks.whole("max_tokens", max_tokens, least)
    ids = require_model(model).vocabulary.ids(text)[:max_tokens]
    if len(ids) < least:
        raise ValueError(f"text is too short: it has {len(ids)} tokens, and this needs {least}")
    return ids


def require_policies(policies: Any) -> list[Policy]:
    listed = list(policies) if isinstance(policies, Sequence) else []
    if not listed or not all(isinstance(policy, Policy) for policy in listed):
        raise ValueError(f"policies must be a list of cache policies, not {policies!r}")
    # Not by hashing, since a user's policy may have a list for a field.
    return [policy for at, policy in enumerate(listed) if policy not in listed[:at]]


def labels_of(policies: list[Policy]) -> list[str]:
    """Different policies can have one label, and a table would merge their rows."""
    labels = [policy.label for policy in policies]
    earlier = [labels[:at].count(label) for at, label in enumerate(labels)]
    return [f"{label} #{n + 1}" if n else label for label, n in zip(labels, earlier, strict=True)]


def check_fit(model: Model, policies: list[Policy], tokens: int) -> None:
    """Refuse now what would otherwise fail only when its turn comes."""
    for policy in policies:
        Stream(model, policy, memory_mb=0).check_room(tokens)


def prompt_length(policy: Policy, ids: list[int]) -> int:
    """A policy that compresses its prompt gets the first half of the text as that prompt."""
    return len(ids) // 2 if policy.cuts_prompt else 0


def first_eviction(stream: Stream) -> int | None:
    """The first query that missed a token, if the text has one whose prediction can be scored."""
    first = stream.trace.records.first_eviction
    return first if first and first + 1 < len(stream) else None


def perplexity(losses: np.ndarray) -> float:
    return float(np.exp(losses.mean(dtype=np.float64)))
