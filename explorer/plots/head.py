"""What the views of a trace share: one head at one step, and the names of its keys."""

from dataclasses import dataclass

import numpy as np

from explorer.plots import style
from explorer.record.info import EMPTY
from explorer.record.step import Step
from explorer.record.trace import Trace

FIRST = 4  # tokens that are drawn wide, since models attend to them under any policy


@dataclass(frozen=True)
class HeadView:
    trace: Trace
    row: int  # the layer's place in an array
    number: int
    index: int  # of the step

    @property
    def name(self) -> str:
        return f"layer {self.trace.info.layer_numbers[self.row]}, head {self.number}"

    @property
    def caption(self) -> str:
        return f"{policy_label(self.trace)}, {self.name}, step {self.index:,}"

    def keys(self, *names: str) -> list[np.ndarray]:
        """Each of these attributes of the step as [keys], with no padding."""
        step = kept_step(self.trace, self.index)
        real = step.origins[self.row, self.number] != EMPTY
        return [getattr(step, name)[self.row, self.number][real] for name in names]

    def kinds(self, origins: np.ndarray) -> list[tuple[str, str, np.ndarray]]:
        """The name and colour of each kind of key that is there, and which keys are of it."""
        facts = self.trace.info.policy_facts
        sinks = facts.sinks if facts else self.trace.info.policy.get("sinks", 0)
        query = origins == self.index
        sink = (origins < sinks) & ~query
        kinds = [
            ("sink", style.SINK, sink),
            ("kept" if facts and not facts.positions else "window", style.WINDOW, ~sink & ~query),
            ("query", style.ACCENT, query),
        ]
        return [kind for kind in kinds if kind[2].any()]


def kept_step(trace: Trace, index: int) -> Step:
    if not (step := trace[index]).has_attention:
        raise ValueError(
            f"the attention of step {index} is no longer kept: this trace has it for the newest "
            f"{len(trace.records.details):,} of {len(trace):,} steps. Feed a shorter text, or give "
            "the Stream a larger memory_mb"
        )
    return step


def policy_label(trace: Trace) -> str:
    facts = trace.info.policy_facts
    return style.literal(facts.label if facts else trace.info.policy["name"])


def labels(trace: Trace, indices: np.ndarray) -> list[str]:
    ids = trace.records.numbers["token_id"][indices]
    return [style.literal(trace.records.label(token)) for token in ids.tolist()]


def numbered(trace: Trace, indices: np.ndarray) -> list[str]:
    """Stream index and token, as the categories of an axis."""
    return [f"{at} “{label}”" for at, label in zip(indices, labels(trace, indices), strict=True)]
