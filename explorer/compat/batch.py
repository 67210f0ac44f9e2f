"""The cache that scripts pass around: one engine for each row of a batch, padding left out."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from explorer.core.policies import Policy
from explorer.core.runtime.engine import Engine
from explorer.core.runtime.model import Model


class BatchCache:
    def __init__(self, model: Model, policy: Policy, rows: int) -> None:
        self.policy = policy
        self.engines = [Engine(model, policy) for _ in range(rows)]
        # transformers leaves generate's last token out of the cache, and scripts feed it next.
        # Ours holds it already.
        self.ahead: set[int] = set()

    @classmethod
    def resume(cls, past: Self | None, model: Model, policy: Policy, rows: int) -> Self:
        if past is None:
            return cls(model, policy, rows)
        if len(past.engines) != rows:
            raise ValueError(f"the cache has {len(past.engines)} rows, but input_ids has {rows}")
        if past.engines[0].model is not model:
            raise ValueError("the cache comes from another model, or from before it was moved")
        return past

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The tokens held, which never exceeds the policy's budget."""
        return max(engine.cache.held for engine in self.engines)

    def read(self, number: int, tokens: list[int], logits: int = 1) -> Iterator[tuple[int, Tensor]]:
        """Feed one row. For each chunk, how many tokens are done and the last ones' logits.

        Those of the row's last `logits` tokens are among them.
        """
        engine, done = self.engines[number], 0
        if number in self.ahead and tokens[:1] == [engine.tokens[-1]]:
            done = 1
            yield done, engine.logits[None]
        self.ahead.discard(number)
        if tokens[done:]:
            for tried in engine.read(tokens[done:], logits=logits):
                done += len(tried.tokens)
                yield done, tried.logits


def take_cache(options: dict[str, Any]) -> BatchCache | None:
    """Remove the cache from keyword arguments, in either of its spellings."""
    given = [options.pop(name, None) for name in ("past_key_values", "cache")]
    for past in given:
        if isinstance(past, BatchCache):
            return past
        if past is not None and not (hasattr(past, "get_seq_length") and not past.get_seq_length()):
            raise ValueError("past_key_values must be a cache that this model returned, or empty")
    return None


def rows_of(
    model: Model, ids: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor, list[list[int]]]:
    """The checked ids, their part of the mask, and each row's tokens without padding."""
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
        raise ValueError("input_ids must be a tensor of shape [batch, tokens], and not empty")
    if mask is None:
        mask = torch.ones_like(ids)
    if mask.ndim != 2 or len(mask) != len(ids) or mask.shape[1] < ids.shape[1]:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, but input_ids has {list(ids.shape)}"
        )
    mask = mask[:, -ids.shape[1] :].to(ids.device, torch.bool)
    pairs = zip(ids, mask, strict=True)
    return ids, mask, [model.vocabulary.check(row[real], "input_ids") for row, real in pairs]
