"""What lets a policy that is written in numpy build on a built-in one."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from explorer.core.policies.view import View

if TYPE_CHECKING:
    from torch import Tensor


class ArrayView(NamedTuple):
    """The part of a view that exists in numpy."""

    previous: np.ndarray
    attention: np.ndarray
    layer: int = 0


def also_on_arrays(score: Callable[[Any, View], "Tensor"]) -> Callable[..., "Tensor"]:
    """Lets a subclass call `super().score(scores, attention)`. `score` must suit numpy too."""

    @wraps(score)
    def either(self: Any, view: Any, attention: np.ndarray | None = None) -> "Tensor":
        given: Any = view if attention is None else ArrayView(view, attention)
        return score(self, given)

    return either
