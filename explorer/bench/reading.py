"""Reading a text or a prompt, against stock transformers."""

from collections.abc import Iterator

import torch

from explorer.bench.measure import Row, interleaved, milliseconds, ratio
from explorer.bench.steps import stock_step, token_ids
from explorer.compat.streaming import streaming
from explorer.core.checked_model import Model
from explorer.core.model.network import input_device
from explorer.core.stream import Stream
from explorer.loading.load import load
from explorer.policies import H2O, Sink, SnapKV


def texts(name: str, device: str) -> Iterator[Row]:
    model = load(name, device, compile=False)
    ids, stock = token_ids(model, 1024), stock_step(model, 128)
    sink, h2o, stepping = interleaved(
        5,
        lambda: Stream(model, Sink(4, 124)).feed(ids),
        lambda: Stream(model, H2O(64, 64)).feed(ids),
        lambda: [stock() for _ in range(32)],
    )
    ours, theirs = sink / len(ids), stepping / 32
    figures = f"{theirs / ours:.1f}× stock's speed: {milliseconds(ours, theirs)} a token"
    yield Row("1,024 tokens, Sink(4, 124)", figures, "at least 20×", theirs / ours >= 20)
    yield ratio("1,024 tokens, H2O(64, 64)", "Sink's time", h2o, sink, 1.5)

    ids = token_ids(model, 4096)
    batch = torch.tensor([ids], device=input_device(model.hf_model))
    dense = torch.inference_mode()(lambda: model.hf_model(batch).logits[0, -1].cpu())
    sink, stock_pass = interleaved(3, lambda: Stream(model, Sink(4, 124)).feed(ids), dense)
    yield ratio("4,096 tokens, Sink(4, 124)", "one dense pass of stock", sink, stock_pass, 0.8)
    yield snapkv_prompt(model, 7000, SnapKV(1024), 1.2)


def snapkv_prompt(model: Model, tokens: int, policy: SnapKV, most: float) -> Row:
    """Up to the first new token, through the drop-in model."""
    stock = model.hf_model
    ours = streaming(stock, policy)
    ids = torch.tensor([token_ids(model, tokens)], device=input_device(stock))
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1, "do_sample": False}
    first, second = interleaved(
        3,
        lambda: ours.generate(ids, **settings).cpu(),
        lambda: stock.generate(ids, **settings).cpu(),
    )
    return ratio(
        f"A prompt of {tokens:,} tokens, {policy.label}", "stock's generate", first, second, most
    )
