"""The trees of guesses that a stream's passes tried, so that a replay can try the same ones."""

from array import array
from bisect import bisect_left

import numpy as np

from explorer.core.tried import Pass


class TreeLog:
    """Packed into flat arrays, since contrastive search tries a tree for every token."""

    def __init__(self) -> None:
        self._firsts = array("q")  # the stream index at which each tree begins
        self._bounds = array("q", [0])  # where each lies in `_nodes`
        self._nodes = array("i")  # by threes: a token, its parent, and whether it was taken

    def note(self, tree: Pass, row: int) -> None:
        """The token in `row` has been accepted."""
        if tree.first == tree.index[row]:
            for token, parent in zip(tree.tokens, tree.parents or (), strict=True):
                self._nodes.extend((token, parent, 0))
            self._bounds.append(len(self._nodes))
            self._firsts.append(tree.first)
        self._nodes[self._bounds[-2] + 3 * row + 2] = 1

    def at(self, first: int) -> np.ndarray | None:
        """[3, tokens], as in `_nodes`, if a tree begins at stream index `first`."""
        number = bisect_left(self._firsts, first)
        if first not in self._firsts[number : number + 1]:
            return None
        return np.reshape(self._nodes[self._bounds[number] : self._bounds[number + 1]], (-1, 3)).T

    def before(self, length: int) -> "TreeLog":
        """A copy of the trees that begin before stream index `length`."""
        twin = TreeLog()
        count = bisect_left(self._firsts, length)
        twin._firsts = self._firsts[:count]
        twin._bounds = self._bounds[: count + 1]
        twin._nodes = self._nodes[: self._bounds[count]]
        return twin
