"""Several policies on one text: the main experiment of the StreamingLLM paper."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.core.policies import Dense, Policy, Recompute, Sink, Window
from explorer.core.runtime.model import Model
from explorer.core.runtime.stream import Stream
from explorer.plots.compare import comparison_figure
from explorer.studies import base


@dataclass(repr=False, eq=False)
class Comparison(base.Result):
    summary: str
    tokens: pd.DataFrame  # policy, token, loss, cache_bytes, seconds: a row per predicted token
    _table: pd.DataFrame
    _first_scored: int
    _evictions: list[int]
    _trained_length: int | None

    def to_frame(self) -> pd.DataFrame:
        """One row per policy."""
        return self._table.copy()

    def figure(self) -> Figure:
        return comparison_figure(
            self.tokens, self._first_scored, self._evictions, self._trained_length
        )


@checks.known_keywords
def compare(
    model: Model,
    text: base.Text,
    policies: Sequence[Policy] = (Dense(), Window(256), Recompute(256), Sink(4, 252)),
    *,
    max_tokens: int | None = None,
    recompute_samples: int = 48,
    progress: base.Progress = None,
) -> Comparison:
    """Score all policies on the same tokens: those after the latest of their first evictions.

    Recompute scores `recompute_samples` evenly spaced tokens only. Its `perplexity` is then NaN,
    and `perplexity_on_sample` has every policy's on just those tokens.
    """
    ids, policies = base.tokens_of(model, text, max_tokens), base.require_policies(policies)
    checks.whole("recompute_samples", recompute_samples, 1)
    base.check_fit(model, policies, len(ids))
    labels, windows = base.labels_of(policies), [policy.unwrapped.rereads for policy in policies]
    samples = min(recompute_samples, len(ids) - 1)
    meter = base.Meter(
        progress, sum(samples * window if window else len(ids) for window in windows)
    )

    whole, starts = {}, []
    for policy, label, window in zip(policies, labels, windows, strict=True):
        if window:
            starts.append(window + 1 if window + 2 < len(ids) else None)
        else:
            whole[label], start = _whole(model, policy, ids, meter)
            starts.append(start)
    evictions = sorted({start for start in starts if start})
    first = max(evictions, default=0) + 1
    sample = np.unique(np.linspace(first, len(ids) - 1, recompute_samples).round().astype(int))

    frames, rows = [], []
    for policy, label, window in zip(policies, labels, windows, strict=True):
        frame = _sampled(model, policy, window, ids, sample, meter) if window else whole[label]
        frames.append(frame.assign(policy=label))
        scored = frame[frame["token"] >= first]
        losses, complete = scored["loss"].to_numpy(), len(scored) == len(ids) - first
        rows.append(
            {
                "policy": label,
                "scored_tokens": len(scored),
                "loss": losses.mean() if complete else np.nan,
                "perplexity": base.perplexity(losses) if complete else np.nan,
                "perplexity_on_sample": base.perplexity(losses[scored["token"].isin(sample)]),
                "cache_bytes": frame["cache_bytes"].max(),
                "ms_per_token": 1000 * scored["seconds"].mean(),
            }
        )
    table, summary = pd.DataFrame(rows), _summary(policies, first, len(ids), len(sample))
    roomy = [
        name for name, p, at in zip(labels, policies, starts, strict=True) if p.size and not at
    ]
    if evictions and roomy:
        summary += f" Nothing of this text is evicted by {', '.join(roomy)}."
    ranked = table.dropna().sort_values("perplexity")
    if len(ranked):
        scores = (f"{row.policy} {row.perplexity:.1f}" for row in ranked.itertuples())
        summary = f"Perplexity: {', '.join(scores)}. {summary}"
    if not any(windows):
        table = table.drop(columns="perplexity_on_sample")
    tokens = pd.concat(frames, ignore_index=True)
    return Comparison(summary, tokens, table, first, evictions, model.trained_length)


def _whole(
    model: Model, policy: Policy, ids: list[int], meter: base.Meter
) -> tuple[pd.DataFrame, int | None]:
    """A row per predicted token, and the first eviction."""
    stream = meter.read(model, policy, ids)
    costs = {name: stream.trace.records.numbers[name][:-1] for name in ("cache_bytes", "seconds")}
    frame = pd.DataFrame({"token": np.arange(1, len(ids)), "loss": stream.nll, **costs})
    return frame, base.first_eviction(stream)


def _sampled(
    model: Model, policy: Policy, window: int, ids: list[int], sample: np.ndarray, meter: base.Meter
) -> pd.DataFrame:
    rows = []
    for token in sample.tolist():
        began, stream = time.perf_counter(), Stream(model, policy, memory_mb=0)
        context = ids[max(0, token - 1 - window) : token]
        logits = meter.feed(stream, context).logits.astype(np.float64)
        loss = np.logaddexp.reduce(logits) - logits[ids[token]]
        rows.append((token, loss, stream.last.cache_bytes, time.perf_counter() - began))
    return pd.DataFrame(rows, columns=["token", "loss", "cache_bytes", "seconds"])


def _summary(policies: list[Policy], first: int, length: int, samples: int) -> str:
    when = "after the first eviction" if first > 1 else "but the text is too short for any eviction"
    parts = [f"Tokens {first:,} to {length - 1:,} are scored, {when}."]
    if any(policy.unwrapped.rereads for policy in policies) and samples < length - first:
        parts.append(
            f"Recompute is slow, so it scores a sample of {samples} of them: compare it with the "
            "others by perplexity on that sample."
        )
    if cutting := dict.fromkeys(type(p.unwrapped).__name__ for p in policies if p.cuts_prompt):
        parts.append(f"The prompt of {', '.join(cutting)} is the first half of the text.")
    if any(policy.unwrapped.position_scheme == "original" for policy in policies):
        parts.append("Original and shifted positions part only beyond the trained length.")
    return " ".join([*parts, "Times are for reading in chunks."])
