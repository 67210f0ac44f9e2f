"""Studies, against reading their texts once."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from explorer.bench.measure import Row, interleaved, ratio, seconds
from explorer.bench.steps import token_ids
from explorer.bundle import SAMPLES, sample_text
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.core.model.network import input_device
from explorer.core.stream import Stream
from explorer.loading.load import load
from explorer.policies import Dense
from explorer.studies.choosing.choice import choose
from explorer.studies.knockouts import knockout_map


def knockouts(name: str, device: str) -> Iterator[Row]:
    model = load(name, device, compile=False)
    ids = token_ids(model, 256)
    ours, once = interleaved(
        2, partial(knockout_map, model, ids), lambda: Stream(model, Dense()).feed(ids)
    )
    yield ratio("The knock-out map by layer, 256 tokens", "one reading", ours, once, 20)


def choosing(name: str, device: str) -> Iterator[Row]:
    """`choose` with two formats, in a share of the bytes that the dense cache takes."""
    model = load(name, device, compile=False)
    texts = passages(model, all_samples(), 8, 512)
    stock = stock_reading(model, texts)
    whole = Engine(model, Dense()).cache.forecast(512) / 1e6
    for share in (0.3, 0.1):
        [before], began = interleaved(1, stock), time.perf_counter()
        count = len(choose(model, texts, share * whole, formats=["q8_0", "q4_0"]).policies) - 1
        ours, once = time.perf_counter() - began, (before + seconds(stock)) / 2
        work = f"choose, 8 texts of 512 tokens, {count} candidates"
        yield ratio(
            f"{work} in {share:.0%} of the bytes", "one dense pass of stock", ours, once, 20
        )


def all_samples() -> str:
    return "\n\n".join(map(sample_text, SAMPLES))


def passages(model: Model, text: str, count: int, length: int) -> list[list[int]]:
    """Return the token ids of passages that are evenly spread over `text`."""
    ids = model.vocabulary.ids(text)
    if len(ids) < length:
        raise ValueError(f"the text has {len(ids)} tokens, and this needs at least {length}")
    return [ids[at : at + length] for at in np.linspace(0, len(ids) - length, count).astype(int)]


def stock_reading(model: Model, texts: list[list[int]]) -> Callable[[], object]:
    """Return the work of one dense pass of stock transformers over each text."""
    batches = torch.tensor(texts, device=input_device(model.hf_model))[:, None]
    return torch.inference_mode()(lambda: [model.hf_model(x).logits[0, -1].cpu() for x in batches])
