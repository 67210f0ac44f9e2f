"""Finds the heads that copy from far back, in one dense pass and with no training."""

import numpy as np

from explorer.bundle import sample_text
from explorer.core.policies import Dense
from explorer.core.runtime.engine import Engine, Runnable
from explorer.core.text.vocabulary import Vocabulary

_OPENING, _REPEATED, _GAP = 16, 32, 350  # tokens


def copying_scores(model: Runnable, vocabulary: Vocabulary) -> np.ndarray:
    """[layers, groups]: attention from a repeat of random tokens to the token to be copied next.

    It is the mean over the repeat, of a group's best head.
    """
    room = model.anatomy.trained_length or 2**31
    repeated = min(_REPEATED, room // 4)
    opening = min(_OPENING, repeated)
    random = np.random.default_rng(0)
    if vocabulary.tokenizer is None:
        filler, special = random.integers(vocabulary.size, size=opening + _GAP).tolist(), []
    else:
        filler, special = vocabulary.ids(sample_text("essay")), vocabulary.tokenizer.all_special_ids
    filler = filler[: min(opening + _GAP, room - 2 * repeated)]
    known = min(vocabulary.size, len(vocabulary.tokenizer or range(vocabulary.size)))
    tokens = random.permutation(np.setdiff1d(np.arange(known), special))[:repeated].tolist()

    engine = Engine(model, Dense())
    for _ in engine.read([*filler[:opening], *tokens, *filler[opening:]]):
        pass
    tried = engine.attempt(tokens[:-1])
    wanted = tried.logits.new_tensor(range(opening + 1, opening + len(tokens))).long()[:, None]
    scores = []
    for layer in range(len(tried.results)):
        origins = tried.origins(layer)
        on_wanted = tried.attention(layer) * (origins == wanted.to(origins.device))
        scores.append(on_wanted.sum(-1).mean(-1).amax(-1).cpu().numpy())
    return np.stack(scores)
