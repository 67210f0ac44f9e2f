"""Turns the report of a pass into a trace's records, with each head's keys oldest first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from explorer.core.tried import Pass
from explorer.record.detail import Detail
from explorer.record.info import EMPTY, RunInfo

_BLANKS = {"logits": -np.inf, "origins": EMPTY, "positions": EMPTY}  # other arrays pad with 0


class _Part(NamedTuple):
    """Some heads of an array of [layers × heads or groups, keys]."""

    heads: np.ndarray | None  # their indices in that array; None says that one stands for all
    values: np.ndarray


def record(info: RunInfo, tried: Pass) -> tuple[np.ndarray, dict[int, Detail]]:
    """Return the numbers of a pass's tokens, and by stream index the details of those attended."""
    report = tried.report
    plan = tried.outcome.plan
    tables = [_Reported(info, tried, number) for number in range(len(tried.outcome.shown))]

    def by_head(name: str) -> np.ndarray:
        """[tokens, layers, heads]"""
        parts = [_Part(x.heads, x.arrays[name].reshape(len(x.heads), -1)) for x in tables]
        return _joined(parts, info.layers, info.heads).transpose(2, 0, 1)

    numbers = np.zeros(len(tried.tokens), info.number_type())
    numbers["token_id"] = tried.tokens
    numbers["sink_mass"] = by_head("sink_mass")
    for name in ("loss", "likeliest_ids", "likeliest_probabilities"):
        numbers[name] = report[name]
    for name in ("key_norm", "value_norm"):
        numbers[name] = report[name].transpose(2, 0, 1)
    if "rounding_error" in report:
        numbers["rounding_error"] = report["rounding_error"].transpose(2, 1, 0)
    sizes = tried.sizes
    numbers[list(sizes.dtype.names or ())] = sizes

    normalizers = by_head("top_logit") - np.log(by_head("top_share"), dtype=float)
    first_scored = len(numbers) - max(table.scored_tokens for table in tables)
    details = {}
    for query, token in enumerate(range(len(numbers))[plan.needs.attended]):
        steps = [table.step(query, token, token >= first_scored) for table in tables]
        arrays = {}
        for name in steps[0]:
            heads = info.heads if name == "logits" else info.groups
            parts = [step[name] for step in steps]
            arrays[name] = _joined(parts, info.layers, heads, _BLANKS.get(name, 0))
        norms = [arrays.pop(name) for name in ("key_norms", "value_norms") if name in arrays]
        arrays.setdefault("positions", arrays["origins"])
        details[tried.first + token] = Detail(
            **arrays,
            normalizer=normalizers[query].copy(),
            norms=np.stack(norms) if norms else None,
            guesses=tried.guesses,
        )
    return numbers, details


