"""Why sinks form: where attention collects, what marks the sinks' keys, and what they mean."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer import checks
from explorer.core.checked_model import Model
from explorer.core.stream import Stream
from explorer.plots.profile import profile_figure
from explorer.policies import Dense, Policy, Sink, Window
from explorer.policies.wrapper import wrapped, wrappers
from explorer.studies import base, texts, trials
from explorer.studies.given import Text

# The sink rate as defined by sail-sg/Attention-Sink.
_RATE_QUERIES = 64
_RATE_THRESHOLD = 0.3


@dataclass(repr=False, eq=False)
class SinkProfile(base.Result):
    summary: str
    sink_rate: float  # of the whole model
    line_breaks: pd.DataFrame  # first_tokens, perplexity
    _table: pd.DataFrame
    _policy: str

    def to_frame(self) -> pd.DataFrame:
        """One row per layer."""
        return self._table.copy()

    def figure(self) -> Figure:
        return profile_figure(self._table, self.line_breaks, self._policy)


@checks.known_keywords
def sink_profile(
    model: Model,
    text: Text,
    policy: Policy = Sink(4, 124),
    *,
    max_tokens: int | None = None,
    progress: trials.Progress = None,
) -> SinkProfile:
    """Sink mass, sink rate and norms by layer, and the paper's test with line breaks.

    If line breaks serve as well as the real first tokens, what makes a sink is its position
    rather than its meaning.
    """
    if not isinstance(policy, Policy) or not (policy.rules.sinks and policy.rules.positions):
        raise ValueError(f"policy must be a Sink with at least one sink, not {policy!r}")
    policy = base.as_run(model, policy)
    size, sinks = policy.size or 0, policy.rules.sinks
    start = size + 1
    ids, unused = texts.tokens_of(model, text, max_tokens, least=max(start + 2, _RATE_QUERIES))
    line_break = model.vocabulary.encode("\n", starts_stream=False)[0][-1]
    meter = trials.TokenMeter(progress, 3 * len(ids) + _RATE_QUERIES)

    opening = meter.feed(Stream(model, Dense()), ids[:_RATE_QUERIES])
    on_first = [(step.attention * (step.origins == 0)).sum(-1) for step in opening.trace]
    is_sink_head = np.mean(on_first, 0) > _RATE_THRESHOLD
    plain, replaced = (trials.Trial(x, 0) for x in (ids, [line_break] * sinks + ids[sinks:]))
    runs = {
        "evicted": meter.read(model, wrapped(Window(size), wrappers(policy)), plain),
        "kept": meter.read(model, policy, plain),
        "replaced by line breaks": meter.read(model, policy, replaced),
    }
    numbers = runs["kept"].trace.records.numbers
    table = pd.DataFrame(
        {
            "layer": opening.trace.info.layer_numbers,
            "sink_mass": numbers["sink_mass"][start:].mean((0, 2)),
            "sink_rate": is_sink_head.mean(1),
        }
    )
    groups = {"first": slice(1), "sinks": slice(sinks), "others": slice(sinks, None)}
    for norm in ("key_norm", "value_norm"):
        for name, tokens in groups.items():
            table[f"{norm}_{name}"] = numbers[norm][tokens].mean((0, 2))
    scores = {name: base.perplexity(stream.nll[start:]) for name, stream in runs.items()}
    summary = (
        f"{is_sink_head.mean():.0%} of heads give the first token more than {_RATE_THRESHOLD:.0%} "
        f"of their attention (the sink rate). "
        f"Under {policy.label}, perplexity with the first {sinks} tokens "
        + ", ".join(f"{name}: {score:.1f}" for name, score in scores.items())
        + "."
    )
    line_breaks = pd.DataFrame(list(scores.items()), columns=["first_tokens", "perplexity"])
    summary = base.paragraph(summary, unused, base.stale_note(model, [policy]))
    return SinkProfile(summary, float(is_sink_head.mean()), line_breaks, table, policy.label)
