"""Writes the passes that a stream accepts into its trace."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from explorer.core.recording.recorder import record
from explorer.core.recording.replay import Replayer
from explorer.core.tried import Pass
from explorer.decoders import Decoder
from explorer.record.detail import Detail, Selection
from explorer.record.records import Records
from explorer.text.vocabulary import Detokenizer


class Writer:
    """An engine's recorder. Call `begin` before each pass."""

    def __init__(self, records: Records, replayer: Replayer, detokenizer: Detokenizer) -> None:
        self.records = records
        self.replayer = replayer
        self.detokenizer = detokenizer
        self.begin()

    def begin(
        self, texts: list[str] | None = None, start: int = 0, decoder: Decoder | None = None
    ) -> None:
        """Start a pass's clock. `texts` are those of the tokens from `start`, if known."""
        self._texts = texts
        self._start = start
        self._decoder = decoder
        self._began = time.perf_counter()

    def prepare(self, tried: Pass, selection: Selection | None) -> Callable[[], None]:
        numbers, details = record(self.records.info, tried)
        numbers["generated"] = self._decoder is not None
        numbers["seconds"] = (time.perf_counter() - self._began) / len(numbers)
        tree, _ = tried.branch_of or (tried, 0)
        if tree.first == tried.first:  # a tree's later tokens belong to the same pass
            numbers["starts_pass"][0] = True
            self.replayer.take_snapshot()
        self.records.reserve(len(numbers))
        return partial(self._keep, tried, numbers, details, selection)

    def _keep(
        self, tried: Pass, numbers: np.ndarray, details: dict[int, Detail], cut: Selection | None
    ) -> None:
        if self._texts is None:
            texts = self.detokenizer.texts(tried.tokens)
        else:
            done = tried.first - self._start
            texts = self._texts[done : done + len(numbers)]
            self.detokenizer.follow(tried.tokens)
        if self._decoder:
            used = self.records.info.decoders
            settings = self._decoder.describe()
            if not used or used[-1] != {**settings, "start": used[-1]["start"]}:
                used.append({**settings, "start": tried.first})
        self.replayer.note(tried, details)
        self.records.selection = cut or self.records.selection
        self.records.append(numbers, texts, details)
