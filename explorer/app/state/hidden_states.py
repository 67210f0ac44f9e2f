"""The sizes of a run's hidden states, measured by reading its tokens again."""

import warnings
from collections.abc import Callable

import numpy as np

from explorer.app.state.run_tokens import CHUNK
from explorer.core.checked_model import Model
from explorer.core.hidden_sizes import HiddenSizes
from explorer.policies import Policy


class HiddenStates:
    def __init__(self, model: Model, policy: Policy) -> None:
        self._model, self._policy = model, policy
        self._measured: tuple[int, HiddenSizes] | None = None  # with the token that they start at

    def sizes(self, index: int, origins: np.ndarray) -> np.ndarray | None:
        start, sizes = self._measured or (0, None)
        if sizes is None or start != self._first_read(index) or start + len(sizes.norms) <= index:
            return None
        return sizes.norms[origins - start]

    def measure(
        self, ids: list[int], prompt: int, index: int, fitted: int, checkpoint: Callable[[], None]
    ) -> int:
        """Read one more chunk of the `ids` up to step `index`, and return its last step.

        `fitted` is the length for which the run chose its rotary frequencies.
        """
        start = self._first_read(index)
        if self._measured is None or self._measured[0] != start:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # as the run's
                self._measured = start, HiddenSizes(self._model, self._policy, fitted)
        sizes = self._measured[1]
        done = start + len(sizes.norms)
        end = prompt if done < prompt else min(done + CHUNK, index + 1)
        sizes.read(ids[done:end], checkpoint)
        return end - 1

    def confirm(self, recorded: np.void) -> bool:
        """Keep what was measured only if its last token predicted what the run's did."""
        if self._measured and not self._measured[1].predicts(recorded):
            self._measured = None
        return self._measured is not None

    def _first_read(self, index: int) -> int:
        """The token from which the model has read, at step `index`."""
        return max(0, index - (self._policy.rules.rereads or index))
