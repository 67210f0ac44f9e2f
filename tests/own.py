"""Policies as users write them."""

from dataclasses import dataclass

import explorer as ex


@dataclass(frozen=True)
class Loud(ex.Scorer):
    """Keeps the tokens whose values the heads draw on most."""

    decay: float = 0.9

    def score(self, view):
        return self.decay * view.previous + view.attention.mean(1) * view.values.norm(dim=-1)


@dataclass(frozen=True)
class Fading(ex.Scorer):
    """Keeps the tokens that were attended to lately."""

    score_name = "recent attention"

    def score(self, view):
        return 0.9 * view.previous + view.attention.mean(1)


def scorer(function, name="Mine", **settings):
    return type(name, (ex.Scorer,), {"score": lambda _, view: function(view)})(**settings)
