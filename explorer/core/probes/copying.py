"""Finds the heads that copy from far back, in one dense pass and with no training."""

import numpy as np

from explorer.bundle import sample_text
from explorer.core import limits
from explorer.core.engine import Engine
from explorer.core.preparation import Runnable
from explorer.policies import Dense
from explorer.policies.base import ENDLESS
from explorer.text.vocabulary import Vocabulary

# The text is an opening, some random tokens, a gap, and those tokens again. Sizes are in tokens.
_OPENING = 16
_REPEATED = 32
_GAP = 350


def copying_scores(model: Runnable, vocabulary: Vocabulary) -> np.ndarray:
    """Return [layers, heads]: the mean attention from a repeated token to the one to copy next."""
    engine = Engine(model, Dense())
    anatomy = engine.anatomy
    room = min(anatomy.trained_length or ENDLESS, limits.longest_stream(engine.spec))
    repeated = min(_REPEATED, room // 4)
    opening = min(_OPENING, repeated)
    random = np.random.default_rng(0)
    if vocabulary.tokenizer is None:
        filler = random.integers(vocabulary.size, size=opening + _GAP).tolist()
        special = []
        known = vocabulary.size
    else:
        filler = vocabulary.ids(sample_text("essay"))
        special = vocabulary.tokenizer.all_special_ids
        known = min(vocabulary.size, len(vocabulary.tokenizer))
    filler = filler[: min(opening + _GAP, room - 2 * repeated)]
    tokens = random.permutation(np.setdiff1d(np.arange(known), special))[:repeated].tolist()

    for _ in engine.read([*filler[:opening], *tokens, *filler[opening:]]):
        pass
    distance = len(engine) - opening - 1  # from a repeat back to the successor of its original
    queries = repeated - 1  # the last token has no successor to copy
    size = 1 if anatomy.reads_singly else queries
    sums = np.zeros((len(anatomy.layers), anatomy.heads), np.float32)
    for start in range(0, queries, size):
        tried = engine.attempt(tokens[start : start + size])
        for layer in range(len(anatomy.layers)):
            origins, attention = tried.attention(layer)
            is_successor = origins == origins.new_tensor(tried.index[:, None] - distance)
            sums[layer] += attention.where(is_successor, 0).sum((1, 2)).numpy(force=True)
        engine.accept(tried)
    return sums / queries
