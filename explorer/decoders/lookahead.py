from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from explorer.decoders.base import Choose, Decoder, Engine, Guessed, Pass
from explorer.policies import Policy
from explorer.record.detail import Guesses
from explorer.settings import knob

if TYPE_CHECKING:
    from torch import Tensor

_POOL_SHOWN = 12


@dataclass(frozen=True)
class Lookahead(Decoder):
    """Lookahead decoding (arXiv 2402.02057): greedy's tokens, in fewer forward passes.

    One pass holds the current token, a grid of `level` − 1 rows by `window` guesses, and up to
    `guesses` n-grams from the pool to verify. The first grid is drawn from the stream's own
    tokens, so there are no warm-up passes. In half precision a near tie may fall the other way
    than in greedy, because a pass of another shape rounds differently.
    """

    summary = "Guesses ahead and verifies in one pass. The text is greedy's."

    level: int = knob(5, "Length of the n-grams", least=3, slider=8)
    window: int = knob(7, "Columns guessed in parallel", least=1, slider=16, label="Columns")
    guesses: int = knob(7, "N-grams kept per first token", least=1, slider=16)

    def check(self, policy: Policy) -> None:
        if policy.rules.no_guessing:
            raise ValueError(
                f"Lookahead cannot be exact under {policy.label}: "
                f"{policy.rules.no_guessing}. Use a policy such as Dense, Sink or SnapKV"
            )
        if stored := policy.rules.format:
            raise ValueError(
                f"Lookahead cannot be exact in the format {stored.name}: in a pass of several "
                "tokens, a key can round to another level than in greedy's. Use Greedy"
            )

    def check_model(self, engine: Engine) -> None:
        if engine.no_trees:
            raise ValueError(
                f"Lookahead cannot be exact on this model: it tries a tree of guesses, but "
                f"{engine.no_trees}. Greedy writes the same tokens"
            )

    def begin(self, engine: Engine) -> Choose:
        return _Guesser(self, engine).choose


class _Guesser:
    """Lookahead on one stream. It takes tokens from its last tree for as long as they are right."""

    def __init__(self, settings: Lookahead, engine: Engine) -> None:
        self._settings = settings
        self._engine = engine
        self._pool = _Pool(settings.guesses)
        shape = (settings.level - 1, settings.window)
        self._grid = np.random.default_rng(0).choice(engine.tokens[-256:], shape)
        self._tree: Pass | None = None
        # For each candidate that has been right so far, the nodes of its other tokens.
        self._paths: list[range] = []

    def choose(self, scores: "Tensor") -> int | Guessed:
        token = int(scores.argmax())
        if guessed := self._take_guess(token):
            return guessed
        if not self._engine.has_positions_for(self._settings.level + self._settings.window - 1):
            return token
        return Guessed(self._try_guesses(token), 0)

    def _take_guess(self, token: int) -> Guessed | None:
        tree = self._tree
        if tree is None:
            return None
        index = len(self._engine)  # the caller may have fed tokens of its own in between
        right = [
            path
            for path in self._paths
            if path and tree.tokens[path[0]] == token and tree.index[path[0]] == index
        ]
        self._paths = [path[1:] for path in right]
        return Guessed(tree, right[0][0]) if right else None

    def _try_guesses(self, current: int) -> Pass:
        grid = self._grid
        candidates = self._pool.following(current)
        tokens, parents, starts = _lay_out(current, grid, candidates)
        tree = self._engine.attempt(tokens, parents)
        likeliest = tree.logits.argmax(-1).tolist()

        last_row = likeliest[1 + grid.size - grid.shape[1] : 1 + grid.size]
        grown = np.vstack([grid, last_row])
        for column in grown.T.tolist():
            self._pool.add(column)
        self._grid = grown[1:]

        paths = [range(start, start + len(grid)) for start in starts]
        agreed = [_agreed(path, tokens, parents, likeliest) for path in paths]
        tree.guesses = Guesses(
            grid=grid.tolist(),
            candidates=candidates,
            agreed=agreed,
            parents=parents,
            pool=self._pool.newest(),
            pool_size=self._pool.size,
        )
        self._tree = tree
        self._paths = [paths[at] for at in np.argsort(np.negative(agreed), stable=True)]
        return tree


def _lay_out(
    current: int, grid: np.ndarray, candidates: list[list[int]]
) -> tuple[list[int], list[int], list[int]]:
    """Return the pass as a tree: its tokens, the parent of each, and each candidate's first node.

    The grid's first row is a chain after the current token, and each column hangs from it.
    """
    columns = grid.shape[1]
    tokens = [current, *grid.ravel().tolist()]
    parents = [-1, *range(columns), *range(1, 1 + grid.size - columns)]
    starts = []
    for candidate in candidates:
        start = len(tokens)
        starts.append(start)
        tokens += candidate
        parents += [0, *range(start, start + len(candidate) - 1)]
    return tokens, parents, starts


def _agreed(path: range, tokens: list[int], parents: list[int], likeliest: list[int]) -> int:
    """Return how many tokens of a candidate are the likeliest after the one before."""
    wrong = (at for at, node in enumerate(path) if tokens[node] != likeliest[parents[node]])
    return next(wrong, len(path))


class _Pool:
    """The newest n-grams for each first token."""

    def __init__(self, per_token: int) -> None:
        self._per_token = per_token
        self._tails: dict[int, list[list[int]]] = {}
        self.size = 0

    def following(self, token: int) -> list[list[int]]:
        return self._tails.get(token, [])

    def add(self, ngram: list[int]) -> None:
        first, *tail = ngram
        old = self._tails.pop(first, [])
        self._tails[first] = [*(other for other in old if other != tail), tail][-self._per_token :]
        self.size += len(self._tails[first]) - len(old)

    def newest(self) -> list[list[int]]:
        firsts = islice(reversed(self._tails), _POOL_SHOWN)
        return [[first, *self._tails[first][-1]] for first in firsts]
