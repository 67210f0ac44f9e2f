"""The cache that scripts pass around: one engine for each row of a batch, padding left out."""

import copy
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin

from explorer.core.policies import Policy
from explorer.core.runtime.engine import Engine, Tried
from explorer.core.runtime.model import Model


class Rows(CacheLayerMixin):
    """It stands in for each layer of a transformers `Cache`, so a script's own object works."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.engines: list[Engine] = []
        self.policy: Policy | None = None
        self.openings: dict[int, int] = {}  # how long each row's first input was
        # transformers leaves generate's last token out of the cache, and scripts feed it next.
        # Ours holds it already.
        self.ahead: set[int] = set()

    def resume(self, model: Model, policy: Policy, rows: int) -> Policy:
        """`policy` is for a cache that is still empty. It returns the one in force."""
        if self.policy is None:
            self.engines, self.policy = [Engine(model, policy) for _ in range(rows)], policy
        if len(self.engines) != rows:
            raise ValueError(f"the cache has {len(self.engines)} rows, but input_ids has {rows}")
        if self.engines[0].model is not model:
            raise ValueError("the cache comes from another model")
        return self.policy

    def require_shown(self, mask: Tensor | None, ids: Tensor) -> None:
        """The columns of a mask that come before `ids` may hide padding, which was never read."""
        for number, row in enumerate(() if mask is None else mask[:, : -ids.shape[1]]):
            if row.count_nonzero() < len(self.engines[number]) - (number in self.ahead) <= len(row):
                raise ValueError("attention_mask cannot hide tokens that the cache has read")

    def get_seq_length(self) -> int:
        """The tokens held, which never exceeds the policy's budget."""
        return max((engine.cache.held for engine in self.engines), default=0)

    def get_max_length(self) -> int:
        return -1

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rows":
        twin = copy.copy(self)
        twin.engines = [engine.copy() for engine in self.engines]
        twin.openings, twin.ahead = dict(self.openings), set(self.ahead)
        return twin

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "a sink cache can be passed back to its own model, copied with copy.deepcopy, or "
            "reset; it cannot be cropped, reordered, repeated or used by another model"
        )

    lazy_initialization = update = get_mask_sizes = crop = reorder_cache = _refuse
    batch_repeat_interleave = batch_select_indices = _refuse

    def read(
        self, number: int, tokens: list[int], logits: int = 1
    ) -> Iterator[tuple[int, Tried | None]]:
        """Feed one row. For each chunk, how many tokens are done, and the pass that read them.

        It has the logits of the row's last `logits` tokens. A token that was `ahead` has no pass.
        """
        engine, done = self.engines[number], 0
        self.openings.setdefault(number, len(tokens))
        if number in self.ahead and tokens[:1] == [engine.tokens[-1]]:
            done = 1
            yield done, None
        self.ahead.discard(number)
        if tokens[done:]:
            for tried in engine.read(tokens[done:], logits=logits):
                done += len(tried.tokens)
                yield done, tried

    def unread(self, number: int, prompt: list[int]) -> list[int]:
        """A prompt may be the whole conversation so far, or only what is new."""
        engine, seen = self.engines[number], self.engines[number].tokens.tolist()
        if prompt[: len(seen)] == seen:
            self.ahead.discard(number)
            return prompt[len(seen) :]
        opening = self.openings[number]
        whole = opening > 1 and len(prompt) >= len(seen) and prompt[:opening] == seen[:opening]
        if whole and self.policy:  # a reply has come back as other tokens, so it is all read again
            self.engines[number] = Engine(engine.model, self.policy)
            self.ahead.discard(number)
        return prompt


def take_cache(options: dict[str, Any], model: Model) -> tuple[Any, Rows]:
    """Remove the cache from keyword arguments, in either of its spellings, or make a new one."""
    given = [
        x for name in ("past_key_values", "cache") if (x := options.pop(name, None)) is not None
    ]
    if len(given) > 1 and given[0] is not given[1]:
        raise ValueError("past_key_values and cache are two names for one argument; give one")
    past = given[0] if given else DynamicCache()
    if isinstance(past, Cache) and past.layers and isinstance(past.layers[0], Rows):
        return past, past.layers[0]
    if not isinstance(past, Cache) or past.get_seq_length():
        raise ValueError("past_key_values must be a cache that this model has filled, or empty")
    if "Quantized" in type(past).__name__:
        raise ValueError("a QuantizedCache is not supported; use policy=Quantized(Sink(), bits)")
    past.layers = [Rows()] * model.config.num_hidden_layers
    return past, past.layers[0]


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


def drop_token_types(options: dict[str, Any]) -> None:
    """Some tokenizers return them, all zero."""
    if (types := options.pop("token_type_ids", None)) is not None and types.any():
        raise ValueError("token_type_ids other than 0 are not supported with a sink cache")
