"""Reading a text or a prompt, against stock transformers."""

from collections.abc import Iterator
from functools import partial

import torch

from explorer.bench.measure import Row, interleaved, ratio
from explorer.bench.steps import token_ids
from explorer.compat.streaming import streaming
from explorer.core.checked_model import Model
from explorer.core.model.network import input_device
from explorer.core.stream import Stream
from explorer.loading.load import load
from explorer.policies import H2O, RKV, Dense, Policy, Sink, SnapKV
from explorer.policies.formats import FORMATS
from explorer.policies.quantized import stored_in


def texts(name: str, device: str) -> Iterator[Row]:
    model = load(name, device, compile=False)
    ids, policies = token_ids(model, 1024), (Sink(4, 124), H2O(64, 64), RKV(128))
    batch = torch.tensor([ids], device=input_device(model.hf_model))
    dense = torch.inference_mode()(lambda: model.hf_model(batch).logits[0, -1].cpu())
    readings = (partial(_read, model, policy, ids) for policy in policies)
    stock, sink, h2o, rkv = interleaved(5, dense, *readings)
    works = [f"1,024 tokens, {policy.label}" for policy in policies]
    yield ratio(works[0], "one dense pass of stock", sink, stock, 1.2)
    yield ratio(works[1], "Sink's time", h2o, sink, 1.3)
    yield ratio(works[2], "Sink's time", rkv, sink, 1.2)
    yield snapkv_prompt(model, 4000, SnapKV(1024), 1.1)


def formats(name: str, device: str) -> Iterator[Row]:
    """Pairs of llama.cpp's formats are left out: they are made of the same parts."""
    model = load(name, device, compile=False)
    ids, names = token_ids(model, 1024), [each for each in FORMATS if "/" not in each]
    for policy in (Dense(), Sink(4, 124)):
        readings = (partial(_read, model, stored_in(policy, x), ids) for x in (None, *names))
        plain, *rounded = interleaved(1, *readings)
        slowest, which = max(zip(rounded, names, strict=True))
        work = f"1,024 tokens, {policy.label} in the slowest format, {which}"
        yield ratio(work, "unrounded", slowest, plain, 1.5)


def scoring(model: Model, tokens: int, cache: int, most: float) -> Row:
    """Reading under H2O against Sink, with nothing recorded but each token's numbers."""
    ids = token_ids(model, tokens)

    def read(policy: Policy) -> None:
        Stream(model, policy, memory_mb=0).feed(ids)

    policy = H2O.sized(cache)
    h2o, sink = interleaved(2, partial(read, policy), partial(read, Sink.sized(cache)))
    return ratio(f"{tokens:,} tokens, {policy.label}", "Sink's time", h2o, sink, most)


def _read(model: Model, policy: Policy, ids: list[int]) -> None:
    Stream(model, policy).feed(ids)


def snapkv_prompt(model: Model, tokens: int, policy: SnapKV, most: float, rounds: int = 3) -> Row:
    """Up to the first new token, through the drop-in model."""
    stock = model.hf_model
    ours = streaming(stock, policy)
    ids = torch.tensor([token_ids(model, tokens)], device=input_device(stock))
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1, "do_sample": False}
    first, second = interleaved(
        rounds,
        lambda: ours.generate(ids, **settings).cpu(),
        lambda: stock.generate(ids, **settings).cpu(),
    )
    return ratio(
        f"A prompt of {tokens:,} tokens, {policy.label}", "stock's generate", first, second, most
    )
