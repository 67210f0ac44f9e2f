"""What studies share: the form of their results, and how they name policies."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from explorer.core.checked_model import Model, require_model
from explorer.policies import Policy
from explorer.record.csv_files import write_csv
from explorer.words import size_text

_SHARES = ("success", "sink_mass", "sink_rate", "lost_attention", "recall", "answers", "depth")
_STALE = (
    "This model's positions are learned and cannot be shifted, so a window that moves runs with "
    "stale positions."
)


class Result(ABC):
    """In a notebook, a result shows as its figure."""

    summary: str  # the finding, and how it was measured

    @abstractmethod
    def to_frame(self) -> pd.DataFrame: ...

    @abstractmethod
    def figure(self) -> Figure: ...

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        write_csv(self.to_frame(), path)

    def in_words(self) -> pd.DataFrame:
        """The table as it is shown to people, with each interval beside its value."""
        frame, shown = self.to_frame(), {}
        for name in frame.columns:
            if f"{name}_low" in frame:
                parts = frame[[name, f"{name}_low", f"{name}_high"]].itertuples(index=False)
                words = divergence_text if name == "divergence" else interval_text
                shown[name] = [words(*each) for each in parts]
            elif not name.endswith(("_low", "_high")):
                shown[name] = [_cell(name, value) for value in frame[name].tolist()]
        return pd.DataFrame(shown).rename(columns=lambda name: name.replace("_", " "))

    def __repr__(self) -> str:
        return f"{self.summary}\n{self.in_words().to_string(index=False, max_rows=120)}"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**self.figure()._repr_mimebundle_(**options), "text/plain": repr(self)}


def interval_text(mean: float, low: float, high: float) -> str:
    if np.isnan(mean):
        return "–"
    if low == high:
        return f"{mean:+.1%}"
    return f"{mean:+.1%} ({low:+.1%} to {f'{high:+.1%}' if high < 100 else 'over 100×'})"


def divergence_text(mean: float, low: float, high: float) -> str:
    def digits(value: float) -> str:
        return np.format_float_positional(value, 2, fractional=False, trim="-")

    if mean < 1e-6:
        return "0"
    return f"{digits(mean)} ({digits(low)} to {digits(high) if high < 100 else 'over 100'})"


def _cell(column: str, value: Any) -> str:
    if isinstance(value, float) and np.isnan(value):
        return "–"
    if column.endswith("_bytes"):
        return size_text(value)
    if isinstance(value, bool):
        return "yes" if value else ""
    if not isinstance(value, float):
        return str(value)
    if column == "divergence":
        return f"{value:.3g}"
    if column.endswith("_mb"):
        return f"{value:g}"
    return f"{value:.1%}" if column.startswith(_SHARES) else f"{value:,.2f}"


def named_policies(model: Model, policies: Any) -> dict[str, Policy]:
    """Return the policies of a list or a dictionary as they run on `model`, by label or name."""
    is_named = isinstance(policies, Mapping)
    given = list(policies.values()) if is_named else policies
    is_list = isinstance(given, Sequence) and len(given) > 0
    if not is_list or not all(isinstance(policy, Policy) for policy in given):
        raise ValueError(
            "policies must be a list of cache policies, or a dictionary that names them, not "
            f"{policies!r}"
        )
    listed = [as_run(model, policy) for policy in given]
    if is_named:
        return dict(zip(names_in(policies), listed, strict=True))
    # Not by hashing, since a user's policy may have a list for a field.
    distinct = [policy for at, policy in enumerate(listed) if policy not in listed[:at]]
    return dict(zip(labels_of(distinct), distinct, strict=True))


def names_in(policies: Mapping[Any, Any]) -> list[str]:
    for name in policies:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"each key of policies must be a name, not {name!r}")
    return list(policies)


def as_run(model: Model, policy: Policy) -> Policy:
    """Return `policy`, or the one that runs in its place if the model cannot shift positions."""
    run = policy.as_run(shiftable=not require_model(model).anatomy.learned_positions)
    return policy if run == policy.as_run(shiftable=True) else run


def stale_note(model: Model, policies: Iterable[Policy]) -> str:
    """Return the sentence that explains why policies ran with stale positions, or ""."""
    stale = any(policy.rules.positions == "stale" for policy in policies)
    return _STALE if stale and model.anatomy.learned_positions else ""


def paragraph(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def labels_of(policies: list[Policy]) -> list[str]:
    """Different policies can have one label, and a table would merge their rows."""
    labels = [policy.label for policy in policies]
    earlier = [labels[:at].count(label) for at, label in enumerate(labels)]
    return [f"{label} #{n + 1}" if n else label for label, n in zip(labels, earlier, strict=True)]


def perplexity(losses: np.ndarray) -> float:
    return float(np.exp(losses.mean(dtype=np.float64)))
