"""The cache that scripts pass around: one engine for each row of a batch, padding left out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin

from explorer.compat.conversation import Conversation
from explorer.core.batching import Job
from explorer.core.cache.spec import Timing
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.core.tried import Pass
from explorer.policies import Policy
from explorer.policies.base import ENDLESS


class Unread(NamedTuple):
    """What a row has still to read of a prompt."""

    tokens: list[int]
    afresh: bool = False  # the row starts again with an empty cache
    follows: bool = False  # the prompt held only what is new


@dataclass
class Row:
    """One row of a batch, as transformers uses the word: a stream, and how it has been fed."""

    engine: Engine
    conversation: Conversation = field(default_factory=Conversation)
    # transformers leaves generate's last token out of the cache, and scripts feed it next.
    # Ours holds it already.
    is_ahead: bool = False

    def copy(self) -> "Row":
        return replace(self, engine=self.engine.copy())

    def read(
        self,
        tokens: list[int],
        logits: int = 1,
        longest: int = ENDLESS,
        note: Callable[[int, Pass | None], None] = lambda *_: None,
    ) -> Job[None]:
        """Feed the row in chunks of at most `longest`, with the logits of its last `logits` tokens.

        After each chunk, `note` is given how many tokens are done and the pass that read them. A
        token that the cache held already has no pass.
        """
        engine = self.engine
        done = 0
        if not len(engine):
            self.conversation = Conversation(opening=len(tokens))
        if self.is_ahead and tokens[:1] == [engine.tokens[-1]]:
            done = 1
            note(done, None)
        self.is_ahead = False
        if done == len(tokens):
            return
        for request in engine.chunks(tokens[done:], logits=logits, longest=longest):
            tried = yield request
            engine.accept(tried)
            done += len(tried.tokens)
            note(done, tried)
            del tried  # or two chunks' tensors would be alive at once

    def unread(self, prompt: list[int], only_new: bool, tokenizer: Any) -> Unread:
        """Return what is unread of `prompt`. Unless it is `only_new`, it may hold earlier turns."""
        seen = self.engine.tokens.tolist()
        if not seen:
            return Unread(prompt)
        is_whole = not only_new and prompt[: len(seen)] == seen
        if not (is_whole or only_new) and self.conversation.is_retold_by(prompt, seen, tokenizer):
            return Unread(prompt, afresh=True)
        new = prompt[len(seen) :] if is_whole else prompt
        if self._is_rest_of_prompt(new):
            return Unread(seen + new, afresh=True)
        return Unread(new, follows=not is_whole)

    def _is_rest_of_prompt(self, new: list[int]) -> bool:
        """Whether a policy that cuts a prompt has been given only its beginning so far.

        A context that has been cut, and is followed by no more than a short question, is complete.
        """
        spec = self.engine.spec
        if spec.timing is not Timing.PROMPT or self.conversation.replies or not new:
            return False
        capacity = min(head.capacity for layer in spec.heads for head in layer)
        return spec.prompt <= capacity or len(new) > capacity


class _Layer(CacheLayerMixin):
    """Stands in for a layer of a transformers `Cache`, so that a script's own object works."""

    rows: list[Row]

    def get_seq_length(self) -> int:
        """Return the tokens held, which never exceeds the policy's budget."""
        return max((row.engine.cache.held for row in self.rows), default=0)

    def get_max_length(self) -> int:
        return -1

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "a sink cache can be passed back to its own model, copied with copy.deepcopy, "
            "repeated or reset; it cannot be cropped, reordered or used by another model"
        )

    lazy_initialization = update = get_mask_sizes = crop = reorder_cache = _refuse
    batch_select_indices = _refuse


