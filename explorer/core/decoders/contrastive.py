from dataclasses import dataclass

import numpy as np

from explorer.core.decoders.base import Adjust, Choices, Decoder, Engine, softmax
from explorer.core.settings import knob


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
            count = min(self.top_k, int(np.isfinite(logits).sum()))
            tokens = np.argpartition(-logits, count - 1)[:count]
            tried = engine.attempt(tokens.tolist(), parents=[-1] * count)
            earlier = engine.cached_hidden_states().reshape(-1, tried.hidden.shape[1])
            likeness = (_unit(tried.hidden) @ _unit(earlier).T).max(axis=1, initial=-1)
            alpha = self.penalty_alpha
            best = int(((1 - alpha) * softmax(logits)[tokens] - alpha * likeness).argmax())
            if engine.policy.no_guessing:
                yield engine.attempt([int(tokens[best])]), 0
            else:
                yield tried, best


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
