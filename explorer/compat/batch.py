"""The cache that scripts pass around: one engine for each row of a batch, padding left out."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin

from explorer.compat.conversation import Conversation
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.core.forward import Pass
from explorer.policies import Policy


class Rows(CacheLayerMixin):
    """It stands in for each layer of a transformers `Cache`, so a script's own object works."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.engines: list[Engine] = []
        self.policy: Policy | None = None
        self.conversations: dict[int, Conversation] = {}  # by row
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
        twin = Rows()
        twin.engines, twin.policy = [engine.copy() for engine in self.engines], self.policy
        twin.conversations, twin.ahead = dict(self.conversations), set(self.ahead)
        return twin

    def __reduce__(self) -> NoReturn:
        raise ValueError(
            "a sink cache cannot be saved or pickled, since it is bound to its model. Save the "
            "token ids and read them again, or copy the cache in memory with copy.deepcopy"
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "a sink cache can be passed back to its own model, copied with copy.deepcopy, or "
            "reset; it cannot be cropped, reordered, repeated or used by another model"
        )

    lazy_initialization = update = get_mask_sizes = crop = reorder_cache = _refuse
    batch_repeat_interleave = batch_select_indices = _refuse

    def read(
        self, number: int, tokens: list[int], logits: int = 1
    ) -> Iterator[tuple[int, Pass | None]]:
        """Feed one row. For each chunk, how many tokens are done, and the pass that read them.

        It has the logits of the row's last `logits` tokens. A token that was `ahead` has no pass.
        """
        engine, done = self.engines[number], 0
        if not len(engine):
            self.conversations[number] = Conversation(opening=len(tokens))
        if number in self.ahead and tokens[:1] == [engine.tokens[-1]]:
            done = 1
            yield done, None
        self.ahead.discard(number)
        if tokens[done:]:
            for tried in engine.read(tokens[done:], logits=logits):
                done += len(tried.tokens)
                yield done, tried

    def unread(self, prompts: list[list[int]], only_new: bool) -> list[list[int]]:
        """Return what is left to read of each row's prompt, and empty the rows that start again.

        A prompt is the whole conversation or only what is new. `only_new` says that it is known
        to be the second.
        """
        rows, retold = [engine.tokens.tolist() for engine in self.engines], set()
        for number, (prompt, seen) in enumerate(zip(prompts, rows, strict=True)):
            is_unclear = not only_new and prompt[: len(seen)] != seen
            if is_unclear and self.conversations[number].is_retold_by(prompt, seen):
                retold.add(number)

        left = list(prompts)  # nothing is changed until no row can be refused
        for number, (prompt, seen) in enumerate(zip(prompts, rows, strict=True)):
            if number in retold and self.policy:
                self.engines[number] = Engine(self.engines[number].model, self.policy)
                self.ahead.discard(number)
            elif not seen or (not only_new and prompt[: len(seen)] == seen):
                left[number] = prompt[len(seen) :]
                self.ahead.discard(number)
            else:
                told = self.conversations[number]
                self.conversations[number] = replace(told, given_in_pieces=True)
        return left

    def begin_reply(self, number: int) -> None:
        told = self.conversations[number]
        self.conversations[number] = told.with_reply(len(self.engines[number]))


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
        raise ValueError("a QuantizedCache is not supported; use policy=Quantized(Sink())")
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
