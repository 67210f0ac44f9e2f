"""Several policies on the same texts: the main experiment of the StreamingLLM paper."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.core.checked_model import Model
from explorer.plots.compare import comparison_figure
from explorer.policies import Dense, Policy, Recompute, Sink, Window
from explorer.studies import base, copies, intervals, texts, trials
from explorer.studies.given import Text, Texts, one_or_more
from explorer.studies.texts import Tokenized
from explorer.studies.trials import Trial, TrialResult
from explorer.words import size_text

_EQUAL_BYTES = 1.02  # caches this close in size are ranked against each other


@dataclass(repr=False, eq=False)
class Comparison(base.Result):
    summary: str
    tokens: pd.DataFrame  # token, loss, cache_bytes, seconds, policy, document, in_prompt, scored
    skipped_rows: dict[str, str]  # why a row of the texts was left out, by the row's name
    _table: pd.DataFrame
    _evictions: list[int]
    _trained_length: int | None

    def to_frame(self) -> pd.DataFrame:
        """One row per policy. `excess` is perplexity ÷ the yardstick's − 1, with its interval."""
        return self._table.copy()

    def figure(self) -> Figure:
        return comparison_figure(self.tokens, self._evictions, self._trained_length)


@checks.known_keywords
def compare(
    model: Model,
    text: Text | Texts,
    policies: Sequence[Policy] | Mapping[str, Policy] = (
        Dense(),
        Window(256),
        Recompute(256),
        Sink(4, 252),
    ),
    *,
    max_tokens: int | None = None,
    recompute_samples: int = 48,
    executor: Executor | None = None,
    progress: trials.Progress = None,
) -> Comparison:
    """Score all policies on the same tokens: those after the latest of their first evictions.

    `text` may also be a list of texts, or the path of a file or a folder.
    Of a chat, only the replies are scored.
    `excess` is measured only on tokens that the yardstick predicts within the trained length.
    Recompute scores `recompute_samples` evenly spaced tokens of each text. Its `perplexity` is then
    NaN, and `perplexity_on_sample` has every policy's on just those tokens.
    """
    given = texts.tokenized(model, one_or_more(text), max_tokens)
    documents = [same[0] for same in copies.grouped(model, given)]
    named = base.named_policies(model, policies)
    checks.whole("recompute_samples", recompute_samples, 1)
    tokens, starts = _measure(model, named, documents, recompute_samples, executor, progress)

    scored = tokens[tokens["scored"]]
    if scored.empty:
        raise ValueError(
            "no token can be scored: of a chat, only the replies are, and none was read"
        )
    losses = scored.pivot(index=["document", "token"], columns="policy", values="loss")
    yardstick = next((x for x, policy in named.items() if policy == Dense()), next(iter(named)))
    sound = _within_trained_length(model, named[yardstick], losses)
    rows = []
    for label in named:
        own = losses[label].to_numpy()
        rows.append(
            {
                "policy": label,
                "scored_tokens": losses[label].count(),
                "loss": own.mean(),
                "perplexity": base.perplexity(own),
                **intervals.excess_columns(_gap(sound, label, yardstick)),
                "excess_tokens": sound[label].count(),
                "perplexity_on_sample": base.perplexity(losses.dropna()[label].to_numpy()),
                "cache_bytes": tokens["cache_bytes"][tokens["policy"] == label].max(),
                "ms_per_token": 1000 * scored["seconds"][scored["policy"] == label].mean(),
            }
        )
    table = pd.DataFrame(rows)
    summary = base.paragraph(
        *_ranking(table, losses),
        _scope(starts, losses),
        *_excess_method(yardstick, losses, sound, model.trained_length),
        base.stale_note(model, named.values()),
        *_method(named, starts, losses),
        *copies.notes(given, documents),
    )
    if len(sound) == len(losses):
        table = table.drop(columns="excess_tokens")
    if not any(policy.rules.rereads for policy in named.values()):
        table = table.drop(columns="perplexity_on_sample")
    evictions = sorted({min(filter(None, each)) for each in starts.values() if any(each)})
    return Comparison(summary, tokens, given.skipped_rows, table, evictions, model.trained_length)


def _measure(
    model: Model,
    policies: dict[str, Policy],
    documents: list[Tokenized],
    samples: int,
    executor: Executor | None,
    progress: trials.Progress,
) -> tuple[pd.DataFrame, dict[str, list[int | None]]]:
    """A row per policy and predicted token, and each policy's first eviction in each document."""
    windows = {x: window for x, policy in policies.items() if (window := policy.rules.rereads)}
    wholes = [Trial.halved(document.ids) for document in documents]
    jobs = {label: (policy, wholes) for label, policy in policies.items() if label not in windows}
    reread = sum(min(samples, len(x.ids)) * size for x in documents for size in windows.values())
    meter = trials.TokenMeter(progress, trials.tokens_in([*jobs.values()]) + reread)
    measured = trials.run(model, [*jobs.values()], meter, executor, timed=True)
    outcomes = dict(zip(jobs, measured, strict=True))

    starts = {label: [each.first_eviction for each in outcomes[label]] for label in outcomes}
    for label, size in windows.items():
        starts[label] = [size + 1 if size + 2 < len(x.ids) else None for x in documents]
    latest = [max(filter(None, each), default=0) for each in zip(*starts.values(), strict=True)]
    frames = []
    for label, policy in policies.items():
        for at, (document, start) in enumerate(zip(documents, latest, strict=True)):
            counted = document.scored(start + 1)
            if label in windows:
                places = np.linspace(0, len(counted) - 1, samples).round().astype(int)
                sample = np.unique(counted[places]).tolist() if len(counted) else []
                if not sample:
                    continue
                job = policy, [_window_before(document.ids, x, windows[label]) for x in sample]
                frame = _sampled_rows(sample, trials.run(model, [job], meter, executor)[0])
            else:
                frame = _rows(outcomes[label][at])
            # Where other texts see evictions, one that sees none would only water them down.
            scored = frame["token"].isin(counted) & bool(start or not any(latest))
            in_prompt = ~frame["token"].isin(document.scored(1))
            frame = frame.assign(policy=label, document=document.name)
            frames.append(frame.assign(in_prompt=in_prompt, scored=scored))
    return pd.concat(frames, ignore_index=True), starts


