"""What a policy's evictions cost, measured against the dense model on the same text."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from plotly.graph_objects import Figure

from explorer import checks
from explorer.core.checked_model import Model
from explorer.core.divergence import Predictions
from explorer.core.model.guards import with_tensor_lock
from explorer.core.stream import Stream
from explorer.plots.eviction import eviction_figure
from explorer.policies import Dense, Policy, Sink
from explorer.record.info import EMPTY
from explorer.record.step import Step
from explorer.studies import base, texts, trials
from explorer.studies.given import Text

_MISSED = 8  # evicted tokens remembered for each step
_BLOCK_BYTES = 128e6  # of dense attention held at a time


@dataclass(repr=False, eq=False)
class EvictionCost(base.Result):
    """Arrays are indexed by step: step i is where token i + 1 is predicted."""

    summary: str
    lost: np.ndarray  # [steps, layers, heads]: dense attention that falls on evicted tokens
    kl: np.ndarray  # [steps]: KL(dense ‖ policy) between the predictions, in nats
    _tokens: pd.DataFrame
    most_missed: list[list[tuple[int, float]]]
    labels: list[str]  # each token on its own, as `Step.label`
    _first: int
    _layer_numbers: list[int]
    _policy: str

    def to_frame(self) -> pd.DataFrame:
        """One row per token, with the figures of the step that predicted it."""
        return self._tokens.assign(
            kl=np.append(np.nan, self.kl[:-1]),
            lost_attention=np.append(np.nan, self.lost[:-1].mean((1, 2))),
        )

    def worst(self, count: int = 5) -> pd.DataFrame:
        """The rows of the tokens whose loss lies furthest above the dense model's."""
        frame = self.to_frame().assign(extra_loss=lambda rows: rows["loss"] - rows["dense_loss"])
        return frame.nlargest(checks.whole("count", count, 1), "extra_loss")

    def heads(self) -> pd.DataFrame:
        """The heads, ranked by the attention that they lose once eviction has begun."""
        mean = self.lost[self._first :].mean(0)
        row, head = np.indices(mean.shape).reshape(2, -1)
        layer = np.take(self._layer_numbers, row)
        frame = pd.DataFrame({"layer": layer, "head": head, "lost_attention": mean.ravel()})
        return frame.sort_values("lost_attention", ascending=False, ignore_index=True)

    def missed(self, token: int) -> pd.DataFrame:
        """The evicted tokens that the dense model attended to most as it predicted `token`."""
        if checks.whole("token", token, 1) >= len(self._tokens):
            raise ValueError(f"token must be below {len(self._tokens)}, not {token}")
        rows = [(at, self._tokens["text"][at], share) for at, share in self.most_missed[token - 1]]
        return pd.DataFrame(rows, columns=["token", "text", "attention"])

    def figure(self) -> Figure:
        return eviction_figure(self.to_frame(), self.heads(), self._first, self._policy)


@checks.known_keywords
def eviction_cost(
    model: Model,
    text: Text,
    policy: Policy = Sink(),
    *,
    max_tokens: int | None = None,
    progress: trials.Progress = None,
) -> EvictionCost:
    """Read `text` under `policy` and under Dense, side by side, up to the trained length."""
    ids, cut = texts.tokens_for_dense(model, text, max_tokens)
    if not isinstance(policy, Policy):
        raise ValueError(f"policy must be a cache policy such as Sink(4, 252), not {policy!r}")
    policy = base.as_run(model, policy)
    if policy.rules.needs_prompt and any(
        knock.reaches(0, len(ids) // 2) for knock in policy.rules.knocks
    ):
        raise ValueError(
            f"this study measures what follows the prompt, but {policy.label} changes the prompt "
            f"itself. Give its knock-out start={len(ids) // 2}, or use compare"
        )
    for each in (Dense(), policy):
        trials.check_fit(model, each, len(ids))
    layers, heads = len(model.anatomy.layers), model.anatomy.heads
    step_bytes = 4 * layers * heads * len(ids) + 1024
    block = int(np.clip(_BLOCK_BYTES // step_bytes, 1, 64))
    # A step under a scoring policy also holds origins, positions and scores.
    dense, bounded = (
        trials.stream_for(model, each, len(ids), 5 * block * step_bytes / 1e6)
        for each in (Dense(), policy)
    )
    meter, prompt = (
        trials.TokenMeter(progress, 2 * len(ids)),
        len(ids) // 2 * policy.rules.needs_prompt,
    )
    lost, kl = np.zeros((len(ids), layers, heads), np.float32), np.zeros(len(ids))
    missed: list[list[tuple[int, float]]] = [[] for _ in ids]
    for stream in (dense, bounded):  # a prompt gets full attention, so nothing is lost in it
        meter.feed(stream, ids[:prompt])

    for start in range(prompt, len(ids), block):
        chunk = ids[start : start + block]
        kl[start : start + block] = _divergence(dense, bounded, chunk)
        for index in range(start, start + len(chunk)):
            on_evicted = _on_evicted(dense.trace[index], bounded.trace[index])
            lost[index], by_token = on_evicted.sum(-1), on_evicted.mean((0, 1))
            most = np.argsort(-by_token)[:_MISSED]
            missed[index] = [(int(at), float(by_token[at])) for at in most if by_token[at] > 0]
        meter.add(2 * len(chunk))

    tokens = pd.DataFrame(
        {
            "token": np.arange(len(ids)),
            "text": bounded.trace.records.texts,
            "loss": bounded.trace.records.numbers["loss"],
            "dense_loss": dense.trace.records.numbers["loss"],
        }
    )
    first = trials.first_eviction(bounded)
    summary = f"{policy.label} evicts nothing from {len(ids):,} tokens of this text."
    if policy.rules.format or policy.rules.knocks:
        cause = "Its knock-outs change" if policy.rules.knocks else "Its rounding changes"
        summary += f" {cause} the predictions by {kl[prompt:].mean():.2g} nats (KL divergence)."
    if first:
        hidden = " or hidden" * bool(policy.rules.knocks)
        summary = (
            f"From step {first:,} on, {lost[first:].mean():.1%} of the dense model's attention "
            f"falls on tokens that {policy.label} has evicted{hidden}, and their predictions "
            f"differ by {kl[first:].mean():.3f} nats (KL divergence)."
        )
    summary = base.paragraph(summary, cut, base.stale_note(model, [policy]))
    labels, numbers = list(map(model.vocabulary.label, ids)), dense.trace.info.layer_numbers
    return EvictionCost(
        summary, lost, kl, tokens, missed, labels, first or 0, numbers, policy.label
    )


@with_tensor_lock
def _divergence(dense: Stream, other: Stream, ids: list[int]) -> np.ndarray:
    ideal, actual = (torch.cat([x.logits for x in each.chunks(ids)]) for each in (dense, other))
    # In float64, which MPS lacks, so that a step before any eviction costs nothing.
    return Predictions(ideal.cpu().double()).divergence(actual.cpu().double()).numpy(force=True)


def _on_evicted(dense: Step, bounded: Step) -> np.ndarray:
    """[layers, heads, tokens]: the dense model's attention, with that on kept tokens left out."""
    attention = dense.attention  # of the newest keys only, if all layers have a native window
    attention = np.pad(attention, ((0, 0), (0, 0), (dense.index + 1 - attention.shape[-1], 0)))
    # Padding is -1, which names the query itself: that is always kept.
    seen = np.where(bounded.attention_logits > -np.inf, bounded.origins, EMPTY)
    np.put_along_axis(attention, seen, 0, axis=-1)
    return attention