class _Reported:
    """One table's part of a report."""

    def __init__(self, info: RunInfo, tried: Pass, number: int) -> None:
        self.arrays = {name[1]: x for name, x in tried.report.items() if name[0] == number}
        self.scored_tokens = self.arrays["scores"].shape[1] if "scores" in self.arrays else 0
        decision = tried.outcome.shown[number]
        self._retention = retention = decision.columns.retention
        self._is_scored = decision.is_scored
        self._first = tried.first
        self._tokens = len(tried.tokens)

        # Each row's columns from the oldest key to the newest, after the free ones.
        self._order = self.arrays["origins"].argsort()
        self._origins = _taken(self.arrays["origins"], self._order)
        self._until = _taken(self.arrays["until"], self._order)
        self._is_every_head = len(tried.outcome.shown) == len(self._order) == 1

        # For each key-value head that reads the table: its row, and its index in [layers × groups].
        layers, stores = np.array(decision.columns.table.readers).T
        groups = retention.layer.groups
        self._rows = retention.head_rows[stores].ravel() % len(self._order)
        indices = (layers[:, None] * groups + np.arange(groups)).ravel()
        self._repeats = info.groups // groups
        self.heads = _spread(indices, info.heads // groups)
        self._groups = _spread(indices, self._repeats)

    def step(self, query: int, token: int, is_scored: bool) -> dict[str, _Part]:
        """Return the arrays of one token, which is the `query`th of those attended."""
        index = self._first + token
        seen, padding = self._seen_by(index, token)
        is_padded = padding.any()
        columns = self._order.take(seen)
        origins = self._origins.take(seen)
        rows = self._rows

        logits = self._logits(query, columns)
        if is_padded:
            np.copyto(logits, -np.inf, where=padding[rows, None])
        parts = {"logits": _Part(self.heads, logits.reshape(len(self.heads), -1))}

        by_row = {"origins": origins}
        numbering = self._retention.spec.numbering
        if "ids" in self.arrays:
            by_row["positions"] = _taken(self.arrays["ids"], columns)
        elif numbering.is_bounded or self._retention.start:
            ids = numbering.ids(np.array(index), origins) - self._retention.start
            by_row["positions"] = ids.astype(np.int32)
        if is_scored:
            by_row["stays"] = self._until.take(seen) > token + 1
            by_row["scores"] = self._scores(token, columns)
        for name, array in by_row.items():
            if is_padded:
                array[padding] = _BLANKS.get(name, 0)
            if self._is_every_head and name in _BLANKS:
                parts[name] = _Part(None, array)
            else:
                parts[name] = _Part(self._groups, array[rows.repeat(self._repeats)])

        for name in ("key_norms", "value_norms"):
            if name in self.arrays:
                norms = np.where(padding[rows], 0, _taken(self.arrays[name], columns[rows]))
                parts[name] = _Part(self._groups, norms.repeat(self._repeats, 0))
        return parts

    def _seen_by(self, index: int, token: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a query's keys as flat indices into `_order`, and where those are padding.

        Both are [rows, keys]. A row that holds fewer keys than others is padded in front.
        """
        is_seen = (self._origins <= index) & (self._until > token)
        counts = is_seen.sum(1)
        padding = np.arange(counts.max()) < counts.max() - counts[:, None]
        seen = np.flatnonzero(is_seen)
        if len(seen) == padding.size:
            return seen.reshape(padding.shape), padding
        padded = np.zeros(padding.shape, seen.dtype)
        padded[~padding] = seen
        return padded, padding

    def _logits(self, query: int, columns: np.ndarray) -> np.ndarray:
        """Return [key-value heads, heads of a group, keys], given each row's `columns`."""
        logits = self.arrays["logits"]
        if len(columns) == 1:
            return logits[:, :, query].take(columns[0], 2)
        groups, heads, queries, width = logits.shape
        starts = (np.arange(groups * heads).reshape(groups, heads, 1) * queries + query) * width
        return logits.take(starts + columns[self._rows, None])

    def _scores(self, token: int, columns: np.ndarray) -> np.ndarray:
        """Return [rows, keys], with NaN for the layers that were not scored in this pass."""
        if "scores" not in self.arrays or self._is_scored is None:
            return np.full(columns.shape, np.nan, np.float32)
        scores = _taken(self.arrays["scores"][:, token - self._tokens], columns)
        scores[~self._is_scored] = np.nan
        return scores


def _spread(indices: np.ndarray, repeats: int) -> np.ndarray:
    """Return where the entries at `indices` lie once each entry of their array is repeated."""
    return (indices[:, None] * repeats + np.arange(repeats)).ravel()


def _joined(parts: Sequence[_Part], layers: int, heads: int, blank: float = 0) -> np.ndarray:
    """Return [layers, heads, keys], padded in front."""
    first = parts[0]
    keys = max(part.values.shape[1] for part in parts)
    if first.heads is None:
        return first.values[None]
    if len(parts) == 1 and (first.heads[1:] > first.heads[:-1]).all():
        return first.values.reshape(layers, heads, keys)
    whole = np.full((layers * heads, keys), blank, first.values.dtype)
    for part in parts:
        whole[part.heads, keys - part.values.shape[1] :] = part.values
    return whole.reshape(layers, heads, keys)


def _taken(by_column: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return some columns of each row. It takes a fifth of the time of `take_along_axis`."""
    return by_column.take(columns + by_column.shape[1] * np.arange(len(columns))[:, None])
