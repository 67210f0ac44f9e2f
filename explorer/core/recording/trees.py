"""The trees of guesses that a stream's passes tried, so that a replay can try the same ones."""

from array import array
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from explorer.core.tried import Pass

_FIELDS = 3  # numbers for each node: its token, its parent, and whether it was taken


class LoggedTree(NamedTuple):
    tokens: list[int]
    parents: list[int]
    taken: list[int]  # the nodes that the stream accepted


class TreeLog:
    """Keeps trees in flat arrays, since contrastive search tries one for every token."""

    def __init__(self) -> None:
        self._firsts = array("q")  # the stream index at which each tree begins
        self._bounds = array("q", [0])  # where each lies in `_nodes`
        self._nodes = array("i")

    def note(self, tree: Pass, node: int) -> None:
        """Note that a node of a tree has been accepted."""
        if tree.first == tree.index[node]:  # it is the first that is taken of this tree
            for token, parent in zip(tree.tokens, tree.parents or (), strict=True):
                self._nodes.extend((token, parent, False))
            self._bounds.append(len(self._nodes))
            self._firsts.append(tree.first)
        end_of_node = self._bounds[-2] + _FIELDS * (node + 1)
        self._nodes[end_of_node - 1] = True

    def at(self, first: int) -> LoggedTree | None:
        """Return the tree that begins at stream index `first`, if there is one."""
        number = bisect_left(self._firsts, first)
        if first not in self._firsts[number : number + 1]:
            return None
        nodes = self._nodes[self._bounds[number] : self._bounds[number + 1]]
        tokens, parents, is_taken = np.reshape(nodes, (-1, _FIELDS)).T
        return LoggedTree(tokens.tolist(), parents.tolist(), np.flatnonzero(is_taken).tolist())

    def before(self, length: int) -> "TreeLog":
        """Return a copy of the trees that begin before stream index `length`."""
        count = bisect_left(self._firsts, length)
        earlier = TreeLog()
        earlier._firsts = self._firsts[:count]
        earlier._bounds = self._bounds[: count + 1]
        earlier._nodes = self._nodes[: self._bounds[count]]
        return earlier
