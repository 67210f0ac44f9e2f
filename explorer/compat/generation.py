"""The drop-in's decoding loop. The library's own loop would drop streamers and replace caches."""

from collections import deque
from collections.abc import Generator
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from explorer.compat.batch import drop_token_types, rows_of, take_cache
from explorer.compat.request import Request
from explorer.core.checked_model import Model
from explorer.core.model.guards import TENSOR_LOCK
from explorer.decoders import Contrastive
from explorer.decoders.base import require_decoder
from explorer.policies import Policy


def cache_field(output: type) -> str:
    """What this version of transformers calls the cache in its outputs."""
    return "cache" if "cache" in {item.name for item in fields(output)} else "past_key_values"


class _Sequences:
    """The batch's tokens so far, in a buffer that grows as they come."""

    def __init__(self, prompt: Tensor) -> None:
        self._buffer, self._length = prompt.clone(), prompt.shape[1]
        self._scored: dict[int, tuple[int, Tensor]] = {}

    @property
    def ids(self) -> Tensor:
        return self._buffer[:, : self._length]

    def append(self, tokens: Tensor) -> None:
        if self._length == self._buffer.shape[1]:
            self._buffer = torch.cat([self._buffer, torch.empty_like(self._buffer)], 1)
        self._buffer[:, self._length] = tokens
        self._length += 1

    def adjust(
        self, processors: list[Any], row: int, start: int, following: list[int], logits: Tensor
    ) -> Tensor:
        """Processors see one row at a time, from where its padding ends."""
        if not following and self._scored.get(row, (0,))[0] == self._length:
            return self._scored[row][1]  # a processor with a state must run once per token
        if not processors:
            return logits
        history, scores = self.ids[row, None, start:].to(logits.device), logits.clone()[None]
        if following:
            history = torch.cat([history, history.new_tensor([following])], 1)
        for process in processors:
            scores = process(history, scores)
        if not following:
            self._scored[row] = self._length, scores[0]
        return scores[0]


def generate(
    model: Model,
    policy: Policy,
    model_config: Any,
    inputs: Tensor | None,
    given_config: Any,
    options: dict[str, Any],
) -> Any:
    streamer = options.pop("streamer", None)
    try:
        work = _generate(model, policy, model_config, inputs, given_config, options)
        while True:
            try:
                with TENSOR_LOCK:
                    tokens = next(work)
            except StopIteration as end:
                return end.value
            if streamer is not None:  # out of turn, since it may wait for another thread
                streamer.put(tokens)
    finally:
        if streamer is not None:  # after an error too, or a thread that reads it waits for ever
            streamer.end()


def _generate(
    model: Model,
    default_policy: Policy,
    model_config: Any,
    inputs: Tensor | None,
    given_config: Any,
    options: dict[str, Any],
) -> Generator[Tensor, None, Any]:
    """Yields what a streamer gets, and returns the result."""
    model.refresh()
    cache, past = take_cache(options, model)
    drop_token_types(options)
    names = ("attention_mask", "policy", "decoder", "tokenizer")
    mask, policy, decoder, tokenizer = (options.pop(name, None) for name in names)
    own_processors = list(options.pop("logits_processor", None) or [])
    own_criteria = list(options.pop("stopping_criteria", None) or [])
    request = Request(model_config, given_config, options)

    pad = request["pad_token_id"]
    if inputs is None and request["bos_token_id"] is not None:
        inputs = torch.tensor([[request["bos_token_id"]]])
    if mask is None and isinstance(inputs, Tensor) and pad is not None and pad not in request.eos:
        mask = inputs != pad
    whole_mask = mask
    ids, mask, rows = rows_of(model, inputs, mask)
    if not all(rows):
        raise ValueError("attention_mask hides every token of a row of input_ids")
    if past.policy and policy and policy != past.policy:
        raise ValueError(f"policy is {policy}, but the cache was made with {past.policy}")
    policy = past.resume(model, policy or default_policy, len(rows))
    past.require_shown(whole_mask, ids)
    decoder = require_decoder(request.decoder(decoder), policy, past.engines[0])
    count = request.new_tokens(ids.shape[1])
    criteria = request.criteria(own_criteria, tokenizer)
    sequences, adjusts, device = _Sequences(ids), [], model.logits_device
    for number, start in enumerate(mask.int().argmax(1).tolist()):
        processors = request.processors(ids.shape[1] - start, own_processors, decoder, device)
        adjusts.append(partial(sequences.adjust, processors, number, start))

    # As in transformers, a mask that is wider than the ids says that they follow the cache.
    left = past.unread(rows, only_new=whole_mask is not None and whole_mask.shape != ids.shape)

    yield ids.cpu()
    for number, unread in enumerate(left):
        if isinstance(decoder, Contrastive):  # or the prompt would be read twice
            past.engines[number].keep_hidden_states()
        deque(past.read(number, unread), maxlen=0)
        past.begin_reply(number)
    pairs = list(zip(past.engines, adjusts, strict=True))
    writers = [engine.generate(count, decoder, adjust) for engine, adjust in pairs]
    wanted = [name for name in ("scores", "logits") if request[f"output_{name}"]]
    kept: dict[str, list[Tensor]] = {name: [] for name in wanted}
    filler = pad if pad is not None else next(iter(request.eos), 0)
    done = torch.zeros(len(rows), dtype=torch.bool)

    for _ in range(count):
        if request["return_dict_in_generate"]:
            for name, steps in kept.items():
                step = [f([], e.logits) if name == "scores" else e.logits for e, f in pairs]
                steps.append(torch.stack(step).to(ids.device))
        tokens = torch.tensor(
            [filler if d else next(w) for w, d in zip(writers, done, strict=True)]
        )
        sequences.append(tokens)
        yield tokens
        done |= torch.isin(tokens, torch.tensor(request.eos, dtype=torch.long))
        if criteria:
            done |= criteria(sequences.ids, tuple(kept.get("scores", ())) or None).cpu()
        if done.all():
            break

    past.ahead = set(range(len(rows)))
    result = sequences.ids.clone()
    if not request["return_dict_in_generate"]:
        return result
    extras: dict[str, Any] = {name: tuple(steps) for name, steps in kept.items()}
    extras[cache_field(GenerateDecoderOnlyOutput)] = cache
    return GenerateDecoderOnlyOutput(sequences=result, **extras)
