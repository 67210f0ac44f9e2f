from dataclasses import dataclass

from explorer.policies.base import Policy


@dataclass(frozen=True)
class Dense(Policy):
    """Keep every token, as stock transformers does."""

    summary = "Keeps every token, so the cache grows without end."
