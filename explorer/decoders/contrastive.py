from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from explorer.decoders.base import Choose, Decoder, Engine, Guessed
from explorer.settings import knob

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Contrastive(Decoder):
    """Contrastive search (arXiv 2202.06417): a likely token that is unlike the tokens before it.

    Among the `top_k` likeliest it takes the highest (1 − α)·p − α·max cos(h, hⱼ), where h is the
    last hidden state. Unlike in the paper, j runs over cached tokens only, so memory is bounded.
    """

    summary = "Takes a likely token that is unlike those in the cache."

    top_k: int = knob(5, "Likeliest tokens to try", least=1, slider=16)
    penalty_alpha: float = knob(0.6, "Weight of the penalty", most=1, slider=1, step=0.01)

    def begin(self, engine: Engine) -> Choose:
        return partial(self._choose, engine)

    def _choose(self, engine: Engine, scores: "Tensor") -> int | Guessed:
        count = min(self.top_k, int(scores.isfinite().sum()))
        tokens = scores.topk(count).indices
        # The candidates are tried side by side, as one fan, or else each by itself.
        width = 1 if engine.no_trees else count
        fans = [engine.attempt(fan, [-1] * width) for fan in tokens.view(-1, width).tolist()]

        worth = (1 - self.penalty_alpha) * scores.softmax(0)[tokens]
        earlier = _unit(engine.cached_hidden_states())
        if len(earlier):
            for part, fan in zip(worth.split(width), fans, strict=True):
                likeness = (_unit(fan.states) @ earlier.T).amax(1)
                part -= self.penalty_alpha * likeness.to(worth.device)
        number, node = divmod(int(worth.argmax()), width)
        if engine.policy.rules.no_guessing:  # a tree's token has not been scored for eviction
            return fans[number].tokens[node]
        return Guessed(fans[number], node)


def _unit(vectors: "Tensor") -> "Tensor":
    vectors = vectors.float()
    return vectors / vectors.norm(dim=-1, keepdim=True)
