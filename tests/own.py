"""Policies as users write them."""

from dataclasses import dataclass

import explorer as ex
from explorer.core.policies import ScoringPolicy
from explorer.core.settings import knob


@dataclass(frozen=True)
class Loud(ex.Scorer):
    """Keeps the tokens whose values the heads draw on most."""

    decay: float = 0.9

    def score(self, view):
        return self.decay * view.previous + view.attention.mean(1) * view.values.norm(dim=-1)


@dataclass(frozen=True)
class Fading(ScoringPolicy):
    """In the first release's form, on numpy arrays."""

    summary = "Keeps the tokens that were attended to lately."
    score_name = "recent attention"

    capacity: int = knob(64, "Tokens kept", least=1, slider=1024)

    @property
    def budget(self):
        return self.capacity

    def score(self, scores, attention):
        return 0.9 * scores + attention.mean(axis=1)


def scorer(function, name="Mine", **settings):
    return type(name, (ex.Scorer,), {"score": lambda _, view: function(view)})(**settings)
