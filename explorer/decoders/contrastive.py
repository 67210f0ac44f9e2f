from dataclasses import dataclass
from typing import TYPE_CHECKING

from explorer.decoders.base import Adjust, Choices, Decoder, Engine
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

    def choose(self, engine: Engine, adjust: Adjust) -> Choices:
        while True:
            logits = adjust([], engine.logits)
            count = min(self.top_k, int(logits.isfinite().sum()))
            tokens = logits.topk(count).indices
            width = 1 if engine.no_trees else count
            fans = [engine.attempt(fan, [-1] * width) for fan in tokens.view(-1, width).tolist()]
            alpha, earlier = self.penalty_alpha, _unit(engine.cached_hidden_states())
            worth = (1 - alpha) * logits.softmax(0)[tokens]
            if len(earlier):
                for part, fan in zip(worth.split(width), fans, strict=True):
                    part -= alpha * (_unit(fan.states) @ earlier.T).amax(1).to(worth.device)
            which, row = divmod(int(worth.argmax()), width)
            if engine.policy.rules.no_guessing:
                yield engine.step(fans[which].tokens[row]), 0
            else:
                yield fans[which], row


def _unit(vectors: "Tensor") -> "Tensor":
    vectors = vectors.float()
    return vectors / vectors.norm(dim=-1, keepdim=True)
