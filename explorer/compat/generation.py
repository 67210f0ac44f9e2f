"""The drop-in's decoding loop. The library's own loop would drop streamers and replace caches.

The rows of a batch step together, so logits processors and stopping criteria see what they would in
transformers: the whole batch with its padding, once a step.
"""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from explorer.compat.batch import Rows, drop_token_types, require_shown, rows_of, take_cache
from explorer.compat.call import GenerateCall
from explorer.core import batching, passes
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.core.model.guards import TENSOR_LOCK, without_autocast
from explorer.decoders import Contrastive, Decoder
from explorer.decoders.base import Guessed, require_decoder
from explorer.policies import Policy

Tokens = Generator[Tensor, None, Any]  # yields what a streamer gets, and returns a result


def cache_field(output: type) -> str:
    """Return what this version of transformers calls the cache in its outputs."""
    return "cache" if "cache" in {item.name for item in fields(output)} else "past_key_values"


class _Decoding(NamedTuple):
    """How tokens are chosen, and for how long."""

    decoder: Decoder | None  # None draws as transformers does, so `torch.manual_seed` holds
    processors: list[Any]
    criteria: Any
    new_tokens: int


class _Sequences:
    """The batch's tokens so far, in a buffer that grows as they come."""

    def __init__(self, prompt: Tensor) -> None:
        self._buffer = prompt.clone()
        self._length = prompt.shape[1]

    @property
    def ids(self) -> Tensor:
        return self._buffer[:, : self._length]

    def append(self, tokens: Tensor) -> None:
        if self._length == self._buffer.shape[1]:
            self._buffer = torch.cat([self._buffer, torch.empty_like(self._buffer)], 1)
        self._buffer[:, self._length] = tokens
        self._length += 1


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
                with TENSOR_LOCK, without_autocast():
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
) -> Tokens:
    model.refresh()
    cache, past = take_cache(options, model)
    drop_token_types(options)
    mask = options.pop("attention_mask", None)
    policy = options.pop("policy", None)
    given_decoder = options.pop("decoder", None)
    tokenizer = options.pop("tokenizer", None)
    own_processors = list(options.pop("logits_processor", None) or [])
    own_criteria = list(options.pop("stopping_criteria", None) or [])
    call = GenerateCall(model_config, given_config, options)
    decoder = call.decoder(given_decoder)
    copies = call.sequences(decoder)

    ids, mask = call.inputs(inputs, mask)
    ids, is_real, prompts = rows_of(model, ids, mask)
    if not all(prompts):
        raise ValueError("attention_mask hides every token of a row of input_ids")
    if past.policy and policy and policy != past.policy:
        raise ValueError(f"policy is {policy}, but the cache was made with {past.policy}")
    is_real = is_real.repeat_interleave(copies, 0)
    if copies > 1 and len(past.rows) == len(ids) * copies:  # the script has repeated the cache
        ids = ids.repeat_interleave(copies, 0)
        mask = None if mask is None else mask.repeat_interleave(copies, 0)
        prompts = [prompt for prompt in prompts for _ in range(copies)]
        copies = 1
    rows = past.resume(model, policy or default_policy, len(prompts))
    require_shown(rows, mask, ids)
    if decoder is not None:
        require_decoder(decoder, rows[0].engine.policy, rows[0].engine)
    decoding = _Decoding(
        decoder=decoder,
        processors=call.processors(is_real, own_processors, decoder, model.logits_device),
        criteria=call.criteria(own_criteria, tokenizer),
        new_tokens=call.new_tokens(ids.shape[1]),
    )
    longest = call.longest_chunk()
    # As in transformers, a mask that is wider than the ids says that they follow the cache.
    only_new = mask is not None and mask.shape != ids.shape
    pairs = zip(rows, prompts, strict=True)
    unread = [row.unread(prompt, only_new, model.tokenizer) for row, prompt in pairs]

    # Nothing is refused from here on.
    ids = ids.repeat_interleave(copies, 0)
    yield ids.cpu()
    past.prepare(unread)
    _read_prompts(past, [each.tokens for each in unread], decoder, longest)
    past.batch_repeat_interleave(copies)

    sequences, kept = yield from _write([row.engine for row in past.rows], ids, decoding, call)
    for row in past.rows:
        row.is_ahead = True
    if not call["return_dict_in_generate"]:
        return sequences
    extras: dict[str, Any] = {name: tuple(steps) for name, steps in kept.items()}
    extras[cache_field(GenerateDecoderOnlyOutput)] = cache
    return GenerateDecoderOnlyOutput(sequences=sequences, **extras)


def _read_prompts(
    past: Rows, unread: list[list[int]], decoder: Decoder | None, longest: int
) -> None:
    if isinstance(decoder, Contrastive):  # or each prompt would be read twice
        for row in past.rows:
            row.engine.keep_hidden_states()
    pairs = zip(past.rows, unread, strict=True)
    deque(batching.run(row.read(tokens, longest=longest) for row, tokens in pairs), maxlen=0)
    for row in past.rows:
        row.engine.require_whole_prompt()
        row.conversation = row.conversation.with_reply(len(row.engine))


def _write(
    engines: list[Engine], prompts: Tensor, decoding: _Decoding, call: GenerateCall
) -> Tokens:
    """Return all the tokens, and the scores and logits that were asked for."""
    sequences = _Sequences(prompts)
    kept: dict[str, list[Tensor]] = {name: [] for name in call.kept_outputs()}
    choosers = [decoding.decoder.begin(engine) for engine in engines] if decoding.decoder else []
    eos = torch.tensor(call.eos, dtype=torch.long)
    done = torch.zeros(len(engines), dtype=torch.bool)

    for _ in range(decoding.new_tokens):
        logits = torch.stack([engine.logits for engine in engines])
        scores = logits
        if decoding.processors:
            history = sequences.ids.to(logits.device)
            scores = logits.clone()
            for process in decoding.processors:
                scores = process(history, scores)
        for name, steps in kept.items():
            steps.append((scores if name == "scores" else logits).to(prompts.device))

        writing = (~done).nonzero()[:, 0].tolist()
        if choosers:
            choices = [choosers[row](scores[row]) for row in writing]
        else:
            drawn = torch.multinomial(scores.softmax(-1), 1)[:, 0]
            choices = [drawn[row] for row in writing]
        tokens = torch.full([len(engines)], call.filler)
        tokens[writing] = torch.tensor(step_together([engines[row] for row in writing], choices))

        sequences.append(tokens)
        yield tokens
        done |= torch.isin(tokens, eos)
        if decoding.criteria:
            done |= decoding.criteria(sequences.ids, tuple(kept.get("scores", ())) or None).cpu()
        if done.all():
            break
    return sequences.ids.clone(), kept


def step_together(
    engines: Sequence[Engine], choices: Sequence[int | Tensor | Guessed]
) -> list[int]:
    """Add each engine's choice to it, in one pass for all that need one. Return those tokens."""
    pairs = list(zip(engines, choices, strict=True))
    requests = [x.request_step(choice) for x, choice in pairs if not isinstance(choice, Guessed)]
    attempted = []
    for outcome in passes.attempt_each(requests):  # if one fails, no row moves on
        if isinstance(outcome, Exception):
            raise outcome
        outcome.check()
        attempted.append(outcome)

    tokens = []
    for engine, choice in pairs:
        tried, node = choice if isinstance(choice, Guessed) else (attempted.pop(0), 0)
        engine.accept(tried, node)
        tokens.append(tried.tokens[node])
    return tokens
