"""Turns the report of a pass into a trace's records, with each head's keys oldest first."""

from collections.abc import Sequence

import numpy as np

from explorer.core.forward import Pass
from explorer.record.detail import Detail
from explorer.record.info import EMPTY, RunInfo

_BLANKS = {"logits": -np.inf, "origins": EMPTY, "positions": EMPTY}  # other arrays pad with 0
Part = tuple[np.ndarray | None, np.ndarray]  # where some [rows, keys] go; None is to every head


def record(info: RunInfo, tried: Pass) -> tuple[np.ndarray, dict[int, Detail]]:
    """The numbers of a pass's tokens, and the details of those attended, by stream index."""
    report, plan = tried.report, tried.outcome.plan
    tables = [_Reported(info, tried, number) for number in range(len(tried.outcome.shown))]

    def by_head(name: str) -> np.ndarray:
        """[tokens, layers, heads]"""
        parts = [(x.heads, x.arrays[name].reshape(len(x.heads), -1)) for x in tables]
        return _joined(parts, info.layers, info.heads).transpose(2, 0, 1)

    numbers = np.zeros(len(tried.tokens), info.number_type())
    numbers["token_id"], numbers["sink_mass"] = tried.tokens, by_head("sink_mass")
    for name in ("loss", "likeliest_ids", "likeliest_probabilities"):
        numbers[name] = report[name]
    for name in ("key_norm", "value_norm"):
        numbers[name] = report[name].transpose(2, 0, 1)
    if "rounding_error" in report:
        numbers["rounding_error"] = report["rounding_error"].transpose(2, 1, 0)
    sizes = plan.cache.sizes(tried.index, tried.held)
    numbers[list(sizes.dtype.names or ())] = sizes

    normalizers, details = by_head("top_logit") - np.log(by_head("top_share"), dtype=float), {}
    scored = max(x.arrays["scores"].shape[1] if "scores" in x.arrays else 0 for x in tables)
    for query, token in enumerate(range(len(numbers))[plan.needs.attended]):
        steps = [x.step(query, token, token >= len(numbers) - scored) for x in tables]
        own = {
            name: _joined(
                [step[name] for step in steps],
                info.layers,
                info.heads if name == "logits" else info.groups,
                _BLANKS.get(name, 0),
            )
            for name in steps[0]
        }
        norms = [own.pop(name) for name in ("key_norms", "value_norms") if name in own]
        details[tried.first + token] = Detail(
            **{"positions": own["origins"]} | own,
            normalizer=normalizers[query].copy(),
            norms=np.stack(norms) if norms else None,
            guesses=tried.guesses,
        )
    return numbers, details


class _Reported:
    """One table's part of a report."""

    def __init__(self, info: RunInfo, tried: Pass, number: int) -> None:
        columns = tried.outcome.shown
        self.arrays = own = {name[1]: x for name, x in tried.report.items() if name[0] == number}
        self._table, self._first, self._tokens = (
            columns[number].table,
            tried.first,
            len(tried.tokens),
        )
        self._is_every_head = len(columns) == len(own["order"]) == 1
        self._rows = self._table.head_rows % len(own["order"])
        self._origins, self._until = (_taken(own[x], own["order"]) for x in ("origins", "until"))
        # Where its heads and groups lie in a record's arrays, once two axes are made into one.
        groups, places = self._table.segments[0].layer.groups, self._table.head_places[:, None]
        self._repeats = info.groups // groups
        self.heads, self._groups = (
            (places * each + np.arange(each)).ravel()
            for each in (info.heads // groups, self._repeats)
        )

    def step(self, query: int, token: int, is_scored: bool) -> dict[str, Part]:
        """The arrays of one token, which is the `query`th of those attended."""
        own, table, rows, index = self.arrays, self._table, self._rows, self._first + token
        seen = (self._origins <= index) & (self._until > token)
        counts, slots = seen.sum(1), np.flatnonzero(seen)
        padding = np.arange(counts.max()) < counts.max() - counts[:, None]
        if is_padded := len(slots) < padding.size:
            slots = np.insert(slots, np.repeat(counts.cumsum() - counts, padding.sum(1)), 0)
        slots = slots.reshape(padding.shape)
        columns, origins = own["order"].take(slots), self._origins.take(slots)

        if len(columns) == 1:
            logits = own["logits"][:, :, query].take(columns[0], 2)
        else:
            groups, heads, queries, width = own["logits"].shape
            starts = (np.arange(groups * heads).reshape(groups, heads, 1) * queries + query) * width
            logits = own["logits"].take(starts + columns[rows, None])
        if is_padded:
            np.copyto(logits, -np.inf, where=padding[rows, None])
        parts: dict[str, Part] = {"logits": (self.heads, logits.reshape(len(self.heads), -1))}

        by_row = {"origins": origins}
        if "ids" in own:
            by_row["positions"] = _taken(own["ids"], columns)
        elif table.rules.reuses_positions or table.start:
            ids = table.rules.position_ids(np.array(index), origins) - table.start
            by_row["positions"] = ids.astype(np.int32)
        if is_scored:
            by_row["stays"] = self._until.take(slots) > token + 1
            by_row["scores"] = np.full(columns.shape, np.nan, np.float32)  # others were cut
            if "scores" in own:
                scores = own["scores"][:, token - self._tokens]
                by_row["scores"] = _taken(scores, columns)
        for name, array in by_row.items():
            if is_padded:
                array[padding] = _BLANKS.get(name, 0)
            if self._is_every_head and name in _BLANKS:
                parts[name] = None, array
            else:
                parts[name] = self._groups, array[rows.repeat(self._repeats)]
        for name in filter(own.__contains__, ("key_norms", "value_norms")):
            norms = _taken(own[name], columns[rows]) * ~padding[rows]
            parts[name] = self._groups, norms.repeat(self._repeats, 0)
        return parts


def _joined(parts: Sequence[Part], layers: int, width: int, blank: float = 0) -> np.ndarray:
    """[layers, `width`, keys], padded in front."""
    (places, first), keys = parts[0], max(part.shape[1] for _, part in parts)
    if places is None:
        return first[None]
    if len(parts) == 1 and (places[1:] > places[:-1]).all():
        return first.reshape(layers, width, keys)
    whole = np.full((layers * width, keys), blank, first.dtype)
    for places, part in parts:
        whole[places, keys - part.shape[1] :] = part
    return whole.reshape(layers, width, keys)


def _taken(by_column: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Some columns of each row. It takes a fifth of the time of `take_along_axis`."""
    return by_column.take(columns + by_column.shape[1] * np.arange(len(columns))[:, None])
