from dataclasses import dataclass
from itertools import islice

import numpy as np

from explorer.decoders.base import Adjust, Choices, Decoder, Engine, Pass
from explorer.policies import Policy
from explorer.record.detail import Guesses
from explorer.settings import knob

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
                f"Lookahead cannot be exact under {type(policy.unwrapped).__name__}: "
                f"{policy.rules.no_guessing}. Use a policy such as Dense, Sink or SnapKV"
            )

    def check_model(self, engine: Engine) -> None:
        if engine.no_trees:
            raise ValueError(
                f"Lookahead cannot be exact on this model: it tries a tree of guesses, but "
                f"{engine.no_trees}. Greedy writes the same tokens"
            )

    def choose(self, engine: Engine, adjust: Adjust) -> Choices:
        pool = _Pool(self.guesses)
        shape = (self.level - 1, self.window)
        grid = np.random.default_rng(0).choice(engine.tokens[-256:], shape)
        while True:
            current = int(adjust([], engine.logits).argmax())
            if not engine.has_positions_for(self.level + self.window - 1):
                yield engine.step(current), 0
                continue
            candidates = pool.following(current)
            tokens, parents, starts = _lay_out(current, grid, candidates)
            tried = engine.attempt(tokens, parents)
            paths = [_verify(tried, start, self.level - 1, adjust) for start in starts]

            last_row = slice(1 + grid.size - self.window, 1 + grid.size)
            grown = np.vstack([grid, tried.logits[last_row].argmax(-1).tolist()])
            for column in grown.T.tolist():
                pool.add(column)
            agreed = [len(path) - 1 for path in paths]
            tried.guesses = Guesses(
                grid.tolist(), candidates, agreed, parents, pool.newest(), pool.size
            )
            grid = grown[1:]
            for row in max(paths, key=len, default=[0]):
                if len(engine) != tried.index[row]:
                    break  # the caller fed tokens of its own in between
                yield tried, row


def _lay_out(
    current: int, grid: np.ndarray, candidates: list[list[int]]
) -> tuple[list[int], list[int], list[int]]:
    """The pass as a tree: its tokens, the parent of each, and the row where each candidate starts.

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


def _verify(tried: Pass, start: int, length: int, adjust: Adjust) -> list[int]:
    """The rows of the current token, and of as much of a candidate as greedy agrees with."""
    path = [0]
    for row in range(start, start + length):
        logits = adjust([tried.tokens[done] for done in path], tried.logits_at(path[-1]))
        if int(logits.argmax()) != tried.tokens[row]:
            break
        path.append(row)
    return path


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