class Rows(_Layer):
    """The first layer of the cache, which holds all that there is."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.rows = []
        self.policy: Policy | None = None

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.rows = [row.copy() if turn else row for row in self.rows for turn in range(repeats)]

    def resume(self, model: Model, policy: Policy, count: int) -> list[Row]:
        """Return the row that each of `count` inputs goes on from. A single one is shared by all.

        `policy` is for a cache that is still empty.
        """
        if self.policy is None:
            self.rows = [Row(Engine(model, policy)) for _ in range(count)]
            self.policy = policy
        if len(self.rows) not in (1, count):
            raise ValueError(f"the cache has {len(self.rows)} rows, but input_ids has {count}")
        if self.rows[0].engine.model is not model:
            raise ValueError("the cache comes from another model")
        return self.rows * (count // len(self.rows))

    def spread(self, count: int) -> None:
        """Give each of `count` inputs a row of its own."""
        self.batch_repeat_interleave(count // len(self.rows))

    def prepare(self, unread: Sequence[Unread]) -> None:
        """Get each row ready for what it has still to read."""
        assert self.policy
        self.spread(len(unread))
        for number, (row, own) in enumerate(zip(self.rows, unread, strict=True)):
            if own.afresh:
                self.rows[number] = Row(Engine(row.engine.model, self.policy))
            elif own.follows:
                row.conversation = replace(row.conversation, given_in_pieces=True)
            else:
                row.is_ahead = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rows":
        twin = Rows()
        twin.rows = [row.copy() for row in self.rows]
        twin.policy = self.policy
        return twin

    def __reduce__(self) -> NoReturn:
        raise ValueError(
            "a sink cache cannot be saved or pickled, since it is bound to its model. Save the "
            "token ids and read them again, or copy the cache in memory with copy.deepcopy"
        )


class _LaterLayer(_Layer):
    """Any other layer. What a `Cache` does to each of its layers, the first does for all."""

    def __init__(self, first: Rows) -> None:
        super().__init__()
        self._first = first

    @property
    def rows(self) -> list[Row]:  # type: ignore[override]
        return self._first.rows

    def reset(self) -> None:
        return

    def batch_repeat_interleave(self, repeats: int) -> None:
        return


def require_shown(rows: Sequence[Row], mask: Tensor | None, ids: Tensor) -> None:
    """Refuse a mask that hides tokens that were read. Before `ids`, it may only hide padding."""
    if mask is None:
        return
    for row, earlier in zip(rows, mask[:, : -ids.shape[1]], strict=True):
        known = len(row.engine) - 1 if row.is_ahead else len(row.engine)  # to the script
        if earlier.count_nonzero() < known <= len(earlier):
            raise ValueError("attention_mask cannot hide tokens that the cache has read")


def take_cache(options: dict[str, Any], model: Model) -> tuple[Any, Rows]:
    """Remove the cache from keyword arguments, in either of its spellings, or make a new one."""
    spellings = [options.pop("past_key_values", None), options.pop("cache", None)]
    given = [cache for cache in spellings if cache is not None]
    if len(given) > 1 and given[0] is not given[1]:
        raise ValueError("past_key_values and cache are two names for one argument; give one")
    past = given[0] if given else DynamicCache()
    if isinstance(past, Cache) and past.layers and isinstance(past.layers[0], Rows):
        return past, past.layers[0]
    if not isinstance(past, Cache) or past.get_seq_length():
        raise ValueError("past_key_values must be a cache that this model has filled, or empty")
    if "Quantized" in type(past).__name__:
        raise ValueError("a QuantizedCache is not supported; use policy=Quantized(Sink())")
    first = Rows()
    past.layers = [first, *[_LaterLayer(first)] * (model.config.num_hidden_layers - 1)]
    return past, past.layers[0]


def rows_of(
    model: Model, ids: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor, list[list[int]]]:
    """Return the checked ids, their part of the mask, and each row's tokens without padding."""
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
    """Remove `token_type_ids` from keyword arguments. Some tokenizers return them, all zero."""
    if (types := options.pop("token_type_ids", None)) is not None and types.any():
        raise ValueError("token_type_ids other than 0 are not supported with a sink cache")