def _window_before(ids: list[int], token: int, window: int) -> Trial:
    return Trial(ids[max(0, token - 1 - window) : token], 0, next_id=ids[token])


def _rows(outcome: TrialResult) -> pd.DataFrame:
    costs = {"cache_bytes": outcome.cache_bytes[:-1], "seconds": outcome.seconds[:-1]}
    return pd.DataFrame(
        {"token": np.arange(len(outcome.losses)) + 1, "loss": outcome.losses, **costs}
    )


def _sampled_rows(sample: list[int], outcomes: list[TrialResult]) -> pd.DataFrame:
    rows = [(each.losses[-1], each.cache_bytes[-1], each.seconds.sum()) for each in outcomes]
    frame = pd.DataFrame(rows, columns=["loss", "cache_bytes", "seconds"])
    return frame.assign(token=sample)[["token", *frame.columns]]


def _within_trained_length(model: Model, yardstick: Policy, losses: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the tokens that `yardstick` predicts from positions the model knows."""
    tokens, trained = losses.index.get_level_values("token"), model.trained_length
    if trained and yardstick.as_run(shiftable=True).rules.reach(tokens.max()) > trained:
        return losses[tokens <= trained]
    return losses


def _gap(losses: pd.DataFrame, ours: str, theirs: str, tail: float = 0.025) -> intervals.Estimate:
    """On the tokens that both have scored."""
    by_document = (losses[ours] - losses[theirs]).dropna().groupby("document")
    return intervals.estimate([each.to_numpy() for _, each in by_document], tail)


def _ranking(table: pd.DataFrame, losses: pd.DataFrame) -> list[str]:
    """A sentence for each size of cache."""
    sizes: list[list[Any]] = []
    for row in table.dropna(subset="perplexity").sort_values("cache_bytes").itertuples():
        if not sizes or row.cache_bytes > _EQUAL_BYTES * sizes[-1][0].cache_bytes:
            sizes.append([])
        sizes[-1].append(row)
    sentences = []
    for rows in sizes:
        size = size_text(rows[-1].cache_bytes)
        leader, *others = rows = sorted(rows, key=lambda row: row.perplexity)
        tail = intervals.rival_tail(len(rows))
        gaps = {row.policy: _gap(losses, row.policy, leader.policy, tail) for row in others}
        ties = [label for label, gap in gaps.items() if not intervals.excludes_zero(gap)]
        scores = ", ".join(f"{row.policy} {row.perplexity:.1f}" for row in rows)
        tied = f"; {', '.join(ties)} cannot be told apart from {leader.policy}" if ties else ""
        sentences.append(f"Perplexity at {size}: {scores}{tied}.")
    return sentences + ["Caches of different sizes are not ranked."] * (len(sizes) > 1)


def _scope(starts: dict[str, list[int | None]], losses: pd.DataFrame) -> str:
    evicts = any(map(any, starts.values()))
    when = "after the first eviction" if evicts else "but the text is too short for any eviction"
    documents, tokens = (losses.index.unique(level) for level in ("document", "token"))
    if (given := max(map(len, starts.values()))) > 1:
        scope = f"{len(losses):,} tokens of {len(documents)} of the {given} texts"
    else:
        scope = f"Tokens {tokens.min():,} to {tokens.max():,}"
    return f"{scope} are scored, {when}."


def _excess_method(
    yardstick: str, losses: pd.DataFrame, sound: pd.DataFrame, trained: int | None
) -> Iterator[str]:
    if len(sound) < len(losses):
        measured = f"only on the {len(sound):,} before that" if len(sound) else "on none"
        yield (
            f"{yardstick} fails past the model's trained length of {trained:,} tokens, so of the "
            f"scored tokens, excess is measured {measured}."
        )
    if len(sound):
        over = "texts" if len(sound.index.unique("document")) > 1 else "blocks of this one text"
        yield f"Excess is against {yardstick}, with a 95% interval over {over}."
        if len(sound) < intervals.FEWEST_TOKENS:
            yield "That is too few tokens for the intervals to be trusted."


def _method(
    policies: dict[str, Policy], starts: dict[str, list[int | None]], losses: pd.DataFrame
) -> list[str]:
    parts = []
    if len(losses.dropna()) < len(losses):
        parts.append(
            f"Recompute is slow, so it scores a sample of {len(losses.dropna())} tokens: compare "
            "it with the others by perplexity on that sample."
        )
    cutting = (type(x.unwrapped).__name__ for x in policies.values() if x.rules.needs_prompt)
    if kinds := ", ".join(dict.fromkeys(cutting)):
        parts.append(f"The prompt of {kinds} is the first half of the text.")
    if any(policy.rules.positions == "original" for policy in policies.values()):
        parts.append("Original and shifted positions part only beyond the trained length.")
    roomy = [label for label, policy in policies.items() if policy.size and not any(starts[label])]
    if roomy and any(map(any, starts.values())):
        parts.append(f"Nothing of this text is evicted by {', '.join(roomy)}.")
    return [*parts, "Times are for reading in chunks."]
